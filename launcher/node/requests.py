"""What users and schedulers ask of a node: by a signal, or by a file in the run directory."""

import asyncio
import dataclasses
import os
import signal
from collections.abc import Callable
from typing import Any

from launcher.hookspecs import Backend
from launcher.model import messages as m
from launcher.model import records
from launcher.model.job import Job
from launcher.node.lifeline import Lifeline
from launcher.node.process import SIGNALS
from launcher.node.ranks.attempt import Attempt
from launcher.worker.debug import swallow

# An eviction or a dropped terminal concerns one node. Ctrl-C is someone ending the job.
_ABOUT_ONE_NODE = (signal.SIGTERM, signal.SIGHUP)


class Requests:
    def __init__(
        self,
        job: Job,
        node: str,
        backend: Backend,
        tell: Callable[[m.FromRanks], None],
        attempt: Callable[[], Attempt | None],
    ) -> None:
        self.job, self.backend, self.tell, self.attempt = job, backend, tell, attempt
        self.node = node
        self.is_one_of_many = job.config.topology.all_nodes > 1
        self.is_attached = False
        self.last: m.StopRequest | None = None

    def handle_signals(self, lifeline: Lifeline) -> None:
        loop = asyncio.get_running_loop()
        stoppers = {signal.Signals[f"SIG{name}"] for name in self.job.config.job.stop_signals}
        for number in SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup, which ranks inherit from us
            handler = self._stop_signal if number in stoppers else self._pass_on
            loop.add_signal_handler(number, handler, number)
        for number in (signal.SIGTSTP, signal.SIGCONT):
            loop.add_signal_handler(number, self._pass_on, number)
        loop.add_signal_handler(signal.SIGWINCH, self._resize)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        lifeline.watch(self._kill, self._orphaned)

    def take(self, action: str, fields: dict[str, Any]) -> None:
        number = fields["signal"] if fields.get("signal") in tuple(SIGNALS) else signal.SIGTERM
        match action:
            case "cancel":
                by = signal.Signals(number).name if "signal" in fields else "`launch cancel`"
                self._cancel(number, f"cancelled by {by}", "job")
            case "kill":
                self._kill()
            case "warning":
                self._ask_the_scheduler(warning=True)
            case "dump":
                self.tell(m.DumpRequest(str(fields.get("id"))))
            case "look":
                with swallow(TypeError):
                    self.tell(records.load(m.Look, fields | {"asker": self.node}))
            case "signal":
                self.tell(m.PassOn(number))

    def _stop_signal(self, number: int) -> None:
        is_repeated = self.last is not None and number != signal.SIGINT
        if is_repeated or self._ask_the_scheduler(warning=False):
            return
        summary = f"cancelled by {signal.Signals(number).name}"
        if self.is_one_of_many:
            summary += f" on {os.uname().nodename}"
        scope: m.StopScope = "node" if number in _ABOUT_ONE_NODE else "job unless spare"
        self._cancel(number, summary, scope, may_have_reached_ranks=number == signal.SIGTERM)

    def _ask_the_scheduler(self, warning: bool) -> bool:
        """Returns whether it is the scheduler that is stopping the job."""
        if why := self.backend.interruption(self.job, warning):
            code = 124 if why.kind == "timeout" else 1
            request = m.StopRequest(why.kind, why.summary, code, why.signal, why.requeue)
            if why.only_this_node:
                self._stop(dataclasses.replace(request, scope="node"))
            else:
                self._stop(dataclasses.replace(request, may_have_reached_ranks=not warning))
        return why is not None

    def _cancel(
        self, number: int, summary: str, scope: m.StopScope, may_have_reached_ranks: bool = False
    ) -> None:
        name = signal.Signals(number).name.removeprefix("SIG")
        request = m.StopRequest(
            "cancelled",
            summary,
            128 + number,
            name,
            scope=scope,
            may_have_reached_ranks=may_have_reached_ranks,
        )
        self._stop(request)

    def _orphaned(self) -> None:
        """To the other nodes of a job, one whose `launch` was killed is a node that died."""
        if self.is_one_of_many:
            summary = f"`launch` was killed on {os.uname().nodename}"
            self._stop(m.StopRequest("node_lost", summary, 1, scope="node"))
        else:
            self._cancel(signal.SIGTERM, "`launch` was killed", "job")

    def _kill(self) -> None:
        if self.last is None:
            self._cancel(signal.SIGINT, "cancelled by SIGINT", "job")
        self.tell(m.Kill())
        if attempt := self.attempt():
            attempt.stopper.kill()

    def _stop(self, request: m.StopRequest) -> None:
        self.last = request
        self.tell(request)
        if attempt := self.attempt():
            attempt.stopper.cancel()

    def _pass_on(self, number: int) -> None:
        if attempt := self.attempt():
            attempt.pass_on(number)

    def _resize(self) -> None:
        if attempt := self.attempt():
            attempt.resize()
