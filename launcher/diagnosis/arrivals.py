"""Work out how busy ranks were from when they queued the same collectives.

This is for recorders that do not say when a collective completed. A rank that queues one later than
its peers keeps them waiting for that long, unless it runs ahead of its own device, or has itself
been kept waiting by a rank in another group.
"""

import bisect
import dataclasses
import functools
import math
import statistics
from collections import defaultdict

from launcher.model.live import Gap, Pace, Step

_MOST_PEERS = 16
_NEGLIGIBLE = 0.02
"""Of a step."""


def with_busy(team: list[Pace]) -> list[Pace]:
    """In a step that has gaps, `busy` becomes the share for which the peers waited for the rank."""
    if not any(pace.steps[-1].gaps for pace in team if pace.steps):
        return team
    arrivals = _Arrivals(team)
    return [dataclasses.replace(p, steps=tuple(map(arrivals.settled, p.steps))) for p in team]


class _Arrivals:
    def __init__(self, team: list[Pace]) -> None:
        self.members: dict[str, list[list[tuple[int, float]]]] = defaultdict(list)
        """By group and member: the collectives that it has told of, and when it queued each."""
        for pace in team:
            told: dict[str, set[tuple[int, float]]] = defaultdict(set)
            for gap in (gap for step in pace.steps for gap in step.gaps):
                for queued in (gap.before, gap.after):
                    told[queued.group].add((queued.seq, queued.time))
            for group, times in told.items():
                self.members[group].append(sorted(times))
        self.usual = functools.cache(self._usual)
        self.last = functools.cache(self._last)

    def settled(self, step: Step) -> Step:
        if not step.gaps:
            return step
        length = step.end - step.start
        late = max(self._lateness(gap, _NEGLIGIBLE * length) for gap in step.gaps)
        return dataclasses.replace(step, busy=min(1, late / length))

    def _lateness(self, gap: Gap, negligible: float) -> float:
        queued = gap.after
        late = queued.time - self.usual(queued.group, queued.seq)
        if not gap.was_idle or late <= negligible:
            return 0
        # It may have needed the result of the collective before, which took its last member.
        own = queued.time - self.last(gap.before.group, gap.before.seq)
        return max(0, min(late, own))

    def _usual(self, group: str, seq: int) -> float:
        members = self.members[group]
        sample = members[:: math.ceil(len(members) / _MOST_PEERS)]
        return statistics.median_low(_no_later_than(times, seq) for times in sample)

    def _last(self, group: str, seq: int) -> float:
        bounds = (_no_later_than(times, seq) for times in self.members[group])
        return max(filter(math.isfinite, bounds))


def _no_later_than(times: list[tuple[int, float]], seq: int) -> float:
    """When a member queued a collective, or else the next that it has told of. Erring late makes
    nobody else look slow."""
    index = bisect.bisect_left(times, (seq, -math.inf))
    return times[index][1] if index < len(times) else math.inf
