"""Make and remove what a node that shares no disk with the client has of a run."""

import contextlib
import shutil

from launcher.node.files.code import remove
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir
from launcher.runs.files import names_in
from launcher.runs.start import Start


def make_privately(start: Start) -> None:
    """No other user can look into it at any moment."""
    workspace = Workspace(start.run)
    outermost = workspace.top if workspace.is_apart else start.run.path
    if workspace.is_apart:  # `backend.folder`, in which the names of all the runs can be read
        outermost.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    outermost.parent.mkdir(parents=True, exist_ok=True)
    outermost.mkdir(0o700, exist_ok=True)
    start.path.mkdir(parents=True, exist_ok=True)


def has_files(run: RunDir) -> bool:
    """Whether the job has any there."""
    workspace = Workspace(run)
    if not workspace.stash.exists():
        return False
    try:
        unreadable: list[str] = []
        has_any = (
            workspace.listing(unreadable=unreadable) or unreadable or any(workspace.set_aside())
        )
        return bool(has_any or names_in(workspace.stash / "by-id"))
    except OSError:
        return True


def take_back(start: Start) -> None:
    """For a start whose agent was never run here."""
    shutil.rmtree(start.path, ignore_errors=True)
    if not Start.all(start.run) and not start.run.attempt_folders():
        discard(start.run, with_files=False)


def discard(run: RunDir, with_files: bool) -> str:
    """Returns why it has been kept, or nothing. The client must have fetched the logs."""
    if not run.path.exists():
        return ""
    if any(start.is_live() for start in Start.all(run)):
        return "a job is still at work in it"
    if not with_files and has_files(run):
        return "it has files of the job's that were never fetched"
    workspace = Workspace(run)
    try:
        remove(run.path)
        if workspace.is_apart:
            with contextlib.suppress(OSError):  # another node shares the disk, and is not done
                run.path.parent.rmdir()
            if not run.path.parent.exists():
                remove(workspace.top)
    except OSError as error:
        return f"it cannot be removed: {error.strerror}"
    return ""
