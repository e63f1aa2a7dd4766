"""A rank or its workers grow steadily."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from launcher.diagnosis import render
from launcher.diagnosis.findings.history import Seen, Window
from launcher.model.findings import JobFinding
from launcher.model.samples import Period
from launcher.worker.ranges import named

KIND = "memory_grows"
_LEAST_GROWTH = 200e6
_PARTS = 5
_LEAST_OF_THE_MEAN = 0.4
"""What it must grow by in every part. Warming up levels off, and a leak does not."""
_FURTHEST_LIMIT = 30 * 24 * 3600
_ADVICE = (
    "Look for a list or a cache that gains something in every step, such as a loss that was not "
    "detached. If it is a cache that will be full in time, ignore this kind."
)


@dataclass(frozen=True)
class _Growth:
    rate: float
    """Bytes a second."""
    a_step: float
    size: int
    is_of_workers: bool


def find(seen: Seen) -> JobFinding | None:
    growing = {rank: found for rank in sorted(seen.samples) if (found := _growth(seen, rank))}
    if not growing:
        return None
    worst = max(growing, key=lambda rank: growing[rank].rate)
    growth, room = growing[worst], seen.samples[worst].room
    on_its_host = sum(
        g.rate for rank, g in growing.items() if seen.hosts[rank] == seen.hosts[worst]
    )
    if room is not None and room / on_its_host > _FURTHEST_LIMIT:
        return None
    whose = f"the workers of {named(growing)}" if growth.is_of_workers else named(growing)
    summary = (
        f"the memory of {whose} grows steadily, by {render.growth(growth.rate)} or "
        f"{render.size(growth.a_step)} a step, and has come to {render.size(growth.size)}."
    )
    if room is not None:
        summary += f" At that rate it runs out in {render.duration(room / on_its_host)}."
    return JobFinding(KIND, tuple(growing), summary, advice=_ADVICE)


def disproof(seen: Seen, finding: JobFinding) -> str | None:
    """A buffer or a cache is full, if the later half of the run has added next to nothing."""
    for rank in finding.ranks:
        if not seen.since(rank, 0).seconds:  # its first real step has begun its history anew
            return None
        later = seen.since(rank, 0).parts(2)[1]
        sizes = [each.memory + each.workers_memory for each in later.periods]
        if later.seconds < seen.least_seconds or max(sizes) - sizes[0] > _LEAST_GROWTH / 10:
            return None
    return "the memory has stopped growing"


def _growth(seen: Seen, rank: int) -> _Growth | None:
    for window in seen.windows(rank):
        for name in ("memory", "workers_memory"):
            size = attrgetter(name)
            if rate := _steady_rate(window, size):
                a_step = rate * window.seconds / window.steps
                return _Growth(rate, a_step, size(window.periods[-1]), name != "memory")
    return None


def _steady_rate(window: Window, size: Callable[[Period], int]) -> float | None:
    """It goes by the least in each part, since a step's own memory comes and goes."""
    if size(window.periods[-1]) - min(map(size, window.periods)) < _LEAST_GROWTH:
        return None
    parts = window.parts(_PARTS)
    if not all(part.steps for part in parts):
        return None
    lows = [min(part.periods, key=size) for part in parts]
    grown = size(lows[-1]) - size(lows[0])
    if grown < _LEAST_GROWTH:
        return None
    rate = grown / (lows[-1].end - lows[0].end)
    for earlier, later in itertools.pairwise(lows):
        if size(later) - size(earlier) < _LEAST_OF_THE_MEAN * rate * (later.end - earlier.end):
            return None
    return rate
