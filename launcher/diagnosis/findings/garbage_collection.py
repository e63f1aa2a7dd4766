"""Python's collector costs much of the time, on one rank or on each in turn."""

import statistics
from collections.abc import Iterable
from operator import attrgetter

from launcher.diagnosis.findings.history import Seen, Window
from launcher.model.findings import JobFinding
from launcher.model.samples import Pause
from launcher.worker.ranges import named

KIND = "garbage_collection"
_LEAST_COST = 0.1
_LEAST_SECONDS = 1
"""Of collecting. A program's first few collections also go through all that it has imported."""
_FEWEST_PAUSES = 4
_COLLECTING = attrgetter("collecting")
_ADVICE = (
    "Call gc.freeze() once the data and the model are loaded. Or call gc.disable(), and "
    "gc.collect() on all ranks in the same steps."
)


def find(seen: Seen) -> JobFinding | None:
    def in_all(rank: int) -> float:
        return sum(period.collecting for period in seen.samples[rank].periods)

    if not seen.samples:
        return None
    for window in seen.windows(max(seen.samples, key=in_all)):
        windows = {rank: seen.since(rank, window.start) for rank in sorted(seen.samples)}
        shares = {rank: each.share(_COLLECTING) for rank, each in windows.items()}
        pauses = [
            pause
            for own in seen.samples.values()
            for pause in own.pauses
            if pause.start >= window.start
        ]
        own = max(shares.values()) if window.lasts(_COLLECTING, _LEAST_COST) else 0
        cost = max(own, _lost_in_turn(window, windows.values(), pauses))
        if cost >= _LEAST_COST and cost * window.seconds >= _LEAST_SECONDS:
            ranks = [rank for rank, share in shares.items() if share >= max(shares.values()) / 4]
            return JobFinding(KIND, tuple(ranks), _summary(ranks, cost, pauses), advice=_ADVICE)
    return None


def _lost_in_turn(window: Window, everyone: Iterable[Window], pauses: list[Pause]) -> float:
    """The share of time in which some rank collects, as far as the others are seen to wait."""
    middle = window.start + window.seconds / 2
    early = [pause for pause in pauses if pause.start < middle]
    if min(len(early), len(pauses) - len(early)) < _FEWEST_PAUSES / 2:
        return 0
    covered = until = 0.0
    for pause in sorted(pauses, key=attrgetter("start")):
        covered += max(0, pause.end - max(pause.start, until))
        until = max(until, pause.end)
    idle = (each.share(lambda period: period.collecting + period.waiting) for each in everyone)
    return min(covered / window.seconds, statistics.median(idle))


def _summary(ranks: list[int], cost: float, pauses: list[Pause]) -> str:
    summary = f"Python's garbage collector, in {named(ranks)}, takes {cost:.0%} of the job's time."
    if pauses:
        usual = statistics.median(pause.end - pause.start for pause in pauses)
        summary += f" A long collection stops a rank for {1000 * usual:,.0f} ms."
    return summary
