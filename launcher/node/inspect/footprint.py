"""What a rank takes of its machine, as /proc shows it: memory, and threads that want a CPU."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import psutil

from launcher.node.inspect import cgroup

_PAGE = os.sysconf("SC_PAGE_SIZE")
_SHARE_FOR_LOOKING = 0.001
"""Of a core, for finding the ranks' processes among all that the machine has."""
_OFTEN_RUNNABLE = 0.1


def memory(pid: int) -> int:
    """In bytes, without the pages of files, which the kernel can drop."""
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
        return (int(resident) - int(shared)) * _PAGE
    return 0


def _scheduled(folder: str) -> tuple[float, float]:
    """For how many seconds a thread has run, and been ready to run with no CPU."""
    with contextlib.suppress(OSError), open(f"{folder}/schedstat", "rb") as file:
        ran, waited, *_ = file.read().split()
        return int(ran) / 1e9, int(waited) / 1e9
    return 0, 0


class Machine:
    """What all the ranks of a node share. It is looked at again only when that is cheap."""

    def __init__(self) -> None:
        self.children: dict[int, list[psutil.Process]] = {}
        self.room: int | None = None
        self.cores = 0.0
        self.look_at = 0.0

    def refresh(self, ranks: Iterable[int]) -> None:
        if time.monotonic() < self.look_at:
            return
        began, cpus = time.thread_time(), set[int]()
        self.children = defaultdict(list)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                self.children[process.ppid()].append(process)
        for pid in ranks:
            with contextlib.suppress(OSError):
                # OpenMP can bind the main thread to one of the cores that its process has.
                cpus |= os.sched_getaffinity(pid) | os.sched_getaffinity(0)
        self.room, self.cores = cgroup.room(), min(len(cpus), cgroup.cpu_quota())
        self.look_at = time.monotonic() + (time.thread_time() - began) / _SHARE_FOR_LOOKING

    def descendants(self, pid: int) -> list[psutil.Process]:
        found = list(self.children.get(pid, ()))
        for process in found:  # which grows meanwhile
            found += self.children.get(process.pid, ())
        return found


class Threads:
    """Of one process. Each call is about the time since the last."""

    def __init__(self, pid: int) -> None:
        self.folder = f"/proc/{pid}"
        self.delayed = _scheduled(self.folder)[1]
        self.runnable: dict[str, float] = {}

    def delay(self) -> float:
        """The seconds for which the main thread has had no CPU."""
        before, self.delayed = self.delayed, _scheduled(self.folder)[1]
        return max(0, self.delayed - before)

    def demand(self, seconds: float) -> tuple[float, int]:
        """The seconds for which threads have wanted a CPU, and how many of them often did."""
        before, self.runnable = self.runnable, {}
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"{self.folder}/task"):
                self.runnable[thread] = sum(_scheduled(f"{self.folder}/task/{thread}"))
        spent = [now - before[thread] for thread, now in self.runnable.items() if thread in before]
        return max(0, sum(spent)), sum(each >= _OFTEN_RUNNABLE * seconds for each in spent)

    def skip_demand(self) -> None:
        self.runnable = {}
