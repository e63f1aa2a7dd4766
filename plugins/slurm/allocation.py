"""The allocation that `launch` was started in, if any."""

import os
import re
from typing import Any

from launcher.hookspecs import Job, LaunchError

from . import commands

# What an allocation leaves in the environment, other than where to find the cluster.
_OF_THE_OLD_JOB = re.compile(r"(SLURM|SLURMD|SRUN|PMIX?)_(?!CONF$|CONF_SERVER$|JWT$|CLUSTERS$)")
_GIVEN_TO_THE_OLD_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def srun_flags(job: Job) -> dict[str, Any]:
    """For a step with one task on each node, which gets all that the allocation has there."""
    have, topology = _nodes(), job.config.topology
    if have < topology.min_nodes:
        raise LaunchError(
            f"this allocation has {have} nodes, and topology.nodes is {topology.nodes}. Lower "
            "it, or set backend.new_job=true."
        )
    nodes = min(have, topology.all_nodes)
    return {"nodes": nodes, "ntasks": nodes, "overlap": True, "gres": _gpus_of_all_tasks()}


def _nodes() -> int:
    if count := os.environ.get("SLURM_JOB_NUM_NODES"):
        return int(count)
    # After ssh to a compute node, pam_slurm_adopt has set the job's id and nothing else.
    job_id = os.environ["SLURM_JOB_ID"]
    reply = commands.call_patiently("scontrol", "show", "job", job_id)
    count = commands.job_fields(reply).get("NumNodes", "")
    if not count.isdecimal():
        raise LaunchError(
            f"SLURM_JOB_ID is {job_id}, and Slurm does not say how many nodes that job has "
            f"({reply.complaint}). To submit a job of its own, set backend.new_job=true."
        )
    return int(count)


def _gpus_of_all_tasks() -> str | None:
    """A step that names no GPUs inherits --gpus-per-task, and so would get one task's."""
    in_tres = re.search(r"gres[/:]gpu[:=]([^,]+)", os.environ.get("SLURM_TRES_PER_TASK", ""))
    asked = os.environ.get("SLURM_GPUS_PER_TASK") or (in_tres[1] if in_tres else "")
    if not (each := re.fullmatch(r"(?:(.+)[:=])?(\d+)", asked)):
        return None
    # The second variable reads like 8(x2),4.
    layout = os.environ.get("SLURM_NTASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "1")
    tasks = min(int(entry.partition("(")[0]) for entry in layout.split(","))
    return ":".join(filter(None, ["gpu", each[1], str(tasks * int(each[2]))]))


def left_behind(environ: dict[str, str]) -> dict[str, str]:
    """The environment for a new job."""
    if "SLURM_JOB_ID" not in environ:
        return environ
    return {
        name: value
        for name, value in environ.items()
        if not _OF_THE_OLD_JOB.match(name) and name not in _GIVEN_TO_THE_OLD_JOB
    }
