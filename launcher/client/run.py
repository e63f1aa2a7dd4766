"""One run, whoever started it. It has three verbs: `observe`, `request` and `collect`.

Observing fetches what the nodes have, and changes nothing else. Only `collect` and a cancel remove
anything, or write an ending that no node has reported.
"""

import contextlib
import dataclasses
import functools
import time
from typing import TYPE_CHECKING

from launcher.client import memory, trust
from launcher.client.carriers import Carriers
from launcher.client.files.progress import Progress
from launcher.client.near import Near
from launcher.client.requests import Requests
from launcher.client.scheduler import Scheduler
from launcher.client.state import Facts, State, is_the_jobs, state_of, troubles
from launcher.client.waiting import Say, on_stderr, waiting_for
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model.events import AttemptStarted, Event, Finished
from launcher.model.job import Status, Submission
from launcher.model.report import Report
from launcher.registry import installed
from launcher.runs import account
from launcher.runs.directory import RunDir
from launcher.runs.presence import Life
from launcher.runs.start import Start
from launcher.transport.link import Link
from launcher.transport.mailbox import Mailbox, MailboxLink
from launcher.worker.debug import swallow

if TYPE_CHECKING:
    from launcher.client.files.transfers import Transfers
    from launcher.client.routed import Routed

PAUSE = 0.05
_BETWEEN_NOTES = 10
_BETWEEN_LOOKS_FOR_A_CANCEL = 0.3
_FOR_THE_LAST_NODES = 10
"""To end, once the job has."""


class Run:
    def __init__(
        self,
        start: Start,
        submission: Submission | None = None,
        *,
        link: Link | None = None,
        obstacle: str = "",
        carriers: Carriers | None = None,
        say: Say = on_stderr,
    ) -> None:
        """`link` leads to a node that this process has started. `obstacle` says why a job that has
        a scheduler or routes has no `submission` here."""
        self.start, self.obstacle, self.say = start, obstacle, say
        self.carriers = carriers or Carriers()
        self.clock = self.carriers.now
        self.label = submission.label if submission else ""
        self.uses_the_disk = link is None
        self.memory = memory.load(start)
        self.requests, self.progress = Requests(), Progress()
        self.scheduler: Scheduler | None = None
        self.routed: Routed | None = None
        self.near: Near | None = None
        if submission:
            ending = self.memory.scheduler
            self.scheduler = Scheduler(submission, self.clock, lambda text: self.say(text), ending)
        if submission and submission.has_routes:
            from launcher.client import routed

            self.routed = routed.Routed(
                start, submission, self.memory, self.requests, self.carriers, lambda t: self.say(t)
            )
        else:
            self.near = Near(link or MailboxLink(start, self.clock), self.requests)
        self.run_id = str(start.run.info().get("id", ""))
        self.state = State("unknown", "it has not been asked yet")
        self.cancel: p.Cancel | None = None
        """One that anybody has asked for. It stands until the run has ended."""
        self.looked_for_a_cancel_at = self.noted_at = -float("inf")
        self.job_ended_at: float | None = None
        self._events: list[Event] = []
        self._attempt: AttemptStarted | None = None
        self._gangs: dict[str, AttemptStarted] = {}
        self._offset = 0

    @classmethod
    def at(cls, start: Start) -> "Run":
        """It contacts nobody yet."""
        submitted, is_ours = trust.load(start)
        if not submitted.is_remote or (is_ours and submitted.handle is None):
            return cls(start)
        submission, obstacle = None, "this machine cannot ask about it; ask where it was started"
        if start.run.is_of_an_earlier_release:
            obstacle = "an earlier release of launch has started it, and only that can ask about it"
        elif not is_ours:
            obstacle = (
                "you did not start it with this account on this machine, so launch does not run "
                "the commands that would ask about it (see `launch status --trust`)"
            )
        elif submitted.handle and submitted.backend in installed().providers["backend"]:
            submission = installed().backend(submitted.backend).attach(submitted.handle)
        return cls(start, submission, obstacle="" if submission else obstacle)

    @classmethod
    def open(cls, directory: RunDir) -> "Run":
        """Its latest start, observed."""
        run = cls.at(Start.latest(directory))
        run.observe()
        return run

    @property
    def directory(self) -> RunDir:
        return self.start.run

    @property
    def name(self) -> str:
        return short(self.directory.path)

    @property
    def nodes(self) -> "Routed | Near":
        nodes = self.routed or self.near
        assert nodes
        return nodes

    # What has happened so far.

    def events(self) -> list[Event]:
        new, self._offset = self.directory.read_events(self._offset)
        self._events += new
        for event in new:
            if isinstance(event, AttemptStarted) and event.gang:
                self._gangs[event.gang] = event
            elif isinstance(event, AttemptStarted):
                self._attempt, self._gangs = event, {}
        return self._events

    def latest_attempt(self) -> AttemptStarted | None:
        self.events()
        return self._attempt

    def latest_gangs(self) -> list[AttemptStarted]:
        """The latest attempt of each gang. A job without roles has one."""
        self.events()
        return list(self._gangs.values() or filter(None, [self._attempt]))

    def elapsed(self) -> float | None:
        return account.elapsed(self.events(), until=self.end_of_what_is_known())

    def end_of_what_is_known(self) -> float | None:
        """By the wall clock. None if it has ended."""
        if self.state.name == "unknown":
            return self.last_heard()
        return None if self.state.has_ended else time.time()

    def last_heard(self) -> float | None:
        signs = [self.memory.heard_at, self.start.nodes.life().seen_at]
        return max([*signs, *(event.time for event in self.events()[-1:])]) or None

    # Observing.

    def observe(self) -> State:
        """Ask until each node and the scheduler has answered, or has been tried for long enough."""
        with waiting_for(self._awaited, self.say):
            self.step(0)
            while not self.is_settled():
                self.step(PAUSE)
        if self.state.has_ended:
            self.say_what_is_missing()
        return self.state

    def stay(self) -> None:
        """For a command that goes on calling `step`: say when nodes are lost sight of."""
        if self.routed:
            self.routed.says_who_is_missed = True

    def step(self, timeout: float) -> State:
        """One round of listening, which waits up to `timeout` for news."""
        self.carriers.wait(self.nodes.links(), timeout)
        self._look_for_a_cancel()
        # Before the nodes are asked: whoever starts a job leaves only when they have it.
        starters = self.start.starters.life() if self.uses_the_disk else Life("absent")
        is_being_started = starters.is_at_work
        if self.near:
            self.near.step()
        report = self.start.final_report() if self.uses_the_disk else None
        if self.scheduler and self._needs_the_scheduler(report):
            self.scheduler.poll(soon=self._is_waiting_for_a_change())
            if is_being_started:
                self.scheduler.doubt_the_end()
        if self.routed and not (self.memory.is_complete or self.is_left_alone):
            self.routed.step(is_being_started, self.remember)
            report = self._take_the_report(self.routed) or report
        try:
            self.requests.send(self.nodes.links_to_agents(), self.clock())
        except OSError as error:
            if not (self.cancel and (self.scheduler or self.obstacle)):  # it has other ways to end
                problem = f"cannot write to {self.directory.path}: {error.strerror}"
                raise LaunchError(f"{problem}. Is it yours?") from None
        before, self.state = self.state, state_of(self.facts(report, starters))
        self._take_note(self.state != before, has_a_report=report is not None)
        return self.state

    @property
    def is_left_alone(self) -> bool:
        """A run that was given up is not asked about again, except by another cancel."""
        return self.memory.is_given_up and "cancel" not in self.requests.pending

    def facts(self, report: Report | None = None, starters: Life | None = None) -> Facts:
        best_ending = self.memory.best_ending
        if self.near and isinstance(self.near.condition, p.Over):
            best_ending = self.near.condition
        attempt = self.latest_attempt() if self.uses_the_disk and not report else None
        return Facts(
            report=report,
            nodes=self.nodes.facts(),
            best_ending=best_ending,
            scheduler=self._word_of_the_scheduler(),
            label=self.label,
            has_routes=self.routed is not None,
            starter=starters or Life("absent"),
            is_being_fetched=self.routed is not None and not self._has_all_that_can_be_had(),
            cancel=self.cancel,
            run_id=self.run_id,
            attempts=attempt.attempt + 1 if attempt else 0,
        )

    def _word_of_the_scheduler(self) -> Status | None:
        if self.routed and self.routed.handout and self.routed.handout.failure:
            return self.routed.handout.failure
        if self.obstacle:
            return self.memory.scheduler or Status("unknown", self.obstacle)
        if self.scheduler and self.is_up_to_the_scheduler:
            return self.scheduler.status
        return None

    @property
    def is_up_to_the_scheduler(self) -> bool:
        """Whether nodes start with no client, so that only the scheduler knows if more will."""
        return self.routed is None or all(node.route.starts_itself for node in self.routed.nodes)

    def _needs_the_scheduler(self, report: Report | None) -> bool:
        if self.routed:
            return not (self.memory.is_complete or self.is_left_alone)
        return report is None and (self.cancel is not None or not self._is_surely_running())

    def _is_surely_running(self) -> bool:
        if not (self.near and isinstance(alive := self.near.condition, p.Alive)):
            return False
        return alive.seen_at is None or time.time() - alive.seen_at < 3 * _BETWEEN_NOTES

    def _is_waiting_for_a_change(self) -> bool:
        if self.cancel or self.job_ended_at is not None:
            return True
        assert self.scheduler
        return not self.scheduler.is_settled or bool(self.routed and self.routed.is_in_flux())

    def is_settled(self) -> bool:
        """Whether the state is as well known as it will be without a long wait."""
        if self.near:
            is_known = self.state.has_ended or self._is_surely_running()
            return is_known or not self.scheduler or self.scheduler.is_settled
        if self.memory.is_complete or self.is_left_alone:
            return True
        assert self.scheduler
        is_answered = self.scheduler.is_settled or not self.is_up_to_the_scheduler
        return is_answered and self._has_all_that_can_be_had()

    def _has_all_that_can_be_had(self) -> bool:
        assert self.routed
        if self.job_ended_at is not None and self.routed.is_any_alive():
            if self.clock() - self.job_ended_at < _FOR_THE_LAST_NODES:
                return False
        return self.routed.is_settled()

    def _awaited(self) -> str:
        if self.routed and (names := self.routed.awaited()):
            return f"{names} to answer"
        return f"an answer about {self.label}"

    def _look_for_a_cancel(self) -> None:
        """It may be one that another command could not deliver."""
        if self.scheduler and not self.cancel:
            if self.clock() - self.looked_for_a_cancel_at >= _BETWEEN_LOOKS_FOR_A_CANCEL:
                self.looked_for_a_cancel_at = self.clock()
                for ask in Mailbox(self.start.mail).waiting():
                    if isinstance(ask, p.Cancel) and not self.memory.is_given_up:
                        self._pass_on(ask)

    def _take_the_report(self, routed: "Routed") -> Report | None:
        """Write the job's report once the events that it sums up are here."""
        ending = self.memory.best_ending
        if not (ending and ending.report and is_the_jobs(ending)):
            return None
        if self.job_ended_at is None:
            self.job_ended_at = self.clock()
            routed.try_again_now()
        if not self._has_all_that_can_be_had():
            return None
        known = self.start.final_report()
        if known and (known.ranks or not ending.report.ranks):
            return known
        with swallow(OSError):
            return self.start.write_report(routed.submission.revise(ending.report))
        return None

    def _take_note(self, has_changed: bool, has_a_report: bool) -> None:
        if not self.scheduler or self.is_left_alone:
            return
        is_complete = has_a_report and self.has_everything()
        has_changed |= is_complete and not self.memory.is_complete
        if has_changed or self.clock() - self.noted_at >= _BETWEEN_NOTES:
            self.memory.is_complete |= is_complete
            self.memory.scheduler = self.scheduler.ending if self.state.has_ended else None
            if self.state.name != "unknown":
                self.memory.heard_at = time.time()
            self.memory.state = State(self.state.name, self.state.detail)
            with swallow(OSError):
                self.remember()

    def remember(self) -> None:
        self.noted_at = self.clock()
        memory.save(self.start, self.memory)

    def has_everything(self) -> bool:
        """Of a run with routes that has ended: whether no node can have anything left to fetch."""
        if not self.routed or self.memory.is_complete:
            return self.memory.is_complete
        if not self.routed.has_nothing_to_fetch():
            return False
        assert self.scheduler
        if not self.is_up_to_the_scheduler or self.scheduler.has_confirmed_the_end:
            return True
        # The scheduler's list of nodes may be out of date, so count those that have seen the end.
        if attempt := self.latest_attempt():
            return self.routed.with_the_report() >= len(attempt.nodes)
        # The coordinator has ended the job before any rank ran, so no other node can have logs.
        is_concluded = any(isinstance(event, Finished) for event in self.events())
        report = self.state.report
        return is_concluded and report is not None and report.attempts == 0

    def say_what_is_missing(self) -> None:
        if not self.routed or self.is_left_alone:
            return
        if lost := self.routed.lost():
            self.say(f"the last of the logs of {lost} could not be fetched before it was gone")
        missing = [node.facts for node in self.routed.nodes if not node.holds_nothing]
        if missing and not self.memory.is_complete:
            self.say(
                f"some logs could not be fetched from {troubles(missing)} Any later `launch logs` "
                f"tries again. If it is gone for good, run `launch cancel --force {self.name}`."
            )

    # Requesting.

    def request(self, ask: p.Request, patience: float) -> p.Answer | None:
        """None if the run ends first, or if no answer comes in time."""
        deadline = self.clock() + patience
        self.requests.add(ask)
        while ask.id not in self.requests.answers and self.clock() < deadline:
            if self.step(PAUSE).has_ended:
                break
        if self.near:
            with contextlib.suppress(OSError):
                Mailbox(self.start.mail).withdraw(ask)
        return self.requests.take_answer(ask)

    def ask_to_end(self, ask: p.Cancel) -> None:
        """It is stored first, so that any later command delivers it if this one cannot."""
        if not self.routed and self.start.final_report():
            return
        if self.routed:
            with swallow(OSError):
                Mailbox(self.start.mail).post(ask)
        self._pass_on(ask)

    def _pass_on(self, ask: p.Cancel) -> None:
        self.cancel = self.cancel or ask
        self.requests.add(ask)
        if self.routed:
            self.routed.is_cancelled = True

    @property
    def has_taken_the_cancel(self) -> bool:
        return "cancel" in self.requests.answers

    # Collecting.

    @functools.cached_property
    def files(self) -> "Transfers":
        """Those of the job's own files, for this start and the earlier ones."""
        from launcher.client.files.transfers import Transfers

        return Transfers(
            self.start, lambda text: self.say(text), self.progress, self._own_submission()
        )

    def _own_submission(self) -> Submission | None:
        return None

    def fetch_files(self, only_look: bool = False) -> bool:
        """For a run that has ended, before `collect`. It takes as long as the files need.
        Returns whether it is now known which files the job has."""
        assert self.state.report
        if self.routed:
            self.files.out_of_reach = self.routed.out_of_reach()
        return self.files.fetch_the_rest(self.state.report, only_look)

    def give_up_if_hopeless(self, needs_all_nodes: bool) -> None:
        """Count it as ended if its scheduler has proof that it will never start. If it
        `needs_all_nodes` before it starts anything, those that have come hold nothing."""
        if not (self.scheduler and self.routed and (status := self.scheduler.status).is_hopeless):
            return
        if needs_all_nodes or self.routed.has_nothing_to_fetch():
            self.scheduler.ending = Status("ended", status.reason, status.kind)
            self.state = state_of(dataclasses.replace(self.facts(), nodes=()))
            self.memory.is_complete = True

    def collect(self) -> Report:
        """For a run that has ended: write its report if no node did, and have the scheduler remove
        the job if nothing is left to fetch."""
        report = self.state.report
        assert report
        with swallow(OSError):
            report = self.start.final_report() or self.start.write_report(report, keep=True)
            self.start.code_file.unlink(missing_ok=True)
        self.state = State.ended(report)
        self._take_note(has_changed=True, has_a_report=self.start.report_file.exists())
        self.release()
        return report

    def release(self) -> None:
        """Have the scheduler remove a job that has ended and been fetched, or that was given up."""
        if self.scheduler and self.memory.is_given_up:
            self.scheduler.cancel()
        is_fetched = not self.routed or (self.has_everything() and self._has_the_files())
        if self.scheduler and (self.memory.is_given_up or is_fetched):
            self.scheduler.clean_up()
        if self.routed:
            self.files.remove_what_is_fetched()

    def _has_the_files(self) -> bool:
        return self.start.number not in self.files.unfetched_starts()

    def give_up(self, report: Report) -> None:
        """On the user's word that the nodes which cannot be reached are gone for good."""
        self.state = State.ended(self.start.final_report() or self.start.write_report(report, True))
        self.memory.is_given_up = True
        self.memory.state = dataclasses.replace(self.state, report=None)
        if not self.directory.is_of_an_earlier_release:
            self.remember()
        self.release()

    def close(self) -> None:
        self.nodes.close()
        self.carriers.close()
