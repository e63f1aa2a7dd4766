"""backend=slurm"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.hookspecs import (
    Backend,
    Config,
    Finding,
    Interruption,
    Job,
    LaunchError,
    Placement,
    Provider,
    Request,
    Submission,
    hookimpl,
    shipping,
)

from . import allocation, commands, interruption, sbatch, script, surroundings
from .handle import Handle
from .options import Options
from .queue import Queues
from .queued import QueuedJob
from .step import Step


class Slurm(Backend):
    name = "slurm"
    summary = "Submit with sbatch, or use the allocation that you are in."
    options = Options
    remote = True
    node_keys = ("setup", "wrapper")

    def __init__(self) -> None:
        self._queues = Queues()

    def _is_inside(self, config: Config) -> bool:
        """Whether to use the allocation that we are in, rather than submit a job."""
        return "SLURM_JOB_ID" in os.environ and not self.settings(config).new_job

    def cautions(self, config: Config) -> Iterator[str]:
        options, processes = self.settings(config), config.topology.processes_per_node
        if "SLURM_JOB_ID" in os.environ:
            cpus = os.environ.get("SLURM_CPUS_ON_NODE")
            is_tight = cpus == str(processes) and "CUDA_VISIBLE_DEVICES" in os.environ
        else:
            has_gpus = options.gpus or config.accelerator.name not in ("auto", "cpu")
            is_tight = has_gpus and script.has_one_cpu_for_each_rank(config, options)
        if is_tight:
            yield (
                "each rank has one CPU, which it shares with NCCL's threads and its DataLoader's "
                "workers. Ask Slurm for more, as with backend.cpus_per_process=8"
            )

    def stage_code(self, job: Job) -> Job:
        for _, own in job.kinds_of_node():
            if folder := script.agent_copy(own, self.settings(own.config)):
                shipping.unpack_agent(folder)
        return job

    def describe(self, job: Job) -> str:
        options = self.settings(job.config)
        if self._is_inside(job.config):
            return script.step(job, options, allocation.srun_flags(job))
        return script.batch(job, options)

    def render_request(self, jobs: Sequence[Job]) -> Request:
        texts, options = [*map(self.describe, jobs)], [self.settings(job.config) for job in jobs]
        if self.queues(jobs[0]):
            texts += [script.array(array, options[0]) for array in sbatch.arrays(jobs, options)]
        return Request(tuple(jobs), "\n".join(texts))

    def foresee(self, request: Request) -> list[dict[str, Any]]:
        if not self.queues(request.jobs[0]):
            return []
        return [handle.dump() for handle in self._submitter(request).foresee()]

    def submit_request(self, request: Request) -> Iterator[Submission]:
        if self.queues(request.jobs[0]):
            for handle, job in zip(self._submitter(request).submit(), request.jobs, strict=True):
                queued = QueuedJob(handle, self._queues, self.settings(job.config).detach)
                queued.came_with_the_next = "_" in handle.job_id  # an array is queued as a whole
                yield queued
        else:
            _require("srun")
            for job in request.jobs:
                yield Step(job, self.describe(job), self.settings(job.config).detach)

    def _submitter(self, request: Request) -> sbatch.Submitter:
        _require("sbatch")
        options = [self.settings(job.config) for job in request.jobs]
        return sbatch.Submitter(request.jobs, options, request.wait)

    def queues(self, job: Job) -> bool:
        return not self._is_inside(job.config)

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        if not shutil.which("squeue"):
            return None
        return QueuedJob(Handle.load(handle), self._queues)

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        if not environ.keys() >= {"SLURM_JOB_ID", "SLURM_PROCID", "SLURM_STEP_NUM_NODES"}:
            raise LaunchError(
                "the agent cannot tell which node it is on, because backend.wrapper or the "
                "container has cleared its environment. The wrapper must keep the SLURM_* "
                "variables: leave out options such as --cleanenv."
            )
        requeues = interruption.requeues(environ)
        may_requeue = interruption.may_requeue(job, self.settings(job.config), environ)
        return Placement(
            node_rank=int(environ["SLURM_PROCID"]),
            nodes=int(environ["SLURM_STEP_NUM_NODES"]),
            meeting_file=f"{job.own_dir}/meeting{requeues}",
            host=environ.get("SLURMD_NODENAME"),
            problem=environ.get("LAUNCH_CANNOT_START"),
            replaces="job" if may_requeue else "nothing",
        )

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        return interruption.explain(job, self.settings(job.config), warning)

    def examine(self, config: Config) -> Iterator[Finding]:
        if shutil.which("sbatch"):
            if commands.call("scontrol", "ping", timeout=5).code == 0:
                yield Finding(commands.call("sbatch", "--version").out.strip())
            else:
                yield Finding("Slurm is installed, but no controller answers", "Use a login node.")


def _require(program: str) -> None:
    if not shutil.which(program):
        raise LaunchError("backend=slurm needs sbatch and srun on PATH. Use a login node.")


@hookimpl
def launch_providers() -> list[Provider]:
    return [Slurm()]


@hookimpl
def launch_surroundings(
    environ: Mapping[str, str], values: Mapping[str, Any]
) -> dict[str, Any] | None:
    return surroundings.config_values(environ, values)
