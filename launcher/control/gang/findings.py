"""Tell of what is wrong with a job that goes on, each thing once. A finding never ends a job."""

import dataclasses
from collections.abc import Iterable

from launcher.control.effects import Moment
from launcher.control.journal import GangJournal
from launcher.control.rules import Rules
from launcher.diagnosis import render
from launcher.diagnosis.findings import history, step_time
from launcher.diagnosis.findings.history import Seen
from launcher.model import events
from launcher.model.live import Pace
from launcher.model.messages import RanksSampled
from launcher.model.plan import Layout
from launcher.model.samples import Samples, Tensors

_SHORTEST_PAUSE = 0.5
_RANKS_A_SECOND = 50
"""Judging a large job takes a while, so it is done less often."""
_SECONDS_OF_A_REHEARSAL, _STEPS_OF_A_REHEARSAL = 1, 8
"""What has to do, if the job was stopped on purpose before it could show more."""
_TO_BELIEVE_IN_CALLS = 30
"""Seconds. Collectives count as steps only in a program that has shown no others for so long."""


class Findings:
    def __init__(self, rules: Rules, layout: Layout, journal: GangJournal) -> None:
        self.program, self.cwd, self.journal = rules.config.job, rules.cwd, journal
        self.attempt = layout.attempt
        self.hosts = {rank: node.host for node, ranks in layout.ranks_by_node() for rank in ranks}
        self.samples: dict[int, Samples] = {}
        self.tensors: dict[int, Tensors] = {}
        self.have_enough_steps = False
        """For job.stop_after_steps."""
        self.has_news = False
        self.judged_at = 0.0

    def hear(self, message: RanksSampled) -> None:
        self.has_news = True
        for news in message.samples:
            if news.rank in self.hosts:
                self.samples[news.rank] = history.extended(self.samples.get(news.rank), news)
        for read in message.tensors:
            if read.rank in self.hosts:
                earlier = self.tensors.get(read.rank)
                self.tensors[read.rank] = history.with_more_tensors(earlier, read)
        if message.samples and self.program.stop_after_steps:
            self.have_enough_steps |= any(map(self._has_enough_steps, message.samples))

    def _has_enough_steps(self, news: Samples) -> bool:
        if news.rank not in self.samples or news.steps < (self.program.stop_after_steps or 0):
            return False
        seconds = history.Window(self.samples[news.rank].periods).seconds
        return not news.steps_are_calls or seconds >= _TO_BELIEVE_IN_CALLS

    def seen(self, now: Moment, paces: Iterable[Pace] = ()) -> Seen:
        return Seen(self.hosts, self.samples, self.tensors, tuple(paces), now.real)

    def is_due(self, now: Moment) -> bool:
        pause = max(_SHORTEST_PAUSE, len(self.hosts) / _RANKS_A_SECOND)
        return self.has_news and now.awake - self.judged_at >= pause

    def judge(self, now: Moment, paces: Iterable[Pace]) -> None:
        self.has_news, self.judged_at = False, now.awake
        self._tell_what_is_new(self.seen(now, paces))

    def _tell_what_is_new(self, seen: Seen) -> None:
        from launcher.diagnosis.findings.kinds import KINDS  # which a job's start need not load

        ignored = self.program.ignore_findings
        for kind, find in KINDS.items():
            is_wanted = kind not in ignored and "all" not in ignored
            if is_wanted and not self.journal.has_found(kind) and (finding := find(seen)):
                finding = dataclasses.replace(finding, gang=self.journal.gang)
                text = render.finding(finding, self.cwd)
                self.journal.found(
                    events.Found(attempt=self.attempt, finding=finding, message=text)
                )

    def finish(self, now: Moment, paces: Iterable[Pace]) -> None:
        """The attempt is over."""
        if not (self.samples or self.tensors):
            return
        seen = dataclasses.replace(self.seen(now, paces), is_over=True)
        if self.program.stop_after_steps:
            seen = dataclasses.replace(
                seen, least_seconds=_SECONDS_OF_A_REHEARSAL, least_steps=_STEPS_OF_A_REHEARSAL
            )
        self._tell_what_is_new(seen)
        if timed := step_time.of(self.samples.values()):
            timed = dataclasses.replace(
                timed, was_stopped=self.have_enough_steps, gang=self.journal.gang
            )
            self.journal.tell(events.StepsTimed(attempt=self.attempt, step_time=timed))
