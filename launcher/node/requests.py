"""What users and schedulers ask of a node, by a request or by a signal."""

import asyncio
import dataclasses
import os
import signal
from collections.abc import Callable

from launcher.hookspecs import Backend
from launcher.model import messages as m
from launcher.model import protocol as p
from launcher.model.job import Interruption, Job
from launcher.node.answers import Answers, Reply
from launcher.node.lifeline import Lifeline
from launcher.node.process import SIGNALS
from launcher.node.ranks.aside import in_a_thread
from launcher.node.ranks.attempt import LocalAttempt

# An eviction or a dropped terminal concerns one node. Ctrl-C is someone ending the job.
_ABOUT_ONE_NODE = (signal.SIGTERM, signal.SIGHUP)
_OF_A_TERMINAL = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)
_FOR_THE_SCHEDULER = 25


class Requests:
    def __init__(
        self,
        job: Job,
        node: str,
        backend: Backend,
        tell: Callable[[m.FromRanks], None],
        attempts: Callable[[], list[LocalAttempt]],
    ) -> None:
        self.job, self.node, self.backend = job, node, backend
        self.tell, self.attempts = tell, attempts
        self.answers = Answers()
        self.is_one_of_many = job.config.topology.all_nodes > 1
        self.signals = {*SIGNALS, *_OF_A_TERMINAL}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup, which ranks inherit from us
            self.signals.remove(signal.SIGHUP)
        self.is_stopping = False
        self.asking: asyncio.Task[None] | None = None
        """While the scheduler is being asked why the job is stopped."""
        self.held: list[m.FromRanks] = []

    def listen(self, lifeline: Lifeline) -> None:
        for number in self.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        lifeline.watch(lambda ask: self.take(ask, lifeline.send), self._orphaned)

    def tell_when_it_is_known_why(self, message: m.FromRanks) -> None:
        """How ranks have ended is passed on only after any reason that the scheduler has."""
        if self.asking and isinstance(message, m.RankFailed | m.RanksSucceeded):
            self.held.append(message)
        else:
            self.tell(message)

    def take(self, ask: p.Ask, reply: Reply) -> None:
        if not self.answers.is_new(ask, reply):
            return
        match ask:
            case p.Cancel(signal=None):
                self._cancel(signal.SIGTERM, "cancelled by `launch cancel`", "job")
            case p.Cancel(signal=int(number)):
                self._cancel(number, f"cancelled by {signal.Signals(number).name}", "job")
            case p.Kill():
                self._kill()
            case p.PassOn():
                self.tell(m.PassOn(ask.signal))
            case p.Signalled() if ask.signal in self.signals:
                self._on_signal(ask.signal)
            case p.Rerun():
                self.tell(m.Rerun(ask.after, ask.reason, ask.files))
            case p.EndAttempt():
                self.tell(m.EndAttempt(ask.attempt))
            case p.Typed():
                self.tell(m.Typed(ask.rank, ask.text, ask.is_the_end, gang=ask.gang))
            case p.Dump():
                self.tell(m.DumpRequest(ask.id))
            case p.Look():
                self.tell(m.Look(ask.id, self.node, ask.seconds, ask.ranks, gang=ask.gang))

    def warn(self) -> None:
        """The scheduler has said that it will stop the job soon."""
        if not self.asking:
            self.asking = asyncio.create_task(self._ask_the_scheduler(None, False))

    def _on_signal(self, number: int) -> None:
        if signal.Signals(number).name.removeprefix("SIG") in self.job.config.job.stop_signals:
            return self._on_stop_signal(number)
        for attempt in self.attempts():
            if number == signal.SIGWINCH:
                attempt.resize()
            else:
                attempt.pass_on(number)

    def _on_stop_signal(self, number: int) -> None:
        if self.asking or (self.is_stopping and number != signal.SIGINT):
            return
        attempts = self.attempts()
        # At a shutdown or a preemption, TERM goes to every process at once.
        may_have_reached_ranks = number == signal.SIGTERM and (
            not attempts or any(each.may_have_obeyed_a_signal for each in attempts)
        )
        if self.backend.remote:
            asking = self._ask_the_scheduler(number, may_have_reached_ranks)
            self.asking = asyncio.create_task(asking)
        else:
            self._obey(self.backend.interruption(self.job, False), number, may_have_reached_ranks)

    async def _ask_the_scheduler(self, number: int | None, may_have_reached_ranks: bool) -> None:
        """`number` is None after a warning. Output goes on moving meanwhile."""
        try:
            why = await in_a_thread(
                lambda: self.backend.interruption(self.job, number is None), _FOR_THE_SCHEDULER
            )
        except Exception as error:
            self.tell(m.Notice(f"the scheduler could not say why it stops the job: {error!r}"))
            why = None
        self.asking = None
        self._obey(why, number, may_have_reached_ranks)
        while self.held:
            self.tell(self.held.pop(0))

    def _obey(
        self, why: Interruption | None, number: int | None, may_have_reached_ranks: bool
    ) -> None:
        if why:
            code = 124 if why.kind == "timeout" else 1
            request = m.StopRequest(why.kind, why.summary, code, why.signal, why.requeue)
            if why.only_this_node:
                request = dataclasses.replace(request, scope="node")
        elif number:
            summary = f"cancelled by {signal.Signals(number).name}"
            if self.is_one_of_many:
                summary += f" on {os.uname().nodename}"
            scope: m.StopScope = "node" if number in _ABOUT_ONE_NODE else "job unless spare"
            request = _cancellation(number, summary, scope)
        else:
            return
        self._stop(dataclasses.replace(request, may_have_reached_ranks=may_have_reached_ranks))

    def _cancel(self, number: int, summary: str, scope: m.StopScope) -> None:
        self._stop(_cancellation(number, summary, scope))

    def _orphaned(self) -> None:
        """To the other nodes of a job, one whose `launch` was killed is a node that died."""
        if self.is_one_of_many:
            summary = f"`launch` was killed on {os.uname().nodename}"
            self._stop(m.StopRequest("node_lost", summary, 1, scope="node"))
        else:
            self._cancel(signal.SIGTERM, "`launch` was killed", "job")

    def _kill(self) -> None:
        if not self.is_stopping:
            self._cancel(signal.SIGINT, "cancelled by SIGINT", "job")
        self.tell(m.Kill())
        for attempt in self.attempts():
            attempt.stopper.kill()

    def _stop(self, request: m.StopRequest) -> None:
        self.is_stopping = True
        self.tell(request)
        for attempt in self.attempts():
            attempt.stopper.cancel()


def _cancellation(number: int, summary: str, scope: m.StopScope) -> m.StopRequest:
    name = signal.Signals(number).name.removeprefix("SIG")
    return m.StopRequest("cancelled", summary, 128 + number, name, scope=scope)
