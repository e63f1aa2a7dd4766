"""backend=slurm"""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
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

from . import allocation, queue, sbatch, script, surroundings
from .options import Options


class Slurm(Backend):
    name = "slurm"
    summary = "Submit with sbatch, or use the allocation that you are in."
    options = Options
    remote = True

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
        if job.resumed:  # these would be taken for news of the new Slurm job
            Path(script.script_file(job)).unlink(missing_ok=True)
            if (log := Path(script.log_file(job))).exists():
                log.rename(log.with_name(f"slurm.{job.resumed}.log"))
        if folder := script.agent_copy(job, self.settings(job.config)):
            shipping.unpack_agent(folder)
        return job

    def describe(self, job: Job) -> str:
        options = self.settings(job.config)
        if self._is_inside(job.config):
            return script.step(job, options, allocation.srun_flags(job))
        return script.batch(job, options)

    def render_request(self, jobs: Sequence[Job]) -> Request:
        texts, options = [*map(self.describe, jobs)], [self.settings(job.config) for job in jobs]
        if self.queues(jobs[0]) and sbatch.make_an_array(jobs, options):
            texts += [script.array(batch, options[0]) for batch in sbatch.batches(jobs)]
        return Request(tuple(jobs), "\n".join(texts))

    def submit_request(self, request: Request) -> Iterator[Submission]:
        if self._is_inside(request.jobs[0].config):
            return map(self._step, request.jobs)
        return self._submitter(request.jobs, request.wait).submit()

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        if self._is_inside(job.config):
            return self._step(job)
        ids = [each.handle["job_id"] for each in earlier]
        return next(self._submitter([job], None).submit(ids))

    def _submitter(
        self, jobs: Sequence[Job], wait: Callable[[str], None] | None
    ) -> sbatch.Submitter:
        _require("sbatch")
        return sbatch.Submitter(jobs, [self.settings(job.config) for job in jobs], wait)

    def _step(self, job: Job) -> Submission:
        _require("srun")
        log = Path(script.log_file(job))
        with log.open("ab") as out:
            process = subprocess.Popen(
                ["bash", "-c", self.describe(job)],
                env={name: value for name, value in os.environ.items() if name != "LAUNCH_SECRET"},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        return queue.Step(process, log, self.settings(job.config).detach)

    def queues(self, job: Job) -> bool:
        return not self._is_inside(job.config)

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        if "job_id" not in handle or not shutil.which("squeue"):
            return None
        return queue.QueuedJob(handle["job_id"], Path(handle["log"]), False, handle.get("cluster"))

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        if not environ.keys() >= {"SLURM_JOB_ID", "SLURM_PROCID", "SLURM_STEP_NUM_NODES"}:
            raise LaunchError(
                "the agent cannot tell which node it is on, because backend.wrapper or the "
                "container has cleared its environment. The wrapper must keep the SLURM_* "
                "variables: leave out options such as --cleanenv."
            )
        restarts = int(environ.get("SLURM_RESTART_COUNT", 0))
        is_submitted = os.path.exists(script.script_file(job))
        may_requeue = is_submitted and restarts < self.settings(job.config).max_requeues
        return Placement(
            node_rank=int(environ["SLURM_PROCID"]),
            nodes=int(environ["SLURM_STEP_NUM_NODES"]),
            meeting_file=f"{job.run_dir}/.meeting{restarts}",
            host=environ.get("SLURMD_NODENAME"),
            replaces="job" if may_requeue else "nothing",
        )

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        options, job_id = self.settings(job.config), os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last element's own id stands for them all
            job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        seen = queue.show(job_id, timeout=2)
        state, said = seen.get("JobState"), queue.last_words(Path(script.log_file(job)))
        submitted = os.path.exists(script.script_file(job))
        again = submitted and restarts < options.max_requeues
        used_up = (
            "" if again or not submitted else f" after {restarts} requeues (backend.max_requeues)"
        )
        # A container may have no scontrol; srun's last words in the log then have to do.
        requeued = int(seen.get("Restarts", 0)) > restarts if seen else "PREEMPTION" in said
        if "NODE FAILURE" in said or state == "NODE_FAIL":
            return Interruption(
                "node_lost", f"Slurm lost a node of job {job_id}", requeue=again and requeued
            )
        if requeued or state == "PREEMPTED" or seen.get("PreemptTime", "None") != "None":
            summary = f"Slurm job {job_id} was preempted{used_up}"
            return Interruption(
                "preempted", summary, options.signal, again and (requeued or warning)
            )
        if warning:
            summary = f"Slurm job {job_id} is near its time limit{used_up}"
            return Interruption("timeout", summary, options.signal, again)
        if state == "TIMEOUT" or seen.get("Reason") == "TimeLimit" or "TIME LIMIT" in said:
            return Interruption("timeout", f"Slurm job {job_id} reached its time limit")
        return None

    def examine(self, config: Config) -> Iterator[Finding]:
        if shutil.which("sbatch"):
            if queue.call("scontrol", "ping", timeout=5).returncode == 0:
                yield Finding(queue.call("sbatch", "--version").stdout.strip())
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
