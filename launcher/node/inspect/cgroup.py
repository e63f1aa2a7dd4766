"""What our control group allows, and what it has done about memory, under version 1 or 2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil


def _folders(controller: str) -> Iterator[Path]:
    """Our own group's, and then those above it. In a container, ours is mounted at the root."""
    with contextlib.suppress(OSError):
        for entry in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = entry.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = Path("/sys/fs/cgroup", controller if controllers else "")
                own = root / path.lstrip("/")
                yield from (own, *own.parents[: len(own.parts) - len(root.parts)])


def _words(folder: Path, *names: str) -> list[str]:
    """Of those of the files that exist."""
    found = []
    for name in names:
        with contextlib.suppress(OSError):
            found += (folder / name).read_text().split()
    return found


def _counter(words: list[str], name: str) -> int | None:
    return int(words[words.index(name) + 1]) if name in words else None


def oom_kills() -> int:
    """How many of its processes the kernel has killed for memory."""
    for folder in _folders("memory"):
        count = _counter(_words(folder, "memory.oom_control", "memory.events"), "oom_kill")
        if count is not None:
            return count
    return 0


def room() -> int:
    """The bytes that can still be taken, here and on the machine. Cached files give way."""
    least = psutil.virtual_memory().available
    for folder in _folders("memory"):
        limit = _words(folder, "memory.limit_in_bytes", "memory.max")
        if limit and limit[0].isdecimal():
            counters = _words(folder, "memory.stat")
            names = ("total_rss", "total_shmem") if "total_rss" in counters else ("anon", "shmem")
            used = sum(_counter(counters, name) or 0 for name in names)
            least = min(least, int(limit[0]) - used)
    return max(0, least)


def cpu_quota() -> float:
    """In cores."""
    least = math.inf
    for folder in _folders("cpu"):
        quota = _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us", "cpu.max")
        if len(quota) == 2 and quota[0].isdecimal():
            least = min(least, int(quota[0]) / int(quota[1]))
    return least
