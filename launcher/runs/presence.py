"""Which nodes are at work in a run directory.

Each keeps a small file there. File locks would not do: shared file systems often have none, or
ones that only some machines see.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from launcher.model.report import Report
from launcher.runs.directory import RunDir, write_file
from launcher.worker.debug import swallow

REFRESH_EVERY = 10
_STALE_AFTER = 120  # for another machine's file. It allows for caches, and for clocks that differ.
_LEAVING = ".leaving"
STARTING = "starting"
"""Stands for a node whose guard has been started, and has yet to arrive."""


def _machine() -> str:
    """Something that is the same for processes that can see each other."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return os.uname().nodename


def _identity(pid: int) -> str | None:
    """With its start time, so that it is not mistaken for a later process that has its id."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else f"{pid} {int(fields[18])}"
    return None


def _is_alive(file: Path) -> bool:
    with swallow(OSError, ValueError, KeyError):
        content = json.loads(file.read_bytes())
        if content["machine"] != _machine():
            return time.time() - file.stat().st_mtime < _STALE_AFTER
        return any(_identity(int(each.split()[0])) == each for each in content["processes"])
    return False


def _files(run: RunDir) -> list[Path]:
    return [file for file in run.nodes.glob("*") if not file.name.startswith(".")]


def is_at_work(run: RunDir, node: str) -> bool:
    return _is_alive(run.nodes / node)


def is_anyone_at_work(run: RunDir, besides: str = "") -> bool:
    others = (file for file in _files(run) if file.name != besides)
    return any(map(_is_alive, others)) or _is_locked_by_an_earlier_release(run)


def _is_locked_by_an_earlier_release(run: RunDir) -> bool:
    with contextlib.suppress(OSError), (run.path / ".alive").open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def arrive(run: RunDir, node: str, pids: Iterable[int]) -> None:
    """The node counts as at work for as long as one of these processes lives."""
    content = {"machine": _machine(), "processes": [*filter(None, map(_identity, pids))]}
    run.nodes.mkdir(exist_ok=True)
    write_file(run.nodes / node, json.dumps(content).encode())


def refresh(run: RunDir, node: str) -> None:
    os.utime(run.nodes / node)


def leave(run: RunDir, node: str, account: Report | None = None, job_is_over: bool = True) -> None:
    """`account` is a report that the node has written for itself, without a coordinator.

    It becomes the directory's report if there is no other, unless the job may still be going on in
    this same directory. So the last node to leave writes it.
    """
    own, leaving = run.nodes / node, run.nodes / f"{node}{_LEAVING}"
    with contextlib.suppress(FileNotFoundError):
        own.rename(leaving)
    try:
        others = (file for file in _files(run) if not file.name.endswith((_LEAVING, STARTING)))
        if account and (job_is_over or not any(map(_is_alive, others))) and not run.final_report():
            if not job_is_over:
                run.left_early.touch()
            run.write_report(account)
    finally:
        leaving.unlink(missing_ok=True)
