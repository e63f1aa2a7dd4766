"""The ranks' busy threads far exceed the cores that they have."""

import statistics
from collections import defaultdict
from operator import attrgetter

from launcher.diagnosis.findings.history import Seen, Window
from launcher.model.findings import JobFinding
from launcher.worker.ranges import named

KIND = "too_many_threads"
_FEWEST_IN_A_RANK = 4
"""Any rank has a few, for its collectives."""
_THREADS_A_CORE, _RUNNABLE_A_CORE = 3, 2
_RUNNABLE_IN_A_RANK = 2
_RUNNABLE = attrgetter("runnable")


def find(seen: Seen) -> JobFinding | None:
    by_host: dict[str, dict[int, Window]] = defaultdict(dict)
    for rank in sorted(seen.samples):
        if window := _crowded(seen, rank):
            by_host[seen.hosts[rank]][rank] = window
    hosts = [windows for windows in by_host.values() if _exceeds_the_cores(seen, windows)]
    if not hosts:
        return None
    ranks, first = sorted(rank for windows in hosts for rank in windows), hosts[0]
    cores = seen.samples[min(first)].cores
    threads = sum(seen.samples[rank].threads for rank in first)
    delay = statistics.fmean(window.share(attrgetter("delay")) for window in first.values())
    summary = (
        f"{threads} threads are busy in {named(first)}, on {cores:g} cores. The main thread of a "
        f"rank waits for a core for {min(delay, 1):.0%} of the time."
    )
    neighbours = sum(host == seen.hosts[min(first)] for host in seen.hosts.values())
    advice = (
        f"Give each rank at most {max(1, int(cores // neighbours))}, with OMP_NUM_THREADS or "
        "torch.set_num_threads, or give the job more CPUs."
    )
    return JobFinding(KIND, tuple(ranks), summary, advice=advice)


def _crowded(seen: Seen, rank: int) -> Window | None:
    if seen.samples[rank].threads < _FEWEST_IN_A_RANK:
        return None
    # Too many threads can make steps rare.
    everything = seen.since(rank, 0)
    windows = [*seen.windows(rank), *[everything] * (everything.seconds >= seen.least_seconds)]
    return next((each for each in windows if each.lasts(_RUNNABLE, _RUNNABLE_IN_A_RANK)), None)


def _exceeds_the_cores(seen: Seen, windows: dict[int, Window]) -> bool:
    cores = seen.samples[min(windows)].cores
    threads = sum(seen.samples[rank].threads for rank in windows)
    runnable = sum(window.share(_RUNNABLE) for window in windows.values())
    return 0 < _THREADS_A_CORE * cores <= threads and runnable >= _RUNNABLE_A_CORE * cores
