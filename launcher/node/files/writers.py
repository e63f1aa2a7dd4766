"""Which files processes have open for writing, according to /proc."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launcher.node.files.workspace import Workspace


@dataclass(frozen=True)
class Writer:
    pid: int
    appends: bool


def writers(workspace: Workspace, pids: Iterable[int]) -> dict[str, Writer]:
    """By the name of each of the job's files that one of these has open."""
    folders = {f"{os.path.realpath(each)}/": each for each in (workspace.files, workspace.code)}
    found = {}
    for pid in pids:
        for descriptor in _descriptors(pid):
            with contextlib.suppress(OSError):
                path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                for real, folder in folders.items():
                    if path.startswith(real) and (flags := _flags(pid, descriptor)) & os.O_ACCMODE:
                        if name := workspace.name_of(f"{folder}/{path.removeprefix(real)}"):
                            found[name] = Writer(pid, bool(flags & os.O_APPEND))
    return found


def _descriptors(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return []


def _flags(pid: int, descriptor: str) -> int:
    lines = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text().splitlines()
    return next((int(line.split()[1], 8) for line in lines if line.startswith("flags:")), 0)


def is_alive(pid: int) -> bool:
    """A dying process loses its command line before its files are closed."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False
