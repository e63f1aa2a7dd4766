"""Find the ranks that keep the others waiting, step after step.

Ranks that work together take the same time for a step. So the slow one is the one that is busy for
more of that time than its peers, and a rank that only waits for it looks like any other.
"""

import bisect
import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from launcher.diagnosis import arrivals
from launcher.model.evidence import Location
from launcher.model.live import Pace, Step

WINDOWS = (20, 80)
"""In steps. The longer one finds what the noise hides in the shorter."""
_WINDOW_TO_RECOVER = 40
_LEAST_EXCESS = 0.07
"""Of the job's time."""
_LEAST_RATIO = 1.1
"""To the time for which the peers are busy."""
_MOST_PEERS = 16
_MOST_EXCESS = 0.99


@dataclass(frozen=True)
class Lag:
    """Of one rank."""

    excess: float
    """The share of the job's time in which it is busy and its peers wait."""
    location: Location | None
    since: float


def slowdown(excess: float) -> float:
    return round(1 / (1 - min(excess, _MOST_EXCESS)), 2)


def find(
    paces: Collection[Pace], hosts: Mapping[int, str], known: Collection[int] = ()
) -> dict[int, Lag]:
    """By rank. Those that are `known` to be slow stay so until they have clearly caught up."""
    found: dict[int, Lag] = {}
    for team in map(arrivals.with_busy, teams(paces)):
        for length in reversed(WINDOWS):
            if window := _Window.of(team, hosts, length):
                found |= window.lags()
        unsure = [pace for pace in team if pace.rank in known and pace.rank not in found]
        length = min([_WINDOW_TO_RECOVER, *(len(pace.steps) // 2 for pace in unsure)])
        if unsure and (window := _Window.of(team, hosts, max(length, WINDOWS[0]))):
            found |= {p.rank: lag for p in unsure if (lag := window.lasting_lag(p))}
    return found


def can_judge(paces: Collection[Pace], hosts: Mapping[int, str]) -> set[int]:
    """The ranks of which `find` can say that they are not slow."""
    windows = (_Window.of(team, hosts, WINDOWS[0]) for team in teams(paces))
    return {rank for window in windows if window for rank in window.busy}


def teams(paces: Collection[Pace]) -> Iterator[list[Pace]]:
    """Ranks that can hold each other up, directly or through other ranks."""
    users: dict[str, list[Pace]] = defaultdict(list)
    for pace in paces:
        for group in pace.groups:
            users[group].append(pace)
    seen: set[int] = set()
    for first in paces:
        team = [] if first.rank in seen else [first]
        seen.add(first.rank)
        for pace in team:  # which grows meanwhile
            for group in pace.groups:
                new = [other for other in users.pop(group, ()) if other.rank not in seen]
                seen.update(other.rank for other in new)
                team += new
        if len(team) > 1:
            yield team


@dataclass(frozen=True)
class _Shares:
    busy: float
    delay: float
    rate: float
    """Steps per second."""


def _shares(steps: Sequence[Step], *spans: tuple[float, float]) -> _Shares | None:
    """None unless the steps cover most of that time."""
    covered = busy = delay = count = 0.0
    for start, end in spans:
        for index in range(bisect.bisect(steps, start, key=lambda step: step.end), len(steps)):
            step = steps[index]
            if step.start >= end:
                break
            overlap = min(end, step.end) - max(start, step.start)
            covered += overlap
            busy += overlap * step.busy
            delay += overlap * step.delay
            count += overlap * step.count / (step.end - step.start)
    if covered <= sum(end - start for start, end in spans) / 2:
        return None
    return _Shares(busy / covered, delay / covered, count / covered)


def _spans(steps: Sequence[Step]) -> list[tuple[float, float]]:
    """The stretches of time that they cover. A device's recorder holds only the latest steps
    whenever it is read, so there can be long gaps."""
    spans: list[tuple[float, float]] = []
    for step in steps:
        if spans and step.start <= spans[-1][1]:
            spans[-1] = spans[-1][0], step.end
        else:
            spans.append((step.start, step.end))
    return spans


class _Window:
    """The same stretch of time on every rank of a team, cut up by the steps of one of them."""

    @classmethod
    def of(cls, team: list[Pace], hosts: Mapping[int, str], length: int) -> "_Window | None":
        ready = [pace for pace in team if len(pace.steps) >= length]
        if 2 * len(ready) < len(team):
            return None
        ready.sort(key=lambda pace: pace.steps[-1].end - pace.steps[-length].start)
        typical = ready[len(ready) // 2].steps
        ends = (pace.steps[-1].end for pace in team if pace.steps)
        horizon = min(end for end in ends if end > typical[-length // 2].start)
        steps = [step for step in typical if (step.start + step.end) / 2 < horizon][-length:]
        return cls(team, hosts, steps) if len(steps) == length else None

    def __init__(self, team: list[Pace], hosts: Mapping[int, str], steps: list[Step]) -> None:
        self.steps, self.hosts = steps, hosts
        spans = _spans(steps)
        found = {pace.rank: _shares(pace.steps, *spans) for pace in team}
        self.shares = {rank: shares for rank, shares in found.items() if shares}
        self.team = [pace for pace in team if pace.rank in self.shares]
        self.busy = {rank: shares.busy for rank, shares in self.shares.items()}
        self.usual = statistics.median_low(self.busy.values())
        self.least_excess = max(_LEAST_EXCESS, self.usual * (_LEAST_RATIO - 1))
        # Among many ranks, chance alone puts some far from the rest.
        self.least_certainty = max(4, 3 + math.log2(len(team)) / 2)
        peers = [pace for pace in self.team if abs(self._excess(pace)) < self.least_excess]
        self.peers = peers[:: math.ceil(len(peers) / _MOST_PEERS)]
        self.peers_by_step: list[list[_Shares]] = []
        delays: dict[str, list[float]] = defaultdict(list)
        for rank, shares in self.shares.items():
            delays[hosts[rank]].append(shares.delay)
        self.host_delays = {host: statistics.median(each) for host, each in delays.items()}

    def _excess(self, pace: Pace) -> float:
        return self.busy[pace.rank] - self.usual

    def lags(self) -> dict[int, Lag]:
        suspects = [pace for pace in self.team if self._excess(pace) >= self.least_excess]
        found = {p.rank: lag for p in suspects if self._is_steady(p) and (lag := self._lag(p))}
        # Ranks with one cause should be named together, though the proof for some is weaker.
        causes = {lag.location: lag.excess for lag in found.values()}
        if found:
            for pace in suspects:
                lag = found.get(pace.rank) or self.lasting_lag(pace)
                if lag and lag.excess > 0.7 * causes.get(lag.location, math.inf):
                    found[pace.rank] = lag
        return found

    def lasting_lag(self, pace: Pace) -> Lag | None:
        """By a lower standard."""
        excesses = self._by_step(pace) if pace.rank in self.busy else []
        if not excesses or statistics.median(excesses) < self.least_excess / 2:
            return None
        return self._lag(pace, leniency=2)

    def _by_step(self, pace: Pace) -> list[float]:
        if not self.peers_by_step:
            for step in self.steps:
                found = (_shares(peer.steps, (step.start, step.end)) for peer in self.peers)
                self.peers_by_step.append([shares for shares in found if shares])
        return [
            own.busy - statistics.fmean(shares.busy for shares in peers)
            for step, peers in zip(self.steps, self.peers_by_step, strict=True)
            if peers and (own := _shares(pace.steps, (step.start, step.end)))
        ]

    def _is_steady(self, pace: Pace) -> bool:
        """A checkpoint, a compilation or a run of bad luck slows only some of the steps."""
        excesses = self._by_step(pace)
        if len(excesses) < 0.8 * len(self.steps):
            return False
        mean, size = statistics.fmean(excesses), len(excesses) // 4
        quarters = (statistics.fmean(excesses[at * size : (at + 1) * size]) for at in range(4))
        return (
            statistics.median(excesses) >= self.least_excess
            and min(quarters) >= 0.3 * mean
            and mean * math.sqrt(len(excesses)) >= self.least_certainty * statistics.stdev(excesses)
        )

    def _lag(self, pace: Pace, leniency: float = 1) -> Lag | None:
        own = self.shares[pace.rank]
        # Which rank of a crowded host gets a CPU last is luck, and no fault of that rank.
        unlucky = max(0, own.delay - self.host_delays[self.hosts[pace.rank]])
        usual = statistics.fmean(self.busy[peer.rank] for peer in self.peers)
        excess = min(own.busy - usual, 1.5 * statistics.median(self._by_step(pace))) - unlucky
        extra = self._extra_by_line(pace)
        if pace.runs_ahead:  # the peers only seem to wait while they do what this rank does too
            excess = min(excess, sum(share for share in extra.values() if share > 0))
        if excess < self.least_excess / leniency:
            return None
        line = max(extra, key=lambda location: extra[location], default=None)
        stands_out = line is not None and extra[line] >= excess / 4
        return Lag(excess, line if stands_out else None, self.steps[0].start)

    def _extra_by_line(self, pace: Pace) -> dict[Location, float]:
        extra = {spot.location: spot.share for spot in pace.spots}
        for peer in self.peers:
            # A peer that has yet to fill its queue gets through its steps sooner.
            scale = min(1, self.shares[pace.rank].rate / self.shares[peer.rank].rate)
            for spot in peer.spots:
                if spot.location in extra:
                    share = spot.share * (scale if pace.runs_ahead else 1)
                    extra[spot.location] -= share / len(self.peers)
        return extra


def busy_by_step(team: list[Pace], most: int) -> Iterator[tuple[float, list[float]]]:
    """For the latest steps that all have told of: the seconds, and each rank's share of work."""
    team = arrivals.with_busy(team)
    for step in team[0].steps[-most:]:
        found = [_shares(pace.steps, (step.start, step.end)) for pace in team]
        if step.count == 1 and all(found):
            yield step.end - step.start, [shares.busy for shares in found if shares]


def extended(earlier: Pace | None, news: Pace) -> Pace:
    """With as many of the earlier steps as `find` can use."""
    steps = (*(earlier.steps if earlier else ()), *news.steps)
    return dataclasses.replace(news, steps=steps[-2 * WINDOWS[-1] :])
