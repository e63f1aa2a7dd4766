"""Add a rank's samples up into periods: where its time goes. Findings are made from those."""

from __future__ import annotations

from .collector import CollectorClock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Line = tuple[str, int, str]

COMPUTING, WAITING, LOADING, STARTING_AN_EPOCH = range(4)
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.5, 10
_PERIODS_TO_DOUBLE = 10
_LONG_PAUSE, _MOST_PAUSES = 0.01, 32
_FINE_FROM, _FINE_EVERY, _FINE_STEPS = (10, 100, 400), 2000, 40
"""By their numbers, so that all ranks choose the same steps."""
_FINE_SAMPLES_A_STEP, _SHORTEST_FINE_PAUSE = 16, 0.002


class Periods:
    def __init__(self) -> None:
        self.collector = CollectorClock()
        self.start_again(counts_calls=True)

    def start_again(self, counts_calls: bool) -> None:
        """Once a program makes real steps, what it did before was its start."""
        self.counts_calls = counts_calls
        self.fine = FineSteps()
        self.first_began: float | None = None
        self.is_at_an_epoch = False
        self._begin(0, 0)

    def _begin(self, now: float, count: int) -> None:
        self.began, self.count = now, count
        self.spent = dict.fromkeys(("data", "at_epochs", "waiting", "collecting"), 0.0)
        self.data_lines: dict[Line, float] = {}
        self.pauses: list[tuple[float, float]] = []

    def add(self, now: float, seconds: float, count: int, activity: int, line: Line | None) -> None:
        """A sample, which stands for the `seconds` before it. `count` is of the rank's steps."""
        collections = self.collector.take()
        if self.first_began is None:
            if count:  # what came before is start-up
                self.first_began = now
                self._begin(now, count)
            return
        # No sample can be taken during a collection, so this one was held up by it.
        collecting = min(seconds, sum(end - start for start, end in collections))
        self.spent["collecting"] += collecting
        self.pauses += [each for each in collections if each[1] - each[0] >= _LONG_PAUSE]
        seconds -= collecting
        self.is_at_an_epoch = activity == STARTING_AN_EPOCH or (
            self.is_at_an_epoch and activity == LOADING and count == self.fine.count
        )
        if activity == WAITING:
            self.spent["waiting"] += seconds
        elif activity != COMPUTING:
            self.spent["data"] += seconds
            self.spent["at_epochs"] += seconds * self.is_at_an_epoch
            if line:
                self.data_lines[line] = self.data_lines.get(line, 0) + seconds
        self.fine.add(now, count, 0 if activity == WAITING else seconds)

    def is_due(self, now: float) -> bool:
        """They are short at first, so that a short job has several."""
        if self.first_began is None:
            return False
        length = (now - self.first_began) / _PERIODS_TO_DOUBLE
        return now - self.began >= min(max(length, _SHORTEST_PERIOD), _LONGEST_PERIOD)

    def take(self, now: float, count: int) -> dict[str, Any] | None:
        """End the period, and begin the next."""
        if self.first_began is None or now <= self.began:
            return None
        found = {
            "period": {"start": self.began, "end": now, "steps": max(0, count - self.count)}
            | self.spent,
            "pauses": self.pauses[-_MOST_PAUSES:],
            "works": self.fine.take(),
            "data_line": max(self.data_lines, key=self.data_lines.__getitem__, default=None),
        }
        self._begin(now, count)
        return found


class FineSteps:
    """Now and then, some steps are sampled so often that each one's work can be told."""

    def __init__(self) -> None:
        self.count = self.samples = 0
        self.began = self.busy = self.last_took = 0.0
        self.works: list[dict[str, float]] = []

    def pause(self, now: float) -> float | None:
        """Until the next sample, if this is one of those steps."""
        since = [self.count - first for first in _FINE_FROM]
        if self.count >= _FINE_EVERY:
            since = [self.count % _FINE_EVERY]
        if not any(0 <= steps < _FINE_STEPS for steps in since):
            return None
        step = max(self.last_took, now - self.began)
        return max(step / _FINE_SAMPLES_A_STEP, _SHORTEST_FINE_PAUSE)

    def add(self, now: float, count: int, busy: float) -> None:
        self.busy, self.samples = self.busy + busy, self.samples + 1
        if count == self.count:
            return
        took = now - self.began
        if count == self.count + 1 and self.began and self.pause(now):
            work = {"step": count, "seconds": took, "busy": self.busy, "samples": self.samples}
            self.works.append(work)
        self.last_took = took / max(1, count - self.count) if self.began else 0
        self.count, self.began, self.busy, self.samples = count, now, 0, 0

    def take(self) -> list[dict[str, float]]:
        works, self.works = self.works, []
        return works
