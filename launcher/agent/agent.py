"""A node's agent: it does what the coordinator says, and keeps the run directory."""

import asyncio
import contextlib
import dataclasses
import gc
import os
import signal
import time
from collections.abc import Coroutine
from typing import Any

from launcher.agent import ports, tree
from launcher.agent.annotate import Annotator
from launcher.agent.attempt import Attempt
from launcher.agent.children import Children
from launcher.agent.lifeline import Lifeline
from launcher.agent.links import Switchboard
from launcher.agent.process import SIGNALS, raise_descriptor_limit
from launcher.agent.warm import Template
from launcher.coordinator.channel import Channel, Message
from launcher.coordinator.meeting import Meeting
from launcher.coordinator.members import host_lost, tick_interval
from launcher.diagnosis.verdict import circumstance
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.evidence import Cause
from launcher.model.job import Interruption, Job
from launcher.model.plan import Layout, Node
from launcher.model.report import Report, make_report
from launcher.planning.cautions import cautions
from launcher.planning.plan import build_plan
from launcher.planning.survey import survey
from launcher.registry import installed
from launcher.runs import code
from launcher.runs.directory import RunDir, write_json
from launcher.runs.redact import Redactor


def serve(orders: int, news: int) -> int:
    lifeline = Lifeline(orders, news)
    installed()  # while `launch` is still reading the config
    order = lifeline.first_order()
    if order is not None:
        raise_descriptor_limit()
        job = records.load(Job, order["job"])

        async def run() -> None:
            await Agent(job, order["node"], tuple(order["limits"]), lifeline).run()

        gc.freeze()  # or a crowd of store clients has the collector go through every module
        asyncio.run(run())
    return 0


class Agent:
    def __init__(self, job: Job, node_id: str, limits: Any, lifeline: Lifeline) -> None:
        self.job, self.config, self.lifeline = job, job.config, lifeline
        self.node_id = node_id
        self.registry = installed()
        self.backend = self.registry.backend(job.config.backend.name)
        self.run_dir = RunDir(job.run_dir)
        self.redact = Redactor(job.config)
        self.children = Children(limits)
        self.switchboard = Switchboard(f"launch-{node_id}")
        self.template = Template(self.children, job, self.registry)
        self.meeting = Meeting(job, self.backend.place(job, os.environ), lifeline.say)
        self.channel: Channel | None = None
        self.attempt: Attempt | None = None
        self.layout: Layout | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        self.stopping: asyncio.Task[None] | None = None
        self.crash: asyncio.Future[None] = asyncio.Future()
        self.cancelled: asyncio.Future[Cause] = asyncio.Future()
        self.interruption: Message | None = None
        self.scribe = False
        self.offset = float("-inf")
        self.unheard = 0.0

    async def run(self) -> None:
        self._handle_signals()
        with self.run_dir.hold():
            work = asyncio.ensure_future(self._work())
            self._spawn(self._keep_time())
            await asyncio.wait([work, self.crash], return_when=asyncio.FIRST_COMPLETED)
            if self.crash.done():
                self.crash.result()  # our bug: die with its traceback; the guard cleans up
            work.result()
            template = self.template.pid
            self.template.close()
            with contextlib.suppress(ChildProcessError):
                if template:
                    os.waitpid(template, 0)
            await self.meeting.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self.crash.done():
                self.crash.set_exception(error)

        task = asyncio.ensure_future(work)
        self.tasks.add(task)
        task.add_done_callback(finished)
        return task

    def tell(self, kind: str, /, **fields: object) -> None:
        if self.channel:
            self.channel.send(kind, **self.redact(fields))

    # Joining.

    def _describe(self) -> tuple[Node, list[str], str | None]:
        """This node, notices, and what keeps it from running its ranks."""
        try:
            node, notices = survey(self.config, self.registry, os.environ)
            tree.check_room(node.processes)
            accelerator = self.registry.accelerator(node.accelerator)
            accelerator.check(self.config)
            used = node.processes * self.config.topology.devices_per_process
            accelerator.check_free(node.devices[:used])
            providers = self.registry.in_ranks(self.config, node.accelerator, self.job.frameworks)
            held = {p.name: ports.reserve(p.ports(self.config, node.processes)) for p in providers}
        except LaunchError as error:
            return Node(self.node_id, os.uname().nodename, "cpu", 1), [], str(error)
        notices += filter(None, [code.drift(self.config.job, self.job.code)])
        return dataclasses.replace(node, id=self.node_id, ports=held), notices, None

    async def _work(self) -> None:
        node, notices, problem = self._describe()
        warnings = cautions(self.job, self.registry)
        joining = asyncio.ensure_future(self.meeting.join(node, problem, self._spawn))
        either: list[asyncio.Future[Any]] = [joining, self.cancelled]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not joining.done():
            joining.cancel()
            return self._end_alone(self.cancelled.result())
        try:
            self.channel = joining.result()
        except LaunchError as error:
            code = 1 if isinstance(error, TimeoutError) else 2
            return self._end_alone(circumstance("start_failed", str(error), "", code))
        self.unheard = 0
        if self.interruption:
            self.tell("interrupt", **self.interruption)
        for notice in notices:
            self.tell("notice", message=notice)
        for warning in warnings:
            self.tell("notice", message=warning, in_report=False)
        while message := await self.channel.receive():
            self.unheard = 0
            if message["type"] in ("report", "dismissed"):
                return await self._finish(message)
            self._obey(message)
        self.channel = None
        await self._stop_ranks(signal.SIGTERM)
        done = self.cancelled.done()
        self._end_alone(self.cancelled.result() if done else host_lost(self.layout))

    # Orders from the coordinator.

    def _obey(self, message: Message) -> None:
        kind, attempt = message["type"], self.attempt
        if "now" in message:  # the reading that was delayed least is the best
            self.offset = max(self.offset, message["now"] - time.monotonic())
        if kind == "tick":
            pulse = attempt.tick(message["seconds"], message["watching"]) if attempt else {}
            self.tell("pulse", **pulse)
        elif kind == "scribe":
            self.scribe = True
        elif kind == "event":
            self._write(self.run_dir.append_event, message["event"])
        elif kind == "start":
            self._start(records.load(Layout, message["layout"]))
        elif kind == "collect":
            self._spawn(self._collect(message))
        elif kind == "stop":
            self._spawn(self._stop_ranks(message["signal"]))
        elif kind == "kill" and attempt:
            attempt.stopper.kill()
        elif kind == "signal" and attempt:
            attempt.pass_on(message["signal"])

    def _write(self, write: Any, *arguments: object) -> None:
        try:
            write(*arguments)
        except OSError as error:
            event = arguments[0] if isinstance(arguments[0], dict) else {}
            self.lifeline.say(event.get("message") or f"cannot write to the run directory: {error}")

    def _start(self, layout: Layout) -> None:
        self.layout, self.stopping = layout, None
        index = [node.id for node in layout.nodes].index(self.node_id)
        node, folder = layout.nodes[index], self.run_dir.attempt(layout.attempt)
        next_one = dataclasses.replace(layout, attempt=layout.attempt + 1)
        try:
            plan = build_plan(self.job, layout, self.registry, os.environ, index)
            later = build_plan(self.job, next_one, self.registry, os.environ, index)
        except LaunchError as error:
            return self.tell("problem", message=str(error))
        self._write(os.makedirs, folder / "dumps", 0o777, True)
        if self.scribe:
            whole = build_plan(self.job, layout, self.registry, os.environ)
            self._write(write_json, folder / "plan.json", self.redact(whole.to_json()))
        providers = self.registry.in_ranks(self.config, node.accelerator, self.job.frameworks)
        annotate = Annotator(providers, node.host, plan.cwd, folder / "dumps")
        self.attempt = Attempt(
            self.job, plan, annotate, self.children, self.template, self.switchboard,
            self.lifeline, self.tell,
        )  # fmt: skip
        self.attempt.starting = self._spawn(self.attempt.start(later))
        gc.collect()  # the last attempt

    async def _collect(self, order: Message) -> None:
        found = []
        if self.attempt:
            found = await self.attempt.evidence(order["dump"], order["patience"], self.offset)
        self.tell("evidence", id=order["id"], ranks=records.dump(found))

    async def _stop_ranks(self, number: int) -> None:
        async def stop() -> None:
            attempt, found, notes = self.attempt, [], []
            if attempt:
                await attempt.stop(number)
                found = await attempt.evidence(False, 0, self.offset)
                notes, self.attempt = attempt.close(), None
                if url := attempt.plan.ranks[0].env.get("LAUNCH_STORE"):
                    self.registry.store(self.config.store.name).clean_up(url)
            self.tell("ended", ranks=records.dump(found), notes=notes)

        self.stopping = self.stopping or self._spawn(stop())
        await asyncio.wait([self.stopping])

    async def _finish(self, message: Message) -> None:
        await self._stop_ranks(signal.SIGTERM)
        if message["type"] == "dismissed":
            return self._end_alone(records.load(Cause, message["cause"]))
        report = records.load(Report, message["report"])
        try:
            if not report.final:
                open(self.job.requeue_file, "w").close()
            if self.scribe or not self.run_dir.final_report():
                self.run_dir.write_report(report)
        except OSError:
            cause = report.cause and dataclasses.replace(report.cause, stacks=(), waiting=())
            self.lifeline.tell(
                report=records.dump(dataclasses.replace(report, cause=cause, ranks=()))
            )

    def _end_alone(self, cause: Cause) -> None:
        """The job may be going on without us, in this same directory."""
        attempts = self.layout.attempt + 1 if self.layout else 0
        report = make_report(cause, attempts, self.job.run_id)
        self.lifeline.tell(report=records.dump(report))
        if not self.run_dir.is_held("coordinator") and not self.run_dir.final_report():
            self._write(self.run_dir.write_report, report)

    # Signals, requests and the heartbeat.

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        stoppers = {signal.Signals[f"SIG{name}"] for name in self.config.job.stop_signals}
        for number in SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup, which ranks inherit from us
            handler = self._interrupt if number in stoppers else self._pass_on
            loop.add_signal_handler(number, handler, number)
        for number in (signal.SIGTSTP, signal.SIGCONT):
            loop.add_signal_handler(number, self._pass_on, number)
        loop.add_signal_handler(signal.SIGWINCH, self._resize)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self.lifeline.watch(self._kill, self._orphaned)

    def _orphaned(self) -> None:
        """To the other nodes of a job, one whose `launch` was killed is a node that died."""
        if self.config.topology.max_nodes == 1:
            return self._cancel(signal.SIGTERM, "`launch` was killed")
        why = Interruption("node_lost", f"`launch` was killed on {os.uname().nodename}")
        self._stop_job(why, 1, alone=True)

    def _pass_on(self, number: int) -> None:
        if self.attempt:
            self.attempt.pass_on(number)

    def _resize(self) -> None:
        if self.attempt:
            self.attempt.resize()

    def _kill(self) -> None:
        self._cancel(signal.SIGINT, "cancelled by SIGINT")
        self.tell("kill")
        if self.attempt:
            self.attempt.stopper.kill()

    def _interrupt(self, number: int, warning: bool = False) -> None:
        if self.interruption and not warning:
            return
        if why := self.backend.interruption(self.job, warning):
            self._stop_job(why, 124 if why.kind == "timeout" else 1, alone=False)
        elif not warning:
            self._cancel(number, f"cancelled by {signal.Signals(number).name}", alone=True)

    def _cancel(self, number: int, summary: str, alone: bool = False) -> None:
        why = Interruption("cancelled", summary, signal.Signals(number).name[3:])
        self._stop_job(why, 128 + number, alone and number == signal.SIGTERM)

    def _stop_job(self, why: Interruption, exit_code: int, alone: bool) -> None:
        """`alone`: it is only this node that has to go, should the job be able to spare it."""
        self.interruption = {**records.dump(why), "exit_code": exit_code, "alone": alone}
        self.tell("interrupt", **self.interruption)
        if self.attempt:
            self.attempt.stopper.cancel()
        if not self.cancelled.done():
            self.cancelled.set_result(circumstance(why.kind, why.summary, "", exit_code))

    def _take(self, action: str, fields: dict[str, Any]) -> None:
        number = fields["signal"] if fields.get("signal") in tuple(SIGNALS) else signal.SIGTERM
        if action == "cancel":
            by = signal.Signals(number).name if "signal" in fields else "`launch cancel`"
            self._cancel(number, f"cancelled by {by}")
        elif action == "warning":
            self._interrupt(number, warning=True)
        elif action in ("dump", "signal"):
            self.tell(action, signal=number, id=str(fields.get("id")))

    async def _keep_time(self) -> None:
        step = min(0.5, tick_interval(self.config))
        while True:
            await asyncio.sleep(step)
            if self.scribe or not self.channel:
                for action, fields in self.run_dir.take_requests():
                    self._take(action, fields)
            # Counted in steps, so that time spent suspended is not taken for silence.
            self.unheard += step
            if self.channel and not self.meeting.is_host:
                if self.unheard > self.config.timeouts.heartbeat - step:
                    self.channel.abort()
