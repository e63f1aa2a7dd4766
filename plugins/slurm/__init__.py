"""backend=slurm"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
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
    Submission,
    hookimpl,
)

from . import queue, script
from .hostlist import first_host
from .options import Options

# What an allocation leaves in the environment, other than where to find the cluster.
_OF_THE_OLD_JOB = re.compile(r"(SLURM|SLURMD|SRUN|PMIX?)_(?!CONF$|CONF_SERVER$|JWT$|CLUSTERS$)")
_GIVEN_TO_THE_OLD_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def _in_own_srun(environ: Mapping[str, str]) -> bool:
    """`srun launch ...`, as opposed to a shell that srun opened or a rank of ours."""
    step = environ.get("SLURM_STEP_ID", "")
    interactive = "SLURM_PTY_PORT" in environ or not step.isdecimal() or int(step) > 2**31
    return not interactive and "LAUNCH_RUN_ID" not in environ


class Slurm(Backend):
    name = "slurm"
    summary = "Submit with sbatch, or use the allocation that you are in."
    options = Options
    remote = True

    def _inside(self, job: Job) -> dict[str, Any] | None:
        """srun's flags for the allocation that we are in, or None to submit a job."""
        if "SLURM_JOB_ID" not in os.environ or self.settings(job.config).new_job:
            return None
        have, topology = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)), job.config.topology
        if have < topology.min_nodes:
            raise LaunchError(
                f"this allocation has {have} nodes, and topology.nodes is {topology.nodes}. Lower "
                "it, or set backend.new_job=true."
            )
        nodes = min(have, topology.max_nodes)
        return {"nodes": nodes, "ntasks": nodes, "whole": True, "overlap": True}

    def describe(self, job: Job) -> str:
        options = self.settings(job.config)
        if inside := self._inside(job):
            srun = shlex.join(script.srun_command(job, options, inside))
            return "\n".join([*script.setup_lines(options), f"exec {srun}\n"])
        return script.batch_script(job, options)

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        options, log = self.settings(job.config), Path(script.log_file(job))
        request, inside = self.describe(job), self._inside(job)
        if not shutil.which("srun" if inside else "sbatch"):
            raise LaunchError("backend=slurm needs sbatch and srun on PATH. Use a login node.")
        env = {name: value for name, value in os.environ.items() if name != "LAUNCH_SECRET"}
        if inside:
            # The allocation's own task layout is not ours: we start one agent on each node.
            layout = re.compile(r"SLURM_(NTASKS|NPROCS|CPU_BIND|GPUS_PER_TASK|TRES_PER_TASK)")
            with log.open("ab") as out:
                process = subprocess.Popen(
                    ["bash", "-c", request],
                    env={name: value for name, value in env.items() if not layout.match(name)},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=out,
                    start_new_session=True,
                )
            return queue.Step(process, log, options.detach)
        if "SLURM_JOB_ID" in env:
            env = {
                name: value
                for name, value in env.items()
                if not _OF_THE_OLD_JOB.match(name) and name not in _GIVEN_TO_THE_OLD_JOB
            }
        flags = script.command_line_flags(job, options)
        if len(earlier) >= options.max_parallel:
            flags.append(f"--dependency=afterany:{earlier[-options.max_parallel].handle['job_id']}")
        path = Path(job.run_dir, "job.sbatch")
        path.write_bytes(os.fsencode(request))
        done = queue.call("sbatch", "--parsable", *flags, str(path), env=env, timeout=None)
        if done.returncode or not (found := re.search(r"(?m)^(\d+)(;\S+)?$", done.stdout)):
            reason = "; ".join(
                re.sub(r"(?m)^sbatch: (error: )?", "", done.stderr).strip().split("\n")
            )
            raise LaunchError(
                f"Slurm rejected the job: {reason}. `launch plan` with the same arguments shows "
                "what was asked for."
            )
        return queue.QueuedJob(found[1], log, options.detach)

    def queues(self, job: Job) -> bool:
        return self._inside(job) is None

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        if "job_id" not in handle or not shutil.which("squeue"):
            return None
        return queue.QueuedJob(handle["job_id"], Path(handle["log"]))

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        return Placement(
            node_rank=int(environ["SLURM_PROCID"]),
            nodes=int(environ["SLURM_STEP_NUM_NODES"]),
            meeting_file=f"{job.run_dir}/.meeting{environ.get('SLURM_RESTART_COUNT', 0)}",
        )

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        options, job_id = self.settings(job.config), os.environ["SLURM_JOB_ID"]
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        seen = queue.show(job_id, timeout=2)
        state, said = seen.get("JobState"), queue.last_words(Path(script.log_file(job)))
        submitted = os.path.exists(Path(job.run_dir, "job.sbatch"))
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


@hookimpl
def launch_providers() -> list[Provider]:
    return [Slurm()]


@hookimpl
def launch_surroundings(environ: Mapping[str, str], given: frozenset[str]) -> dict[str, Any] | None:
    if not _in_own_srun(environ) or int(environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    found: dict[str, Any] = {"backend": "local"}  # srun has already put us on the nodes
    if "store.endpoint" in given:
        return found
    nodes = int(environ["SLURM_STEP_NUM_NODES"])
    if int(environ["SLURM_STEP_NUM_TASKS"]) != nodes:
        raise LaunchError(
            "launch starts a node's ranks itself, so srun must start it once on each node. Give "
            "srun --ntasks-per-node=1, and launch topology.processes_per_node."
        )
    job, step = int(environ["SLURM_JOB_ID"]), int(environ["SLURM_STEP_ID"])
    name = f"slurm-{job}.{step}"
    if "SLURM_RESTART_COUNT" in environ:
        name += f"-r{environ['SLURM_RESTART_COUNT']}"
    host = first_host(environ["SLURM_STEP_NODELIST"])
    found |= {
        "topology.nodes": nodes,
        "topology.node_rank": int(environ["SLURM_NODEID"]),
        # Below the ports that the kernel hands out, and different for jobs that share a node.
        "store.endpoint": f"{host}:{15000 + (job * 17 + step) % 14000}",
    }
    defaults = {"run.id": name, "run.dir": f"${{run.root}}/{name}", "store.secret_file": ".secret"}
    return found | {key: value for key, value in defaults.items() if key not in given}
