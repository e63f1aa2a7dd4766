"""Tell of what is wrong with a job that goes on, each thing once. A finding never ends a job."""

import dataclasses
from collections.abc import Iterable

from launcher.control.effects import Moment
from launcher.control.journal import GangJournal
from launcher.control.rules import Rules
from launcher.diagnosis import render
from launcher.diagnosis.findings import coverage, history, step_time
from launcher.diagnosis.findings.history import Seen
from launcher.model import events
from launcher.model.findings import JobFinding, StepTime
from launcher.model.live import Pace
from launcher.model.messages import RanksSampled
from launcher.model.plan import Layout
from launcher.model.samples import Replica, Samples, Tensors

_PAUSE = 1
_RANKS_A_SECOND = 50
"""Judging a large job takes a while, so it is done less often."""
_SECONDS_OF_A_REHEARSAL, _STEPS_OF_A_REHEARSAL = 1, 8
"""What has to do, if the job was stopped on purpose before it could show more."""


class Findings:
    def __init__(self, rules: Rules, layout: Layout, journal: GangJournal) -> None:
        self.program, self.cwd, self.journal = rules.config.job, rules.cwd, journal
        self.attempt = layout.attempt
        self.hosts = {rank: node.host for node, ranks in layout.ranks_by_node() for rank in ranks}
        self.samples: dict[int, Samples] = {}
        self.tensors: dict[int, Tensors] = {}
        self.latest_replicas: tuple[Replica, ...] = ()
        self.told: list[JobFinding] = []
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
                self.tensors[read.rank] = history.with_more_tensors(earlier, self._shared(read))

    def _shared(self, read: Tensors) -> Tensors:
        """Healthy ranks have the same sums. One copy of those saves memory, and comparing."""
        if not read.replicas:
            return read
        if read.replicas != self.latest_replicas:
            self.latest_replicas = read.replicas
        return dataclasses.replace(read, replicas=self.latest_replicas)

    def seen(self, now: Moment, paces: Iterable[Pace] = ()) -> Seen:
        return Seen(self.hosts, self.samples, self.tensors, tuple(paces), now.real)

    def is_due(self, now: Moment) -> bool:
        pause = max(_PAUSE, len(self.hosts) / _RANKS_A_SECOND)
        return self.has_news and now.awake - self.judged_at >= pause

    def judge(self, now: Moment, paces: Iterable[Pace]) -> None:
        self.has_news, self.judged_at = False, now.awake
        self._tell_what_is_new(self.seen(now, paces))

    def _tell_what_is_new(self, seen: Seen) -> None:
        from launcher.diagnosis.findings import kinds  # which a job's start need not load

        for told in list(self.told):
            if told.kind in kinds.DISPROOFS and (why := kinds.DISPROOFS[told.kind](seen, told)):
                self._withdraw(told, why)
        ignored = self.program.ignore_findings
        for kind, find in kinds.KINDS.items():
            is_wanted = kind not in ignored and "all" not in ignored
            if is_wanted and not self.journal.has_found(kind) and (finding := find(seen)):
                self._tell(dataclasses.replace(finding, gang=self.journal.gang), not seen.is_over)

    def _tell(self, finding: JobFinding, goes_on: bool) -> None:
        self.told.append(finding)
        text = render.finding(finding, self.cwd, goes_on)
        self.journal.found(events.Found(attempt=self.attempt, finding=finding, message=text))

    def _withdraw(self, finding: JobFinding, why: str) -> None:
        self.told.remove(finding)
        text = f"{finding.kind} is withdrawn: {why}"
        event = events.FindingWithdrawn(attempt=self.attempt, finding=finding, message=text)
        self.journal.withdraw(event)

    def finish(
        self, now: Moment, paces: Iterable[Pace], has_succeeded: bool, was_stopped: bool
    ) -> None:
        """The attempt is over. `was_stopped` by job.stop_after_steps."""
        if not (self.samples or self.tensors or was_stopped):
            return
        seen = dataclasses.replace(self.seen(now, paces), is_over=True, has_succeeded=has_succeeded)
        if self.program.stop_after_steps:
            seen = dataclasses.replace(
                seen, least_seconds=_SECONDS_OF_A_REHEARSAL, least_steps=_STEPS_OF_A_REHEARSAL
            )
        self._tell_what_is_new(seen)
        timed = step_time.of(self.samples.values())
        if was_stopped:  # perhaps too soon for any sample
            steps = self.program.stop_after_steps or 0
            timed = dataclasses.replace(timed or StepTime(steps), steps=steps, was_stopped=True)
        if timed and self.program.stop_after_steps:
            timed = dataclasses.replace(timed, not_checked=tuple(coverage.gaps(seen, self.program)))
        if timed:
            timed = dataclasses.replace(timed, gang=self.journal.gang)
            self.journal.tell(events.StepsTimed(attempt=self.attempt, step_time=timed))
