"""Who is at work in a run directory.

Each keeps a small file in a folder there. File locks would not do: shared file systems often have
none, or ones that only some machines see.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.runs.files import names_in, write_file

REFRESH_EVERY = 10
_SILENT_AFTER = 120  # it allows for caches, and for clocks that differ


@dataclass(frozen=True)
class Life:
    """`alive` and `dead` are proved. Of a process on another machine we know only whether it has
    given a `recent` sign of life, or has been `silent`."""

    state: Literal["alive", "recent", "silent", "dead", "absent"]
    seen_at: float = 0

    @property
    def is_at_work(self) -> bool:
        return self.state in ("alive", "recent")

    @property
    def may_be_at_work(self) -> bool:
        return self.is_at_work or self.state == "silent"


@functools.cache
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
        if state != b"Z":
            return f"{pid} {int(fields[18])}"
    return None


def _is_running(identity: str) -> bool:
    pid = int(identity.split()[0])
    if found := _identity(pid):
        return found == identity
    try:
        os.kill(pid, 0)
    except PermissionError:  # /proc hides other users' processes
        return not os.path.exists(f"/proc/{pid}")
    except (ProcessLookupError, OverflowError):
        pass
    return False


def _life(file: Path) -> Life:
    try:
        content, seen_at = json.loads(file.read_bytes()), file.stat().st_mtime
        if content["machine"] == _machine():
            is_alive = any(map(_is_running, content["processes"]))
            return Life("alive" if is_alive else "dead", seen_at)
        is_another_boot = content["machine"].split()[0] != _machine().split()[0]
        has_rebooted = is_another_boot and content.get("host") == os.uname().nodename
    except FileNotFoundError:
        return Life("absent")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return Life("silent")
    if time.time() - seen_at < _SILENT_AFTER:
        return Life("recent", seen_at)
    return Life("dead" if has_rebooted else "silent", seen_at)


class Presence:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def arrive(self, name: str, pids: Iterable[int]) -> None:
        """It counts as at work for as long as one of these processes lives."""
        processes = [*filter(None, map(_identity, pids))]
        content = {"machine": _machine(), "host": os.uname().nodename, "processes": processes}
        self.folder.mkdir(exist_ok=True)
        write_file(self.folder / name, json.dumps(content).encode())

    def refresh(self, name: str) -> None:
        """For other machines, this has to be called about every `REFRESH_EVERY` seconds."""
        os.utime(self.folder / name)

    def leave(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def rename(self, name: str, new: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.folder / name).rename(self.folder / new)

    def names(self) -> list[str]:
        return names_in(self.folder)

    def life(self, names: Iterable[str] | None = None) -> Life:
        """That of the liveliest of these, or of all."""
        found = Life("absent")
        for name in self.names() if names is None else names:
            life = _life(self.folder / name)
            if life.is_at_work:
                return life
            if life.state == "silent" or found.state == "absent":
                found = Life(life.state, max(life.seen_at, found.seen_at))
        return found
