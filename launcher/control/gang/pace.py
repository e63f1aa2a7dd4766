"""Tell of stragglers when they appear, and when they have caught up. This never ends a job."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.control.effects import Moment
from launcher.control.gang.findings import Findings
from launcher.control.journal import GangJournal
from launcher.diagnosis import render, stragglers
from launcher.model import events
from launcher.model.evidence import Location
from launcher.model.live import Pace, Straggler
from launcher.model.plan import Layout
from launcher.worker.ranges import named

_FOR_THE_OTHER_NODES = 2
_RANKS_A_SECOND = 200
"""Judging a large job takes a while, so it is done less often."""


@dataclass
class _Episode:
    straggler: Straggler
    excesses: float
    looks: int = 1
    """`excesses` is the sum over these."""


class Paces:
    def __init__(self, layout: Layout, journal: GangJournal, cwd: str, findings: Findings) -> None:
        self.findings = findings
        self.attempt, self.journal, self.cwd = layout.attempt, journal, cwd
        self.hosts = {rank: node.host for node, ranks in layout.ranks_by_node() for rank in ranks}
        self.paces: dict[int, Pace] = {}
        self.fresh: set[int] = set()
        self.judged_at = 0.0
        self.episodes: list[_Episode] = []

    def hear(self, paces: Iterable[Pace]) -> None:
        for pace in paces:
            if pace.rank in self.hosts:
                self.paces[pace.rank] = stragglers.extended(self.paces.get(pace.rank), pace)
                self.fresh.add(pace.rank)

    def advance(self, now: Moment) -> None:
        pause = len(self.hosts) / _RANKS_A_SECOND
        if len(self.fresh) < len(self.paces):
            pause += _FOR_THE_OTHER_NODES
        if self.fresh and now.awake - self.judged_at >= pause:
            self.judged_at = now.awake
            self._judge(now)

    def finish(self, now: Moment) -> None:
        """The attempt is over."""
        if self.fresh:
            self._judge(now)
        while self.episodes:
            self._end(self.episodes[0], None)

    def _judge(self, now: Moment) -> None:
        self.fresh.clear()
        known = {rank for episode in self.episodes for rank in episode.straggler.ranks}
        lags = stragglers.find(self.paces.values(), self.hosts, known)
        for episode in list(self.episodes):
            ranks = episode.straggler.ranks
            if excesses := [lags[rank].excess for rank in ranks if rank in lags]:
                episode.excesses += statistics.fmean(excesses)
                episode.looks += 1
            elif stragglers.can_judge(self.paces.values(), self.hosts).issuperset(ranks):
                self._end(episode, f"the job no longer waits for {named(ranks)}")
        by_line: dict[Location | None, list[int]] = defaultdict(list)
        for rank in sorted(lags.keys() - known):
            if not self._may_only_be_first_to_wait(rank, lags[rank], now):
                by_line[lags[rank].location].append(rank)
        for location, new in by_line.items():
            excess = statistics.fmean(lags[rank].excess for rank in new)
            hosts = tuple(dict.fromkeys(self.hosts[rank] for rank in new))
            straggler = Straggler(tuple(new), hosts, stragglers.slowdown(excess), location)
            self.episodes.append(_Episode(straggler, excess))
            since = now.wall - (now.real - lags[new[0]].since)
            text = f"straggler: {render.straggler(straggler, self.cwd)}. The job goes on."
            began = events.StragglerBegan(
                **vars(straggler), attempt=self.attempt, since=since, message=text
            )
            self.journal.tell(began)

    def _may_only_be_first_to_wait(self, rank: int, lag: stragglers.Lag, now: Moment) -> bool:
        from launcher.diagnosis.findings import waits_for_data  # which a job's start need not load

        seen = self.findings.seen(now)
        return waits_for_data.may_only_be_first_to_wait(seen, rank, lag.excess, lag.since)

    def _end(self, episode: _Episode, text: str | None) -> None:
        self.episodes.remove(episode)
        slowdown = stragglers.slowdown(episode.excesses / episode.looks)
        overall = dataclasses.replace(episode.straggler, slowdown=slowdown)
        self.journal.tell(
            events.StragglerEnded(**vars(overall), attempt=self.attempt, message=text)
        )
