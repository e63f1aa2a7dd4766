"""Notice that mpirun has bound this task, and with it all the node's ranks, to a few CPUs."""

import os
from collections.abc import Mapping

import psutil

from . import task


def cautions(environ: Mapping[str, str]) -> list[str]:
    if not hasattr(os, "sched_getaffinity"):
        return []
    try:
        daemon = _daemon(environ)
        if daemon is None:
            return []
        ours, available = len(os.sched_getaffinity(0)), len(os.sched_getaffinity(daemon.pid))
    except (psutil.Error, OSError):
        return []
    if ours >= available:
        return []
    return [
        f"mpirun has bound this node's task to {ours} of its {available} CPUs, which all its ranks "
        "must share. Give mpirun --bind-to none"
    ]


def _daemon(environ: Mapping[str, str]) -> psutil.Process | None:
    """The process that has started the task: the nearest above us without a task's variables."""
    ours = set(task.variables(environ))
    for ancestor in psutil.Process().parents():
        if not ours <= ancestor.environ().keys():
            return ancestor
    return None
