"""Remove the run directory of a node that shares no disk, when it holds nothing of value."""

import os
import shutil
from pathlib import Path

from launcher.node.files import code
from launcher.runs import fetched
from launcher.runs.directory import RunDir
from launcher.runs.files import is_a_real_folder
from launcher.runs.start import Start


def code_folder(run: RunDir) -> Path:
    return run.own / "code"


def take_back(start: Start) -> None:
    """For a start whose agent was never run here."""
    shutil.rmtree(start.path, ignore_errors=True)
    if not Start.all(start.run) and not start.run.attempt_folders():
        discard(start.run)


def discard(run: RunDir) -> str:
    """Returns why it has been kept, or nothing. The client must have fetched all that is sent."""
    if not run.path.exists():
        return ""
    if any(start.is_live() for start in Start.all(run)):
        return "a job is still at work in it"
    try:
        if only_here := _never_sent(run):
            more = f" and {len(only_here) - 1} more" if only_here[1:] else ""
            return (
                f"it has files that the job wrote, and that are nowhere else: {only_here[0]}{more}"
            )
        shutil.rmtree(run.path)
    except OSError as error:
        return f"it cannot be removed: {error.strerror}"
    return ""


def _never_sent(run: RunDir) -> list[str]:
    sent = {name for n in run.attempt_folders() for name in fetched.names(run, n, has_ended=True)}
    found = []
    for entry in sorted(set(run.path.iterdir()) - {run.own}):
        if not run.is_our_copy(entry.name):
            found += _files(entry)
    for path in code.written_by_the_job(code_folder(run)):
        found += _files(path)
    names = (os.path.relpath(path, run.path) for path in found)
    return [name for name in names if name not in sent and not fetched.is_written_by_us(name)]


def _files(path: Path) -> list[Path]:
    if is_a_real_folder(path):
        return [each for entry in sorted(path.iterdir()) for each in _files(entry)]
    return [path]
