"""One attempt on one node, from starting its ranks to the last stray process."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from launcher.errors import NO_MORE_PROCESSES
from launcher.model import messages as m
from launcher.model.evidence import Location, RankEvidence
from launcher.model.gangs import role_and_replica
from launcher.model.job import Job
from launcher.model.plan import Layout, Plan, RankPlan, attempt_folder
from launcher.node.files.disk import Disk
from launcher.node.files.findings import Findings
from launcher.node.inspect import exhaustion
from launcher.node.inspect.annotate import Annotator
from launcher.node.inspect.blocked import Blockage
from launcher.node.inspect.kills import Kills
from launcher.node.inspect.links import Link, LinkListener
from launcher.node.inspect.pace import PaceReporter
from launcher.node.inspect.prompts import Prompts
from launcher.node.inspect.samples import SampleReporter
from launcher.node.inspect.spy import Spy
from launcher.node.inspect.unobserved import Unobserved
from launcher.node.lifeline import Lifeline
from launcher.node.output.pump import Pump
from launcher.node.output.terminal import TerminalPump
from launcher.node.ranks import tree
from launcher.node.ranks.children import Children
from launcher.node.ranks.rank import Rank
from launcher.node.ranks.stopping import Stopper
from launcher.node.warm.template import Template
from launcher.planning import cautions, warm
from launcher.planning.recipe import Cold
from launcher.registry import installed
from launcher.runs import routing
from launcher.runs.directory import STREAMS, RunDir
from launcher.runs.log import Log
from launcher.worker.link import ASK_DUMP, ASK_DUMP_FOR_THE_USER

_QUIET_FOR_UV = 10
_PRIVATE = ("LAUNCH_SECRET", "LAUNCH_OBSERVED", "LAUNCH_WATCH", "LAUNCH_RELAYS_INPUT")
_PATIENCE_WITH_RANKS = 1.5
_PATIENCE_BEFORE_A_SIGNAL = 0.3
_MOST_NATIVE_STACKS = 4  # each takes py-spy about a second
_FOR_OUR_OWN_TERM = 0.5  # at a shutdown, TERM reaches a rank up to about 0.1 s before its agent
_BETWEEN_LOOKS_FOR_HANDLERS = 0.5
_MOST_LOOKS_TO_SUSPEND = 5  # a process that we may not signal can go on starting others
_RECENTLY = 3


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """The parts of an agent that outlast an attempt."""

    children: Children
    listener: LinkListener
    lifeline: Lifeline
    disk: Disk
    tell: Callable[[m.FromRanks], None]
    clock_offset: Callable[[], float]


class LocalAttempt:
    def __init__(
        self,
        job: Job,
        layout: Layout,
        plan: Plan,
        annotate: Annotator,
        agent: Surroundings,
        template: Template,
        processes_of: Callable[["LocalAttempt"], list[psutil.Process]],
    ) -> None:
        self.job, self.config, self.plan, self.annotate = job, job.config, plan, annotate
        self.children, self.template, self.listener = agent.children, template, agent.listener
        self.lifeline, self.disk, self._tell = agent.lifeline, agent.disk, agent.tell
        self.number, self._processes = plan.attempt, functools.partial(processes_of, self)
        hidden = (*plan.unset, *_PRIVATE)
        self.inherited = {name: value for name, value in os.environ.items() if name not in hidden}
        if self.config.job.watch:
            self.inherited["LAUNCH_WATCH"] = "1"
        if installed().backend(self.config.backend.name).remote and self.config.job.observe:
            self.inherited["LAUNCH_RELAYS_INPUT"] = "1"
        self.prompts, self.sources = Prompts(), set[str]()
        self.ranks = [Rank(each, plan.world_size, self._pumps(each)) for each in plan.ranks]
        self.blockages = {rank: Blockage(layout.others) for rank in self.ranks if layout.others}
        self.is_a_service = job.role is not None and job.role.service
        """If so, it is over as soon as any of its ranks is."""
        self.unready_because = ""
        self.is_released = asyncio.Event()
        if not plan.gang:
            self.is_released.set()
        self.findings = Findings(self.disk, self.number, plan.gang)
        self.paces = PaceReporter(
            plan.world_size,
            agent.clock_offset,
            lambda paces: self.tell(m.RanksPaced(self.number, paces)),
        )
        self.samples = SampleReporter(
            plan.world_size,
            Spy(self.children),
            agent.clock_offset,
            lambda samples, tensors: self.tell(m.RanksSampled(self.number, samples, tensors)),
        )
        self.unready = set(self.ranks)
        self.kills = Kills(self.ranks)
        grace = self.config.timeouts.shutdown
        self.stopper = Stopper(
            self.ranks,
            self.children,
            self._processes,
            self._only_delays_a_restart,
            grace,
            self.tell,
        )
        # A Python that is known to skip our hook has been reported before the job started.
        watched = [] if cautions.deaf_python(job) else self.ranks
        self.unobserved = Unobserved(watched, self.config.timeouts.hang)
        self.not_preloaded_because = plan.cold_because
        self.starting: asyncio.Task[None] | None = None
        self.stopping = False
        self.looked_for_handlers_at = 0.0
        self.held_success: asyncio.TimerHandle | None = None
        self.suspended: list[psutil.Process] = []
        self.silent = 0.0
        self.printed = 0
        for rank in self.ranks:
            self.listener.takers[str(rank.folder)] = functools.partial(self._hello, rank)
        for pump in (pump for rank in self.ranks for pump in rank.pumps):
            for log in pump.logs():
                name = str(log.path.relative_to(job.run_dir))
                self.lifeline.share_log(name, log.spool, pump.reader if log is pump.log else None)

    def tell(self, message: m.FromRanks) -> None:
        if gang := self.plan.gang:
            if isinstance(message, m.OfAGang):
                message = dataclasses.replace(message, gang=gang)
            elif isinstance(message, m.Notice):
                text = f"{role_and_replica(gang)[0]}: {message.message}"
                message = dataclasses.replace(message, message=text)
        self._tell(message)

    # Starting.

    def _pumps(self, rank: RankPlan) -> list[Pump]:
        logs = self.config.logs
        pumps: list[Pump] = []
        for stream in STREAMS:
            path = RunDir(self.job.run_dir).log(self.number, rank.rank, stream, self.plan.gang)
            if (
                stream in self.job.terminal
                and routing.route(logs, rank.rank, rank.local_rank) & stream
            ):
                names = {"rank": rank.rank, "local_rank": rank.local_rank, "node_rank": rank.node}
                host, attempt = self.plan.hosts[rank.node], self.plan.attempt
                margin = len(
                    routing.prefix_for(logs, self.plan.gang, **names, host=host, attempt=attempt)
                )
                pump = TerminalPump(path, self.disk, logs.max_size, stream, margin)
                if pump.refused:
                    self._caution(pump.refused)
                pumps.append(pump)
            else:
                pumps.append(Pump(path, self.disk, logs.max_size))
        return pumps

    async def start(self, later: Plan) -> None:
        await self.disk.call(lambda: None)  # by then, the ranks' folders have been made
        plan, inherited = self.plan, self.inherited
        if plan.cold_because is None and not self.is_released.is_set():
            with contextlib.suppress(Cold):  # which the real start will find again, and say
                await self.template.start(plan, later, self.ranks, inherited, None)
        await self.is_released.wait()
        how: dict[str, Any] = {"warm": False}
        if plan.cold_because is None:
            how = await self._start_warm(later, inherited)
        for rank in (rank for rank in self.ranks if rank.pid is None):
            command, env = rank.plan.command, inherited | rank.plan.env
            try:
                pid = self.children.spawn(command, env, plan.cwd, rank.output, rank.plan.cpus)
            except OSError as error:
                why = f"{error.filename or command[0]}: {error.strerror}"
                rank.start_error = NO_MORE_PROCESSES if isinstance(error, BlockingIOError) else why
                self.tell(m.RankFailed(self.number))
                return
            self._started(rank, pid)
            await asyncio.sleep(0)
        pids = {str(rank.plan.rank): rank.pid for rank in self.ranks}
        how["stopped"] = self.not_preloaded_because
        self.tell(m.RanksStarted(self.number, {"pids": pids, **how}))

    async def _start_warm(self, later: Plan, inherited: dict[str, str]) -> dict[str, Any]:
        """Returns what the `ranks_started` event says about it."""

        def forked(rank: Rank, pid: int) -> None:
            self.not_preloaded_because = self.template.preloaded.stopped
            self._started(rank, pid)

        def say_if_uv_is_awaited() -> None:
            if self.template.uv.pid is not None:
                self._caution("waiting for uv to prepare the environment")

        reminder = asyncio.get_running_loop().call_later(_QUIET_FOR_UV, say_if_uv_is_awaited)
        try:
            await self.template.start(self.plan, later, self.ranks, inherited, forked)
        except Cold as reason:
            self.not_preloaded_because = str(reason)
            if self.config.job.warm_start == "true":
                self.tell(m.Notice(f"starting cold: {reason}"))
            return {"warm": False}
        finally:
            reminder.cancel()
        preloaded = self.template.preloaded
        for name in preloaded.not_installed:
            self._caution(warm.not_installed(name))
        return {"warm": True, "preloaded": preloaded.statements, "late": preloaded.late_refused}

    def _caution(self, message: str) -> None:
        self.tell(m.Notice(message, in_report=False))

    def _started(self, rank: Rank, pid: int) -> None:
        rank.started(pid)
        self.children.watch(pid, lambda code: self._ended(rank, code), rank.look_for_a_term_handler)

    # What the ranks do.

    def _hello(self, rank: Rank, link: Link) -> None:
        rank.links.add(link)
        link.on_message = lambda message: self._heard(rank, link, message)

    def _heard(self, rank: Rank, link: Link, message: dict[str, Any]) -> None:
        rank.links.hear(link, message)
        if message["type"] == "snapshot":  # one comes as Python exits, perhaps before any tick
            rank.look_for_a_term_handler()
        elif message["type"] == "catches_term" and link is rank.link:
            rank.note_a_term_handler()
        for name, text in message.pop("dumps", {}).items():
            if link is rank.link:
                self.findings.keep_dump(name, text)
        if message["type"] == "debugger":
            rank.debugging = message["state"] in ("waiting", "active")
            self.prompts.note(rank.plan.rank, link, message.get("pipe"))
            state = "left" if self.prompts.were_closed else message["state"]
            self.tell(m.Debugger(self.number, rank.plan.rank, state))
        elif (message["type"] == "snapshot" and not message.get("asked") and rank.has_raised) or (
            message["type"] == "mismatched" and link is rank.link
        ):
            self.tell(m.RankFailed(self.number))
        elif message["type"] == "hello" and link is rank.link and rank.plan.rank == 0:
            self.findings.keep_versions(message["python"], message["path"])
        elif message["type"] == "pace" and link is rank.link:
            self.paces.hear(rank.plan.rank, link.pid, message)
        elif message["type"] == "period" and link is rank.link:
            self.samples.hear_period(rank.plan.rank, link.pid, message)
        elif message["type"] == "tensors" and link is rank.link:
            self.samples.hear_tensors(rank.plan.rank, message)
        elif message["type"] == "sources" and (new := set(message["files"]) - self.sources):
            self.sources |= new
            self.tell(m.Imported(tuple(new)))
        elif message["type"] == "rehearsed" and link is rank.link:
            self.samples.flush()
            self.tell(m.RankRehearsed(self.number, rank.plan.rank))
        elif message["type"] == "grows" and link is rank.link:
            rank.grew_at = Location(*message["line"])
        elif message["type"] == "trains":
            self._start_sampling(rank, link, has_joined=False)
        elif message["type"] == "nothing_to_save":
            self.stopper.changed.set()
        elif message["type"] == "joins":
            self._joins(rank, link)
        elif message["type"] == "notice":
            self._caution(message["message"])
        elif message["type"] == "imported" and self.config.job.warm_start != "false":
            self._caution(
                warm.imported_by_each_rank(message["package"], self.not_preloaded_because)
            )

    def _start_sampling(self, rank: Rank, link: Link, has_joined: bool) -> None:
        program = self.config.job
        with_pace = has_joined and program.find_stragglers and self.plan.world_size > 1
        has_use = with_pace or program.stop_after_steps or "all" not in program.ignore_findings
        if link is rank.link and has_use:
            link.start_sampling(with_pace)

    def _joins(self, rank: Rank, link: Link) -> None:
        self._start_sampling(rank, link, has_joined=True)
        if self.unready == {rank}:
            self.tell(m.RanksReady(self.number))
        self.unready.discard(rank)

    def _ended(self, rank: Rank, code: int) -> None:
        self.listener.accept()  # it may have said everything that it had to say in one go
        rank.ended(code)
        rank.out_of_memory = not self.stopping and self.kills.explain_the_exit_of(rank)
        if code and (abort := self.annotate.abort(code, rank.pumps[1].last_words())):
            self.findings.log_abort(rank.plan, self.plan.world_size, abort)
        self.stopper.changed.set()
        self.paces.flush()
        self.samples.flush()
        if code or rank.has_raised:
            self.tell(m.RankFailed(self.number))
        elif self.is_a_service or all(each.exit_code == 0 for each in self.ranks):
            self._all_exited_with_0()

    def _all_exited_with_0(self) -> None:
        """A rank that saves and exits with 0 on TERM has not finished its work. If one may have
        done that, our own TERM is given time to reach the coordinator first."""
        just_ended = [rank for rank in self.ranks if rank.has_ended_within(_FOR_OUR_OWN_TERM)]
        if not self.stopping and any(rank.may_have_obeyed_term for rank in just_ended):
            loop = asyncio.get_running_loop()
            self.held_success = loop.call_later(_FOR_OUR_OWN_TERM, self._tell_of_success)
        else:
            self._tell_of_success()

    def _tell_of_success(self) -> None:
        if self.held_success:
            self.held_success.cancel()
            self.held_success = None
        self.tell(m.RanksSucceeded(self.number))

    def tick(self, seconds: float) -> m.Reading:
        limits = self.config.timeouts
        is_debugging = any(rank.debugging for rank in self.ranks)
        paused = bool(self.suspended) or is_debugging or self.disk.is_stalled
        for line in self.unobserved.tick(seconds if self._has_started() else 0):
            self._caution(line)
        self._look_for_term_handlers()
        self.kills.tick(seconds)
        for rank, blockage in self.blockages.items():
            blockage.tick(rank.python_process, 0 if paused else seconds)
        if not (self.is_released.is_set() and (limits.stall or limits.hang or limits.silence)):
            return m.Reading(self.number, paused)
        for rank in self.ranks:
            rank.tick(0 if paused else seconds)
        printed = sum(pump.moved for rank in self.ranks for pump in rank.pumps)
        printed += self.template.progress
        # Ranks that wait for the template's imports count as silent, as they would if cold.
        running = [rank for rank in self.ranks if rank.exit_code is None]
        silent = self.silent + seconds if printed == self.printed and not paused else 0
        self.silent, self.printed = min([silent, *(rank.still for rank in running)]), printed
        if running and self.silent and self.config.timeouts.silence:
            if all(any(map(tree.is_stopped, rank.targets())) for rank in running):
                self.silent = 0  # suspended, not frozen
        waited = max((rank.waited for rank in running), default=0)
        waited = max([waited, *(each.seconds for each in self.blockages.values())])
        if not self.is_a_service:  # which may well leave all its work to a thread
            waited = max([waited, *(rank.exit_wait for rank in running)])
        silent = self.silent if limits.silence else 0
        is_idle = limits.stall is not None and self.silent >= limits.stall
        finished = sum(rank.has_finished for rank in self.ranks)
        return m.Reading(self.number, paused, waited, silent, is_idle, finished)

    def _look_for_term_handlers(self) -> None:
        """Not at every tick, of which short timeouts make twenty a second."""
        now = time.monotonic()
        if now - self.looked_for_handlers_at >= _BETWEEN_LOOKS_FOR_HANDLERS:
            self.looked_for_handlers_at = now
            for rank in self.ranks:
                rank.look_for_a_term_handler()

    def _has_started(self) -> bool:
        return self.starting is not None and self.starting.done()

    async def evidence(self, order: m.Collect, offset: float) -> list[RankEvidence]:
        importing = () if self._has_started() else await self.template.stack()
        dump = ASK_DUMP_FOR_THE_USER if order.on_request else ASK_DUMP
        by_number = {rank.plan.rank: rank for rank in self.ranks}
        wanted = [by_number[number] for number in order.inspect if number in by_number]
        spy = Spy(self.children)

        async def about(rank: Rank) -> RankEvidence:
            found = await rank.evidence(dump, _PATIENCE_WITH_RANKS)
            if rank in wanted:
                found = await rank.inspect(found, spy, wanted.index(rank) < _MOST_NATIVE_STACKS)
            return found if found.pid else dataclasses.replace(found, stack=importing)

        found = await asyncio.gather(*map(about, self.ranks))
        return [self._annotated(*pair, offset) for pair in zip(self.ranks, found, strict=True)]

    def _annotated(self, rank: Rank, found: RankEvidence, offset: float) -> RankEvidence:
        if found.out_of_memory or (found.error and self.kills.may_explain(found.error, rank)):
            found = exhaustion.noted(found, self.samples.ranks.get(found.rank), rank.grew_at)
        found = self.annotate(found, offset)
        if not self.plan.gang:
            return found
        blockage = self.blockages.get(rank)
        if blockage and blockage.gang:
            found = dataclasses.replace(found, waits_for=blockage.gang, blocked=blockage.seconds)
        said = rank.last_lines() if rank.plan.local_rank == 0 else ""
        found = dataclasses.replace(found, last_lines=said, unready_because=self.unready_because)
        return dataclasses.replace(found, gang=self.plan.gang, attempt=self.number)

    async def note_where_ranks_are(self) -> None:
        await asyncio.gather(
            *(rank.note_where_it_is(_PATIENCE_BEFORE_A_SIGNAL) for rank in self.ranks)
        )

    async def endings(self, offset: float) -> list[RankEvidence]:
        return [self._annotated(each, await each.evidence(None, 0), offset) for each in self.ranks]

    # Signals.

    @property
    def may_have_obeyed_a_signal(self) -> bool:
        """Whether a signal that reaches the agent now may also have cut a rank's work short: some
        rank here is still running, or has exited within the last few seconds."""
        return any(rank.running or rank.has_ended_within(_RECENTLY) for rank in self.ranks)

    def pass_on(self, number: int) -> None:
        """Only to ranks that handle it: it would kill any other."""
        if number in (signal.SIGTSTP, signal.SIGCONT):
            return self.suspend() if number == signal.SIGTSTP else self.resume()
        deaf = []
        for rank in (rank for rank in self.ranks if rank.running):
            handlers = [each for each in rank.targets() if tree.catches(each, number)]
            tree.send(handlers, number)
            deaf += [] if handlers else [rank.plan.rank]
        if deaf:
            name = signal.Signals(number).name
            self.tell(m.Notice(f"{name} was kept from {len(deaf)} ranks with no handler"))

    def resize(self) -> None:
        """The console's terminal has another size."""
        for rank in self.ranks:
            for pump in rank.pumps:
                if isinstance(pump, TerminalPump):
                    pump.resize()
            tree.send(rank.targets(), signal.SIGWINCH)

    def suspend(self) -> None:
        """A process may start another before it stops, so we look again."""
        stopped: set[psutil.Process] = set()
        for _ in range(_MOST_LOOKS_TO_SUSPEND):
            running = {each for each in self._processes() if not tree.is_stopped(each)} - stopped
            if not running:
                break
            tree.send(running, signal.SIGSTOP)
            stopped |= running
        self.suspended += stopped

    def resume(self) -> None:
        tree.send(self.suspended, signal.SIGCONT)
        self.suspended = []

    # Ending.

    def _only_delays_a_restart(self, rank: Rank) -> bool:
        """Whether a rank raised only because a peer had gone, and has nothing left to save. Had it
        noticed a moment later, it would have been signalled like the others. What remains of its
        exit, mostly libtorch's destructors, takes longer than all the rest of a restart."""
        if self.number >= self.config.restart.max:  # there may be no restart
            return False
        error = rank.error_if_nothing_is_left_to_save()
        return error is not None and self.annotate.error(error, rank.plan.rank, 0).blame == "peer"

    async def stop(self, number: int) -> None:
        if self.held_success:  # it must not arrive after the news that the ranks have ended
            self._tell_of_success()
        if self.starting and not self.starting.done():
            self.starting.cancel()
            await asyncio.wait([self.starting])
            self.template.abandon()
        self.resume()
        self.prompts.close()
        await self.samples.stop_looking()
        for line in self.unobserved.at_end():
            self._caution(line)
        if self.is_a_service:
            self.stopper.cancel()  # what it has left in the background is the service itself
        await self.stopper.stop(number)

    async def close(self) -> list[str]:
        """Close the ranks' logs. Returns notes for the report."""
        self.samples.flush()
        for rank in self.ranks:
            del self.listener.takers[str(rank.folder)]
            rank.close()
        for stream, patterns in enumerate(
            (self.config.logs.filter_stdout, self.config.logs.filter_stderr)
        ):
            if patterns:
                for rank in self.ranks:
                    log = rank.pumps[stream].log.target
                    self.disk.submit(functools.partial(self._filter, log, rank.plan.rank, patterns))
        await self.disk.catch_up()
        self.lifeline.release_logs(attempt_folder(self.number, self.plan.gang))
        lost = sum(pump.log.lost for rank in self.ranks for pump in rank.pumps)
        return [f"{lost:,} bytes of output could not be written: {self.disk.error}"] if lost else []

    def _filter(self, log: Path, rank: int, patterns: list[str]) -> None:
        """Copy the lines that have any of the patterns. This runs in the disk's thread."""
        wanted = [os.fsencode(pattern) for pattern in patterns]
        target = log.parent.with_name(f"filtered_{log.name}")
        with target.open("ab") as out:
            for chunk in Log(log, self.config.logs.max_size).chunks_of_lines():
                self.disk.is_at_work()
                if any(each in chunk for each in wanted):
                    for line in chunk.split(b"\n"):
                        if any(each in line for each in wanted):
                            out.write(b"[rank %d] %s\n" % (rank, line))
