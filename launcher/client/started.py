"""Stay with a run that this process has started, until it has ended."""

import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from launcher.client import local
from launcher.client.cancelling import Cancelling
from launcher.client.carriers import Carriers
from launcher.client.create import Draft
from launcher.client.run import PAUSE, Run
from launcher.client.state import State
from launcher.errors import LaunchError
from launcher.hookspecs import Backend
from launcher.model import protocol as p
from launcher.model.events import AttemptStarted
from launcher.model.gangs import role_and_replica
from launcher.model.job import OnThisMachine, Status, Submission
from launcher.model.report import Report
from launcher.node.guard import LocalNode
from launcher.registry import installed
from launcher.runs import account
from launcher.runs.directory import STREAMS, log_name
from launcher.runs.feed import Feed
from launcher.runs.redact import Redactor
from launcher.runs.routing import streams_for
from launcher.runs.start import Start
from launcher.worker.debug import swallow

if TYPE_CHECKING:
    from launcher.client.files.transfers import InTheBackground

_LINGER = 15
"""How long a job may stay with its scheduler after its report."""
_FOR_A_SPARE_TO_END = 2
_SLOW_START, _BETWEEN_REMINDERS = 5, 60


class StartedRun(Run):
    def __init__(
        self,
        draft: Draft,
        submission: Submission,
        recording: Future[None],
        guards_here: bool,
        carriers: Carriers | None = None,
    ) -> None:
        self.draft, self.job, self.recording = draft, draft.job, recording
        self.is_detached = submission.detached
        self.came_with_the_next = submission.came_with_the_next
        self.info = draft.run.info()
        self.earlier, self.offset = draft.run.read_events() if draft.is_resumed else ([], 0)
        """The events of earlier starts, and where this one's begin in `feed`."""
        self.node: LocalNode | None = None
        """If it runs under this process."""
        self.feed = Feed(draft.run)
        if isinstance(submission, OnThisMachine):
            self.node = local.start(self.job, submission.detached, guards_here)
            super().__init__(draft.start, link=self.node)
        else:
            super().__init__(draft.start, submission, carriers=carriers)
        if self.scheduler:
            self.scheduler.redact = Redactor(self.job.config)
        if self.routed:
            self.routed.redact = Redactor(self.job.config)
        if self.node:
            self.feed, self.offset = self.node.socket, 0
        if self.routed and not all(route.starts_itself for route in submission.routes()):
            from launcher.client.handout import Handout

            self.routed.handout = Handout(self.job, self.clock, lambda text: self.say(text))
        else:
            draft.hand_over()
        self.stay()
        self.report: Report | None = None
        self.cancelling: Cancelling | None = None
        self.is_killed = False
        self.say_who_is_slow_at = self.clock() + _SLOW_START
        self.ended_at: float | None = None
        self.told_pending: Status | None = None
        self.sending: InTheBackground | None = None
        self.fetching: InTheBackground | None = None

    @property
    def longest_pause(self) -> float:
        """A guard's wait ends early for news and for signals."""
        return 1 if self.node and self.node.wakes_for_signals else PAUSE

    @property
    def is_handed_over(self) -> bool:
        """Whether the job no longer needs this process in order to start."""
        return not (self.routed and self.routed.handout and not self.routed.handout.is_done)

    def poll(self, timeout: float) -> Report | None:
        """Wait up to `timeout` for news. Returns the report once nothing is left to do."""
        if self.report:
            return self.report
        if self.fetching:
            self.fetching.thread.join(timeout)
            return self._finish_if_done()
        was_handed_over = self.is_handed_over
        state = self.step(timeout)
        if self.is_handed_over and not was_handed_over:
            self._after_the_handout()
        if not self.is_handed_over and self.clock() > self.say_who_is_slow_at:
            self.say_who_is_slow_at = self.clock() + _BETWEEN_REMINDERS
            assert self.routed
            self.say(f"waiting for {self.routed.awaited()} to take the job")
        if self.node:
            self.start = Start(self.node.socket.run, self.start.number)  # it may have been moved
        elif self.scheduler:
            self._look_after_the_job()
        if self.is_handed_over and self._has_files_to_send():
            self._send_files()
        if (state.has_ended or self.state.has_ended) and not self._lingers():
            return self._finish_if_done()
        return None

    def _finish_if_done(self) -> Report | None:
        if self.sending and self.sending.thread.is_alive():
            self.sending.interrupt()
            return None
        if self.routed and not self.fetching and not self.files.finds_that_there_are_none():
            from launcher.client.files.transfers import InTheBackground

            self.files.go_on()
            self.fetching = InTheBackground(self.files, self.fetch_files)
        if self.fetching is None or self.fetching.is_done():
            self.report = self._final_report()
            self.close()
        return self.report

    def _has_files_to_send(self) -> bool:
        if not (self.routed and self.job.is_sent_its_files) or self.state.has_ended:
            return False
        return self.sending is None or self.sending.thread.is_alive() or bool(self.sending.error)

    def _send_files(self) -> None:
        from launcher.client.files.transfers import InTheBackground

        try:
            if self.sending is None:
                self.sending = InTheBackground(self.files, lambda: self.files.send(self.job.secret))
            self.sending.is_done()
        except LaunchError as error:
            self.say(f"{error}. The job cannot go on without them.")
            self.cancelling = self.cancelling or Cancelling(self, p.Cancel())

    def _own_submission(self) -> Submission | None:
        """As any later command would find it, which needs no setup lines."""
        backend = installed().providers["backend"].get(self.job.config.backend.name)
        if not (self.routed and isinstance(backend, Backend)):
            return None
        return backend.attach(self.routed.submission.handle) or self.routed.submission

    def _after_the_handout(self) -> None:
        assert self.routed
        self.draft.hand_over()
        self.start.code_file.unlink(missing_ok=True)
        if (found := self._own_submission()) and found is not self.routed.submission:
            self.routed.later_routes = found.routes()

    def _needs_the_scheduler(self, report: Report | None) -> bool:
        """It is asked all along, to say why the job is pending again, and to see it leave."""
        return self.routed is None or super()._needs_the_scheduler(report)

    def _is_waiting_for_a_change(self) -> bool:
        return self.ended_at is not None or super()._is_waiting_for_a_change()

    def _look_after_the_job(self) -> None:
        assert self.scheduler
        status = self.scheduler.status
        if status.state == "pending" and status != self.told_pending and not self.state.has_ended:
            self.say(f"{self.label} is pending: {status.reason or 'no reason yet'}")
        if status.state != "unknown":
            self.told_pending = status
        if self.cancel and not self.cancelling:  # another command has asked for it
            self.cancelling = Cancelling(self, self.cancel)
        if self.cancelling:
            self.cancelling.press_on(at_once=self.is_killed)
            self._leave_if_out_of_reach(self.cancelling)
        if self.routed:
            self.scheduler.submission.tend()
            self.give_up_if_hopeless(needs_all_nodes=bool(self.job.roles))
            # A spare that has come too late would wait for a job that is no more.
            ended_at = self.job_ended_at
            if ended_at is not None and self.clock() - ended_at > _FOR_A_SPARE_TO_END:
                self.requests.add(p.Cancel())

    def _leave_if_out_of_reach(self, cancelling: Cancelling) -> None:
        is_told_to_stop = self.cancel is not None and self.cancel.signal is not None
        if is_told_to_stop and self.state.name == "unknown" and cancelling.is_stuck:
            self.close()
            raise LaunchError(
                f"the job may still be running: {self.state.detail.rstrip('.')}. The cancel is "
                f"kept, and `launch cancel {self.name}` tries again."
            )

    def _lingers(self) -> bool:
        """Whether to wait for a job that has ended to leave its scheduler. One that stays for long,
        or goes back into the queue, is taken out."""
        if not self.scheduler or self.has_everything() or not self.is_up_to_the_scheduler:
            return False
        if self.ended_at is None:
            self.ended_at = self.clock()
        said, is_late = self.scheduler.said.state, self.clock() - self.ended_at > _LINGER
        if self.routed:
            has_everything = self.routed.has_nothing_to_fetch()
            self.memory.is_complete = has_everything and is_late and said != "unknown"
            # A node that has replaced another may be listed only after the job has ended.
            is_more_to_come = not self.routed.is_settled() or self.routed.is_any_alive()
            return (has_everything or is_more_to_come) and not is_late
        if said == "pending" or (is_late and said != "ended"):
            self.scheduler.cancel()
        return said in ("running", "unknown") and not is_late

    def _final_report(self) -> Report:
        if self.node and (report := self.node.ending.report):
            events = [event for event in self.feed.events(0)[0] if event.time]
            self.state = State.ended(account.completed(report, self.earlier + events, self.info))
            assert self.state.report
            return self.state.report
        self.say_what_is_missing()
        return self.collect()

    def finish(self) -> None:
        """Once nobody reads its `feed` any more."""
        self.recording.result()
        self.feed.close()

    def hand_over(self, act_on_signals: Callable[[], None]) -> Report | None:
        """For a detached run: wait until it can do without us. A report means that it never will,
        because it could not start or has been cancelled."""
        while not self.report and (self.cancelling or self._is_still_ours()):
            act_on_signals()
            self.poll(PAUSE)
        if self.scheduler and not self.report:
            self.memory.heard_at = time.time()
            self.memory.state = State(
                "running" if self.routed and self.routed.handout else "pending"
            )
            with swallow(OSError):
                self.remember()
        return self.report

    def _is_still_ours(self) -> bool:
        has_failed = self.routed and self.routed.handout and self.routed.handout.failure
        return not self.is_handed_over or bool(has_failed) or self._has_files_to_send()

    # What the user asks for.

    def stop(self, number: int) -> None:
        """Ask the job to end, because this process has got that signal."""
        if self.fetching:
            self.fetching.interrupt()
        elif self.node:
            self.node.send(p.Signalled(signal=number))
        elif not self.cancelling:
            self.cancelling = Cancelling(self, p.Cancel(signal=number))

    def kill(self) -> None:
        """End it now."""
        self.is_killed = True
        if self.fetching:
            return self.fetching.interrupt()
        if self.node:
            return self.node.send(p.Kill())
        self.stop(signal.SIGINT)
        self.requests.add(p.Kill())
        assert self.cancelling
        self.cancelling.press_on(at_once=True)

    def pass_on(self, number: int) -> None:
        if self.node:
            self.node.send(p.Signalled(signal=number))
        else:
            self.requests.add(p.PassOn(signal=number))

    def discard_unwanted_logs(self) -> None:
        """A stream that is routed to the console alone has had a file too, in case of a failure."""
        config, own = self.job.config, self.node.node if self.node else None
        if all(part.config.logs.file == "all" for part in self.job.parts):
            return
        for event in self.events():
            if not isinstance(event, AttemptStarted):
                continue
            role = config.roles.get(role_and_replica(event.gang)[0])
            logs = role.logs if role else config.logs
            for rank, local_rank, _, node in event.ranks():
                kept = streams_for(logs.file, rank if logs.by == "rank" else local_rank)
                for stream in STREAMS:
                    if own in (None, node.id) and not kept & stream:
                        name = log_name(event.attempt, rank, stream, event.gang)
                        self.directory.open_log(name).remove()
