"""The config values that follow from being a task of mpirun."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.hookspecs import Config, LaunchError

from .task import Task, find

_MEETING = ".launch-mpi-"
_HERE = {"backend": "local", "backend.detach": False}  # mpirun ends whatever outlives its tasks


def config_values(environ: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any] | None:
    given = _without_an_earlier_place(given)
    if str(given.get("topology.nodes")) == "1":
        return {}  # each task is a job of its own
    is_placed_by_hand = "store.endpoint" in given and "topology.nodes" in given
    is_in_a_rank = "LAUNCH_RUN_ID" in environ
    try:
        task = find(environ)
    except LaunchError:
        if is_placed_by_hand or is_in_a_rank:
            return {}
        raise
    if task is None:
        return None
    # Ranks do not inherit MPI's variables. Any that one has are from its own mpirun, which gives
    # an identity too, or are stand-ins from job.env.
    if task.size == 1 or (is_in_a_rank and not task.identity):
        return {}
    nodes = _nodes(task, given)
    if is_placed_by_hand and not _allows(given["topology.nodes"], nodes):
        return dict(_HERE)  # the tasks are several jobs, or a part of one
    _check(task, nodes, given)
    found: dict[str, Any] = {"topology.nodes": nodes, "topology.node_rank": task.rank}
    found |= _one_run(task, given)
    return _HERE | {key: value for key, value in found.items() if key not in given}


def _without_an_earlier_place(given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.yaml has every key, with the place that one task of that run had."""
    found = {key: value for key, value in given.items() if value is not None}
    if os.path.basename(str(found.get("store.endpoint"))).startswith(_MEETING):
        for key in ("store.endpoint", "topology.nodes", "topology.node_rank", "run.id"):
            found.pop(key, None)
    return found


def _nodes(task: Task, given: Mapping[str, Any]) -> int:
    spares = str(given.get("topology.spares", 0))
    return task.size - int(spares) if spares.isdecimal() else task.size


def _allows(asked: object, nodes: int) -> bool:
    """Whether topology.nodes, a number or a range, takes so many. The core judges a bad value."""
    bounds = str(asked).split(":")
    if not all(bound.isdecimal() for bound in bounds):
        return True
    return int(bounds[0]) <= nodes <= int(bounds[-1])


def _check(task: Task, nodes: int, given: Mapping[str, Any]) -> None:
    if task.shares_a_machine and "store.endpoint" not in given:
        raise LaunchError(
            "launch starts a node's ranks itself, so mpirun must start it once on each node. Give "
            f"mpirun {task.one_on_each_node}, and launch topology.processes_per_node. To try "
            "several nodes on one machine, give launch store.endpoint=127.0.0.1:29400."
        )
    if nodes < 1:
        raise LaunchError(
            f"mpirun has started {task.size} tasks, and topology.spares leaves none to run the "
            "job. Lower it, or start more tasks."
        )
    if not _allows(given.get("topology.nodes", nodes), nodes):
        raise LaunchError(
            f"topology.nodes is {given['topology.nodes']}, but mpirun has started {task.size} "
            "tasks. Leave topology.nodes out, or start one task for each node and each spare."
        )
    if not task.identity and not given.keys() & {"run.dir", "store.endpoint"}:
        raise LaunchError(
            "this mpirun does not tell its tasks which job they belong to, so they cannot agree on "
            "a run directory. Name a new one with run.dir."
        )


def _one_run(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """The same directory and meeting file for every task, and for no other job."""
    if "run.dir" in given:
        name = _digest(f"{task.identity} {given['run.dir']}")
    elif task.identity:
        name = _unused(_digest(task.identity), str(given.get("run.root", Config().run.root)))
    else:
        return {}
    found = {"run.dir": f"${{run.root}}/mpi-{name}", "store.endpoint": f"./{_MEETING}{name}"}
    if "store.endpoint" not in given:
        found["run.id"] = f"mpi-{name}"
    return found


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _unused(name: str, root: str) -> str:
    """An identity is made of a port or a process id, which a later job may be given again."""
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    folder = Path(os.path.expanduser(root))
    return next(each for each in names if not os.path.exists(folder / f"mpi-{each}/report.json"))
