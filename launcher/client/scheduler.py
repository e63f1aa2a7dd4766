"""Ask a job's scheduler, and believe that the job has ended only when it keeps saying so."""

import dataclasses
import math
from collections.abc import Callable

from launcher.client.waiting import Say, waiting_for
from launcher.model.job import Status, Submission
from launcher.runs.redact import Redactor

_TO_BE_SURE = 2.5
"""A reply may be stale, and a shared disk may show the report a little after the job's end."""
_FOR_AN_ANSWER = 6
_BETWEEN_CANCELS = 4


class Scheduler:
    def __init__(
        self, submission: Submission, clock: Callable[[], float], say: Say, ending: Status | None
    ) -> None:
        """`ending` is one that it has given an earlier command."""
        self.submission, self.clock, self.say, self.ending = submission, clock, say, ending
        self.redact = Redactor()
        """What it says can quote what a setup line has printed."""
        self.said = Status("unknown", f"{submission.label} has not been asked yet")
        """Its latest answer."""
        self.ended_since: float | None = None
        self.is_doubted = False
        self.has_confirmed_the_end = False
        """To this command. Its list of routes is then the last that there will be."""
        self.unknown_since: float | None = clock()
        self.cancelled_at = -math.inf

    def poll(self, soon: bool) -> None:
        soon = soon or self.ended_since is not None
        with waiting_for(f"an answer about {self.submission.label}", self.say):
            said = self.submission.poll(soon)
        if said.reason:
            said = dataclasses.replace(said, reason=self.redact.text(said.reason))
        self.said = said
        for message in self.submission.messages():
            self.say(self.redact.text(message))
        now = self.clock()
        if said.state != "unknown":
            self.unknown_since = None
        elif self.unknown_since is None:
            self.unknown_since = now
        if said.state == "ended":
            if self.ended_since is None:
                self.ended_since = now
            if now - self.ended_since >= _TO_BE_SURE:
                self.has_confirmed_the_end = True
                self.ending = self.ending or said
        elif said.state != "unknown":
            self.doubt_the_end()
        self.is_doubted = False

    def doubt_the_end(self) -> None:
        """A job that is still being submitted looks like one that is gone."""
        self.ended_since = self.ending = None
        self.has_confirmed_the_end, self.is_doubted = False, True

    @property
    def status(self) -> Status:
        if self.ending:
            return self.ending
        if self.said.state == "ended":
            return Status("unknown", f"{self.submission.label} seems to have ended")
        return self.said

    @property
    def is_settled(self) -> bool:
        """Whether asking for a little longer would be of no use."""
        if self.has_confirmed_the_end:
            return True
        if self.unknown_since is not None:
            return self.clock() - self.unknown_since > _FOR_AN_ANSWER
        return self.said.state != "ended" or self.is_doubted

    def cancel(self) -> None:
        """Call this until the job has ended."""
        if self.clock() - self.cancelled_at >= _BETWEEN_CANCELS and not self.ending:
            with waiting_for(f"{self.submission.label} to be cancelled", self.say):
                self.submission.cancel()
            self.cancelled_at = self.clock()

    def clean_up(self) -> None:
        with waiting_for(f"{self.submission.label} to be removed", self.say):
            self.submission.clean_up()
        for message in self.submission.messages():
            self.say(message)
