"""`srun launch ...`: what follows from being a task of the user's own job step."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from launcher.hookspecs import LaunchError

from .hostlist import first_host


def config_values(environ: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any] | None:
    if not _is_a_task(environ):
        return None
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return _one_run(environ, given) if _is_the_tasks_only_run(environ, given) else None
    nodes = int(environ["SLURM_STEP_NUM_NODES"])
    found: dict[str, Any] = {"backend": "local", "backend.detach": False}  # srun has placed us
    if "store.endpoint" in given:
        most = str(given.get("topology.nodes", 1)).rpartition(":")[2]
        if not most.isdecimal() or int(most) >= tasks:
            return found | _one_run(environ, given)
        if tasks > nodes and int(most) > 1:
            raise _one_task_for_each_node()
        return found  # the tasks are separate jobs, or some are spares
    if tasks != nodes:
        raise _one_task_for_each_node()
    if int(environ.get("SLURM_HET_SIZE", 1)) > 1:
        raise LaunchError(
            "in a heterogeneous job, Slurm's variables describe only a part of the step. Give "
            "topology.nodes and store.endpoint."
        )
    job, step = int(environ["SLURM_JOB_ID"]), int(environ["SLURM_STEP_ID"])
    spares = str(given.get("topology.spares", 0))
    host = first_host(environ["SLURM_STEP_NODELIST"])
    found |= {
        "topology.nodes": nodes - int(spares) if spares.isdecimal() else nodes,
        "topology.node_rank": int(environ["SLURM_NODEID"]),
        # Below the ports that the kernel hands out, and different for jobs that share a node.
        "store.endpoint": f"{host}:{15000 + (job * 17 + step) % 14000}",
    }
    if "store.secret_file" not in given:
        found["store.secret_file"] = ".secret"
    return found | _one_run(environ, given)


def _is_a_task(environ: Mapping[str, str]) -> bool:
    """As opposed to a shell that srun opened, or a rank of ours."""
    step = environ.get("SLURM_STEP_ID", "")
    interactive = "SLURM_PTY_PORT" in environ or not step.isdecimal() or int(step) > 2**31
    return not interactive and "LAUNCH_RUN_ID" not in environ


def _is_the_tasks_only_run(environ: Mapping[str, str], given: Mapping[str, Any]) -> bool:
    """A script or a sweep may start many runs in one step, and each needs its own directory."""
    is_the_task = environ.get("SLURM_TASK_PID") == str(os.getpid())
    is_the_command = sys.argv[0].endswith(("/launch", "launcher/__main__.py"))
    is_local = given.get("backend.name", "local") == "local"
    return is_the_task and is_the_command and is_local and "--multirun" not in sys.argv


def _one_run(environ: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The same directory on every node, and after a requeue."""
    name = f"slurm-{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}"
    defaults: dict[str, Any] = {"run.id": name, "run.dir": f"${{run.root}}/{name}"}
    if environ.get("SLURM_RESTART_COUNT", "0") != "0":
        defaults["run.reopen"] = True
    return {key: value for key, value in defaults.items() if key not in given}


def _one_task_for_each_node() -> LaunchError:
    return LaunchError(
        "launch starts a node's ranks itself, so srun must start it once on each node. Give "
        "srun --ntasks-per-node=1, and launch topology.processes_per_node."
    )
