"""A node's agent. This half runs the ranks and keeps the run directory, as `control` orders.

The other half, which talks to other nodes, is a `Driver` in a thread of its own.
"""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import os
import signal
import time
import traceback

from launcher.control import effects as e
from launcher.control.rules import Rules
from launcher.diagnosis import render
from launcher.diagnosis.quiet import circumstance
from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.model import events, records
from launcher.model import messages as m
from launcher.model import protocol as p
from launcher.model.gangs import gangs_of, layout_of
from launcher.model.job import Job
from launcher.model.packed import PackedEvidence
from launcher.model.plan import Layout, Plan
from launcher.model.report import make_report
from launcher.node import checks, describe, lease
from launcher.node.files.disk import Disk
from launcher.node.files.record import JobFiles
from launcher.node.gangs import Gangs, LocalGang
from launcher.node.inspect.links import LinkListener
from launcher.node.lifeline import Lifeline
from launcher.node.peers import driver
from launcher.node.peers.tasks import TaskGroup, background_tasks
from launcher.node.process import CRASHED, raise_descriptor_limit
from launcher.node.ranks import tree
from launcher.node.ranks.attempt import Surroundings
from launcher.node.ranks.children import Children
from launcher.node.requests import Requests
from launcher.registry import installed
from launcher.runs import account
from launcher.runs.redact import Redactor
from launcher.runs.start import Start

_FOR_A_PERSON = 0.03
"""Seconds between looks for requests, while one may come from the keyboard."""


def serve(requests: int, news: int, lease: int) -> int:
    lifeline = Lifeline(requests, news, lease)
    installed()  # while `launch` is still reading the config
    order = lifeline.first_order()
    if order is None:
        return 0
    raise_descriptor_limit()
    job, node = records.load(Job, order["job"]), order["node"]

    async def run() -> None:
        await Agent(job, node, (order["limits"][0], order["limits"][1]), lifeline).run()

    gc.freeze()  # or a crowd of store clients has the collector go through every module
    try:
        asyncio.run(run())
    except LaunchError as error:
        report = make_report(circumstance("start_failed", str(error), "", 2), 0, job.run_id)
        lifeline.send(p.Over(report))
        Start.of(job).leave(node, report, job.config.topology.all_nodes == 1)
    except Exception as error:
        traceback.print_exc()
        lifeline.send(p.Over(problem=repr(error)))
        return CRASHED
    return 0


class Agent:
    def __init__(self, job: Job, node: str, limits: tuple[int, int], lifeline: Lifeline) -> None:
        self.loop = asyncio.get_running_loop()
        self.registry = installed()
        self.registry.check_has(job.plugins)
        backend = self.registry.backend(job.config.backend.name)
        placement = backend.place(job, os.environ)
        job = describe.as_placed(job, placement)
        self.job, self.config, self.node, self.lifeline = job, job.config, node, lifeline
        self.redact = Redactor(job.config, job.code_prefix)
        self.disk = Disk(job, node, lambda text: self.tell(m.Notice(text)), self._moved)
        self.files = JobFiles(self.disk, Redactor(job.config))
        children = Children(limits)
        listener = LinkListener(f"launch-{node}")
        self.requests = Requests(job, node, backend, self.tell, lambda: self.gangs.attempts())
        self.surroundings = Surroundings(
            children,
            listener,
            lifeline,
            self.disk,
            self.requests.tell_when_it_is_known_why,
            lambda: self.driver.clock_offset,
        )
        self.orders: asyncio.Queue[driver.ForAgent] = asyncio.Queue()
        self.driver_finished = asyncio.Event()
        self.bug: asyncio.Future[None] = self.loop.create_future()
        self.gangs = Gangs(node, self.surroundings, self.files)
        self.layout: Layout | None = None
        """That of the job's attempt, until we are told to stop that."""
        self.clock, self.ticked_at = 0.0, time.monotonic()
        self.awaits_a_person = False

        first = max(self.disk.run.attempt_folders(), default=-1) + 1
        first = max(first, job.first_attempt + placement.first_attempt)
        cwd = render.here().removeprefix(job.code_prefix)
        self.rules = Rules(
            job.config,
            job.run_id,
            placement.nodes,
            first,
            cwd,
            placement.replacements,
            placement.replaces,
            account.health(self.disk.run.read_events()[0]),
            job.client_run_dir or job.run_dir,
        )
        arrival = describe.arrival(job, node, placement, self.rules, self.disk.info)
        hello, self.duty = arrival.hello, None
        if job.client_run_dir:
            from launcher.node.files.duty import Duty  # which other jobs need not load

            self.duty = Duty(job, node, placement, self.rules, self.tell)
            hello = dataclasses.replace(hello, files_port=self.duty.port)
        renew = functools.partial(lease.renew, lifeline.lease)
        half = driver.RanksHalf(self._deliver, self._kill_ranks, renew, self._driver_finished)
        self.driver = driver.Driver(self.rules, hello, arrival.endpoint, half)
        for notice in arrival.notices:
            self.tell(notice)
        for line in arrival.local_lines:
            lifeline.say(line)

    async def run(self) -> None:
        self.loop.set_exception_handler(
            lambda loop, context: self._note_bug(context.get("exception"))
        )
        self._start_threads()
        self.requests.listen(self.lifeline)
        try:
            async with background_tasks() as tasks:
                tasks.create_task(self._watch_the_directory())
                tasks.create_task(self._raise_a_bug())
                ending = await self._obey(tasks)
                self.gangs.close_templates()
                await self._end(ending)
        except Exception as error:
            self.driver.abandon(error)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.driver_finished.wait(), 2)
            raise

    def _start_threads(self) -> None:
        try:
            self.disk.submit(lambda: None)
            self.driver.start()
        except RuntimeError:
            raise LaunchError(f"{NO_MORE_PROCESSES}.") from None

    def _note_bug(self, error: object) -> None:
        if isinstance(error, Exception) and not self.bug.done():
            self.bug.set_exception(error)

    async def _raise_a_bug(self) -> None:
        """One from a callback or from another thread, which no task would otherwise see."""
        await asyncio.shield(self.bug)

    def tell(self, message: m.FromRanks) -> None:
        # The names of the user's own files must come through as they are.
        self.driver.tell(message if isinstance(message, m.Rerun) else self.redact(message))

    # Called in the driver's thread.

    def _deliver(self, effect: driver.ForAgent) -> None:
        self.loop.call_soon_threadsafe(self.orders.put_nowait, effect)

    def _kill_ranks(self) -> None:
        tree.send(tree.descendants(), signal.SIGKILL)

    def _driver_finished(self, error: BaseException | None) -> None:
        self.loop.call_soon_threadsafe(self._note_bug, error)
        self.loop.call_soon_threadsafe(self.driver_finished.set)

    # Orders.

    async def _obey(self, tasks: TaskGroup) -> e.JobEnded | e.EndedAlone:
        while True:
            match effect := await self.orders.get():
                case e.Order(order):
                    self._carry_out(order, tasks)
                case e.Say(text):
                    self.lifeline.say(text)
                case e.KeepEvidence(attempt, ranks, gang):
                    self.files.keep_evidence(attempt, ranks, gang)
                case e.Detached():
                    self.files.are_ours = self.files.has_a_coordinator = False
                    self.requests.answers.give_up("this node has lost touch with the job")
                    if self.duty:
                        self.duty.stop_leading()
                case e.JobEnded() | e.EndedAlone():
                    if self.duty:
                        self.duty.stop_leading()
                    return effect

    def _carry_out(self, order: m.ForRanks, tasks: TaskGroup) -> None:
        match order:
            case m.Tick():
                self._tick(order.clock)
            case m.Record(event):
                self.lifeline.send(p.Events((event,)))
                self.files.record(event)
                self.requests.answers.hear_event(event)
                self._note_who_is_awaited(event)
            case m.Rerun() if self.duty:
                self._take_new_code(order)
            case m.Typed():
                for name, gang in self.gangs.running.items():
                    gang.attempt.prompts.hear_of_a_client()
                    if name == order.gang:
                        gang.attempt.prompts.type(order.rank, order.text, order.is_the_end)
            case m.KeepFiles():
                self.files.are_ours = True
            case m.Check():
                tasks.create_task(self._check(order))
            case m.Look() if self.layout or self.gangs.running:
                tasks.create_task(self._look(order))
            case m.Seen():
                self.requests.answers.hear_part(order)
            case m.Restore() if self.duty:
                self.duty.lead(order)
            case m.Start():
                self._start(order, tasks)
            case m.Prepare():
                self._prepare(order, tasks)
            case m.Release() if held := self.gangs.running.get(order.gang):
                held.attempt.is_released.set()
            case m.Collect():
                tasks.create_task(self.gangs.collect(order))
            case m.Stop() if order.gang:
                self._stop_a_gang(order, tasks)
            case m.Stop():
                self._stop_the_attempt(order, tasks)
            case m.Kill():
                for attempt in self.gangs.attempts():
                    attempt.stopper.kill()
            case m.PassOn():
                for attempt in self.gangs.attempts():
                    attempt.pass_on(order.signal)

    def _note_who_is_awaited(self, event: events.Event) -> None:
        if isinstance(event, events.Resting | events.Debugger):
            self.awaits_a_person = True
        elif isinstance(event, events.AttemptStarted):
            self.awaits_a_person = False

    def _take_new_code(self, order: m.Rerun) -> None:
        assert self.duty
        self.gangs.cannot_start = ""
        try:
            for line in self.duty.workspace.sent.update(order.files):
                self.tell(m.Notice(line, in_report=False))
        except OSError as error:
            self.gangs.cannot_start = f"the new code cannot be written: {error}"

    def _tick(self, clock: float) -> None:
        # Ticks that have piled up while we were held up are not time in which we watched the ranks.
        now = time.monotonic()
        seconds = max(0, min(clock - self.clock, 2 * self.rules.tick, 2 * (now - self.ticked_at)))
        self.clock, self.ticked_at = clock, now
        self.gangs.tick(seconds)

    async def _check(self, order: m.Check) -> None:
        node, children = self.driver.hello.node, self.surroundings.children
        self.tell(await checks.check(self.job, node, order.attempt, children))

    async def _look(self, order: m.Look) -> None:
        seen = await self.gangs.look(order)
        self.tell(dataclasses.replace(seen, lag=self.duty.lag) if self.duty else seen)

    def _start(self, order: m.Start, tasks: TaskGroup) -> None:
        layout = self.layout = order.layout.unpack()
        self.disk.path = self.job.run_dir
        self.gangs.endings.clear()
        if self.duty:
            index = [node.id for node in layout.nodes].index(self.node)
            self.duty.begin(self.gangs.ranks, index, len(layout.nodes))
        if self.config.roles:
            self.files.prepare(layout, None)
        else:
            self.gangs.start(self.job, layout, self._make_folders, tasks)

    def _prepare(self, order: m.Prepare, tasks: TaskGroup) -> None:
        assert self.layout
        if self.duty:
            self.duty.go_on()
        gang = next(each for each in gangs_of(self.config) if each.name == order.gang)
        layout = layout_of(self.config, self.layout, gang, order.attempt)
        self.gangs.start(self.job.of_role(gang.role), layout, self._make_folders, tasks)

    async def _make_folders(self, plan: Plan) -> None:
        if self.duty:
            await self.duty.make_folders(plan)

    def _stop_a_gang(self, order: m.Stop, tasks: TaskGroup) -> None:
        async def stop(gang: LocalGang) -> None:
            attempt = gang.attempt
            is_cut_short = any(rank.running or rank.exit_code for rank in attempt.ranks)
            may_be_saving = is_cut_short and not attempt.is_a_service
            before = self._last_look_at_the_files if may_be_saving else None
            self.tell(await self.gangs.stop(gang, order, before))

        if (gang := self.gangs.running.get(order.gang)) is None:  # it could not be planned
            self.tell(m.RanksEnded(order.attempt, PackedEvidence(), gang=order.gang))
        elif gang.attempt.stopping:
            gang.attempt.stopper.allow_only(order.grace)
        else:
            gang.attempt.stopping = True
            tasks.create_task(stop(gang))

    def _stop_the_attempt(self, order: m.Stop, tasks: TaskGroup) -> None:
        """A second order can only shorten the time that the ranks get."""
        for name, gang in self.gangs.running.items():
            if name:
                self._stop_a_gang(
                    dataclasses.replace(order, attempt=gang.attempt.number, gang=name), tasks
                )
            elif gang.attempt.stopping:
                gang.attempt.stopper.allow_only(order.grace)
            else:
                gang.attempt.stopping = True
        if self.layout:
            self.layout = None
            tasks.create_task(self._end_the_attempt(order))

    async def _end_the_attempt(self, order: m.Stop) -> None:
        before, after = self._last_look_at_the_files, self._note_how_the_files_were_left
        if only_gang := self.gangs.running.get(""):
            return self.tell(await self.gangs.stop(only_gang, order, before, after))
        await before()
        await self.gangs.end_the_rest(order.grace)
        await after()
        self.tell(m.RanksEnded(order.attempt, PackedEvidence()))

    async def _last_look_at_the_files(self) -> None:
        if self.duty:
            await self.duty.before_the_signal()

    async def _note_how_the_files_were_left(self) -> None:
        if self.duty:
            # A service that we have stopped was in the middle of no save.
            services = {g.name for g in gangs_of(self.config) if self.config.roles[g.role].service}
            endings = (each for name, each in self.gangs.endings.items() if name not in services)
            await self.duty.end([rank for ranks in endings for rank in ranks])

    # The run directory, and the end.

    def _moved(self, path: str) -> None:
        self.job = dataclasses.replace(self.job, run_dir=path)
        self.lifeline.send(p.Moved(path))

    async def _watch_the_directory(self) -> None:
        def look() -> None:
            self.disk.show_presence()
            for ask in self.files.requests():
                self.loop.call_soon_threadsafe(self.requests.take, ask, self.files.answer)
            if self.files.is_warned():
                self.loop.call_soon_threadsafe(self.requests.warn)

        looking = self.disk.submit(look)
        while True:
            await asyncio.sleep(
                min(_FOR_A_PERSON if self.awaits_a_person else 0.5, self.rules.tick)
            )
            self.disk.check()
            if looking.done():
                looking = self.disk.submit(look)

    async def _end(self, ending: e.JobEnded | e.EndedAlone) -> None:
        self.lifeline.send(p.Over(ending.report))
        # From here on, the coordinator passes no notice on.
        self.disk.on_notice = self.lifeline.say
        await self.disk.catch_up()
        if self.disk.is_stalled:
            state = ending.report.state
            self.lifeline.say(f"the job has ended ({state}); waiting for the run directory")
        await self.driver_finished.wait()
        while not self.orders.empty():
            if isinstance(effect := self.orders.get_nowait(), e.Say):
                self.lifeline.say(effect.text)
        await self.disk.call(lambda: self.files.finish(self.node, ending))
