"""Pass on how the ranks of this node spend their steps, for the coordinator to compare."""

import asyncio
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.diagnosis.stragglers import WINDOWS, extended
from launcher.model.evidence import Location
from launcher.model.live import Gap, Pace, Queued, Spot, Step
from launcher.worker.debug import swallow

_FOR_THE_OTHER_RANKS = 0.1
_RANKS_A_SECOND = 400
"""Nodes of a large job report less often, to spare the coordinator."""
_MOST_SPOTS = 8


class _RankPace:
    def __init__(self) -> None:
        self.latest: deque[dict[str, Any]] = deque(maxlen=WINDOWS[0])
        self.delayed: tuple[float, float] | None = None
        """When we last looked, and for how long it had been kept from a CPU by then."""

    def delay(self, pid: int) -> float:
        before, now = self.delayed, time.monotonic()
        with swallow(OSError):
            self.delayed = now, int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
            if before:
                return round(max(0, self.delayed[1] - before[1]) / (now - before[0]), 3)
        return 0

    def spots(self) -> tuple[Spot, ...]:
        """Without the steps that something else has made long, such as a checkpoint."""
        lengths = [step["end"] - step["start"] for step in self.latest]
        longest, total = 2 * statistics.median(lengths), 0.0
        seconds: Counter[tuple[str, int, str]] = Counter()
        for step, length in zip(self.latest, lengths, strict=True):
            if length <= longest:
                total += length
                seconds.update({tuple(line): spent for line, spent in step["lines"]})
        most = seconds.most_common(_MOST_SPOTS)
        return tuple(Spot(Location(*line), round(spent / total, 3)) for line, spent in most)


def _gap(gap: dict[str, Any], offset: float) -> Gap:
    before, after = (
        Queued(end["group"], end["seq"], round(end["time"] + offset, 4))
        for end in (gap["before"], gap["after"])
    )
    return Gap(before, after, gap["was_idle"])


class PaceReporter:
    def __init__(
        self, world_size: int, offset: Callable[[], float], tell: Callable[[tuple[Pace, ...]], None]
    ) -> None:
        """`offset` turns this node's clock into the coordinator's."""
        self.pause = max(_FOR_THE_OTHER_RANKS, world_size / _RANKS_A_SECOND)
        self.offset, self.tell = offset, tell
        self.ranks: dict[int, _RankPace] = {}
        self.untold: dict[int, Pace] = {}
        self.timer: asyncio.TimerHandle | None = None

    def hear(self, rank: int, pid: int, message: dict[str, Any]) -> None:
        own, offset = self.ranks.setdefault(rank, _RankPace()), self.offset()
        own.latest += message["steps"]
        delay = own.delay(pid)
        steps = tuple(
            Step(
                round(step["start"] + offset, 4),
                round(step["end"] + offset, 4),
                round(min(step["busy"], 1), 3),
                step["count"],
                delay,
                tuple(_gap(gap, offset) for gap in step.get("gaps", ())),
            )
            for step in message["steps"]
        )
        pace = Pace(rank, steps, own.spots(), tuple(message["groups"]), message["runs_ahead"])
        self.untold[rank] = extended(self.untold.get(rank), pace)
        self.timer = self.timer or asyncio.get_running_loop().call_later(self.pause, self.flush)

    def flush(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.tell(tuple(self.untold.values()))
        self.timer, self.untold = None, {}
