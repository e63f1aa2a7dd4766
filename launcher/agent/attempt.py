"""One attempt on one node, from starting its ranks to the last stray process."""

import asyncio
import dataclasses
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from launcher.agent import tree
from launcher.agent.annotate import Annotator
from launcher.agent.children import Children
from launcher.agent.lifeline import Lifeline
from launcher.agent.links import Link, Switchboard
from launcher.agent.pump import Pump
from launcher.agent.rank import Rank
from launcher.agent.stopping import Stopper
from launcher.agent.terminal import TerminalPump
from launcher.agent.unobserved import Unobserved
from launcher.agent.warm import Template
from launcher.errors import NO_MORE_PROCESSES
from launcher.model.evidence import RankEvidence
from launcher.model.job import Job
from launcher.model.plan import Plan, RankPlan
from launcher.planning import cautions, warm
from launcher.runs import routing
from launcher.runs.directory import STREAMS
from launcher.worker.debug import swallow

_PRIVATE = ("LAUNCH_SECRET", "LAUNCH_OBSERVED")


class Attempt:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        annotate: Annotator,
        children: Children,
        template: Template,
        switchboard: Switchboard,
        lifeline: Lifeline,
        tell: Callable[..., None],
    ) -> None:
        """`tell` sends a message to the coordinator."""
        self.job, self.config, self.plan, self.annotate = job, job.config, plan, annotate
        self.children, self.template, self.switchboard = children, template, switchboard
        self.lifeline, self.tell = lifeline, tell
        self.trouble: str | None = None
        self.ranks = [Rank(each, self._pumps(each)) for each in plan.ranks]
        self.by_folder = {str(rank.folder): rank for rank in self.ranks}
        self.oom_kills = tree.oom_kills()
        grace = self.config.timeouts.shutdown
        self.stopper = Stopper(self.ranks, children, self._processes, grace, tell)
        # A Python that is known to skip our hook has been reported before the job started.
        watched = [] if cautions.deaf_python(job) else self.ranks
        self.unobserved = Unobserved(watched, self.config.timeouts.hang)
        self.not_preloaded_because = plan.cold_because
        self.starting: asyncio.Task[None] | None = None
        self.stopping = False
        self.suspended: list[psutil.Process] = []
        self.silent = 0.0
        self.printed = 0
        switchboard.on_hello = self._hello
        for rank in self.ranks:
            pumps = rank.pumps
            paths = [str(pump.log.path) for pump in pumps]
            lifeline.tell(tuple(pump.reader for pump in pumps), pipes=paths)

    # Starting.

    def _pumps(self, rank: RankPlan) -> list[Pump]:
        logs = self.config.logs
        pumps: list[Pump] = []
        for stream, name in STREAMS.items():
            path = Path(rank.env["LAUNCH_RANK_DIR"], name)
            if (
                stream in self.job.terminal
                and routing.route(logs, rank.rank, rank.local_rank) & stream
            ):
                names = {"rank": rank.rank, "local_rank": rank.local_rank, "node_rank": rank.node}
                host, attempt = self.plan.hosts[rank.node], self.plan.attempt
                margin = len(routing.prefix_for(logs, **names, host=host, attempt=attempt))
                pump = TerminalPump(path, self._cannot_write, stream, margin)
                if pump.refused:
                    self._caution(pump.refused)
                pumps.append(pump)
            else:
                pumps.append(Pump(path, self._cannot_write))
        return pumps

    async def start(self, later: Plan) -> None:
        plan = self.plan
        hidden = (*plan.unset, *_PRIVATE)
        inherited = {name: value for name, value in os.environ.items() if name not in hidden}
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
                self.tell("failed")
                return
            self._started(rank, pid)
            await asyncio.sleep(0)
        pids = {rank.plan.rank: rank.pid for rank in self.ranks}
        how["stopped"] = self.not_preloaded_because
        self.tell("event", event="ranks_started", attempt=plan.attempt, pids=pids, **how)

    async def _start_warm(self, later: Plan, inherited: dict[str, str]) -> dict[str, Any]:
        """Returns what the `ranks_started` event says about it."""

        def forked(rank: Rank, pid: int) -> None:
            self.not_preloaded_because = self.template.preloaded.stopped
            self._started(rank, pid)

        try:
            await self.template.start(self.plan, later, self.ranks, inherited, forked)
        except warm.Cold as reason:
            self.not_preloaded_because = str(reason)
            if self.config.job.warm_start == "true":
                self.tell("notice", message=f"starting cold: {reason}")
            return {"warm": False}
        preloaded = self.template.preloaded
        for name in preloaded.not_installed:
            self._caution(warm.not_installed(name))
        return {"warm": True, "preloaded": preloaded.statements, "late": preloaded.late_refused}

    def _caution(self, message: str) -> None:
        self.tell("notice", message=message, in_report=False)

    def _started(self, rank: Rank, pid: int) -> None:
        rank.started(pid)
        self.children.watch(pid, lambda code: self._ended(rank, code))

    # What the ranks do.

    def _hello(self, link: Link, folder: str) -> None:
        if rank := self.by_folder.get(str(Path(folder))):
            rank.attach(link)
            link.on_message = lambda message: self._heard(rank, message)
        else:
            link.close()

    def _heard(self, rank: Rank, message: dict[str, Any]) -> None:
        if message["type"] == "debugger":
            rank.debugging = message["state"] in ("waiting", "active")
            self.tell("debugger", rank=rank.plan.rank, state=message["state"])
        elif message["type"] == "snapshot" and not message.get("asked") and rank.has_raised:
            self.tell("failed")
        elif message["type"] == "notice":
            self._caution(message["message"])
        elif message["type"] == "imported" and self.config.job.warm_start != "false":
            self._caution(
                warm.imported_by_each_rank(message["package"], self.not_preloaded_because)
            )

    def _ended(self, rank: Rank, code: int) -> None:
        self.switchboard.accept()  # it may have said everything that it had to say in one go
        rank.ended(code)
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not self.stopping:
            rank.out_of_memory = tree.oom_kills() > self.oom_kills
        self.stopper.changed.set()
        if code or rank.has_raised:
            self.tell("failed")
        elif all(each.exit_code == 0 for each in self.ranks):
            self.tell("finished")

    def _cannot_write(self, path: Path, error: OSError) -> None:
        if self.trouble is None:
            self.trouble = str(error.strerror)
            self.lifeline.say(
                f"cannot write {path}: {error.strerror}. The job goes on, but its output is lost "
                "until this is put right."
            )

    def tick(self, seconds: float, watching: bool) -> dict[str, Any]:
        paused = bool(self.suspended) or any(rank.debugging for rank in self.ranks)
        for line in self.unobserved.tick(seconds if self._has_started() else 0):
            self._caution(line)
        if not watching:
            return {"paused": paused}
        for rank in self.ranks:
            rank.tick(0 if paused else seconds)
        printed = sum(pump.moved for rank in self.ranks for pump in rank.pumps)
        printed += self.template.progress
        # Ranks that wait for the template's imports count as silent, as they would if cold.
        running = [rank for rank in self.ranks if rank.exit_code is None]
        silent = self.silent + seconds if printed == self.printed and not paused else 0
        self.silent, self.printed = min([silent, *(rank.quiet for rank in running)]), printed
        if running and self.silent and self.config.timeouts.silence:
            if all(any(map(tree.is_stopped, rank.targets())) for rank in running):
                self.silent = 0  # suspended, not frozen
        waited = max((rank.waited for rank in running), default=0)
        return {"paused": paused, "waited": waited, "silent": self.silent}

    def _has_started(self) -> bool:
        return self.starting is not None and self.starting.done()

    async def evidence(self, dump: bool, patience: float, offset: float) -> list[RankEvidence]:
        importing = () if self._has_started() or not patience else await self.template.stack()
        found = await asyncio.gather(*(rank.evidence(dump, patience) for rank in self.ranks))
        found = [each if each.pid else dataclasses.replace(each, stack=importing) for each in found]
        return [self.annotate(each, offset) for each in found]

    # Signals.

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
            self.tell("notice", message=f"{name} was kept from {len(deaf)} ranks with no handler")

    def resize(self) -> None:
        """The console's terminal has another size."""
        for rank in self.ranks:
            for pump in rank.pumps:
                if isinstance(pump, TerminalPump):
                    pump.resize()
            tree.send(rank.targets(), signal.SIGWINCH)

    def suspend(self) -> None:
        self.suspended = [each for each in self._processes() if not tree.is_stopped(each)]
        tree.send(self.suspended, signal.SIGSTOP)

    def resume(self) -> None:
        tree.send(self.suspended, signal.SIGCONT)
        self.suspended = []

    # Ending.

    def _processes(self) -> list[psutil.Process]:
        return tree.descendants([self.template.pid or 0])

    async def stop(self, number: int) -> None:
        self.stopping = True
        if self.starting and not self.starting.done():
            self.starting.cancel()
            await asyncio.wait([self.starting])
            self.template.abandon()
        self.resume()
        for line in self.unobserved.at_end():
            self._caution(line)
        await self.stopper.stop(number)

    def close(self) -> list[str]:
        """Close the ranks' logs. Returns notes for the report."""
        for rank in self.ranks:
            rank.close()
        self.lifeline.tell(release=True)
        self._filter_logs()
        lost = sum(pump.log.lost for rank in self.ranks for pump in rank.pumps)
        return [f"{lost:,} bytes of output could not be written: {self.trouble}"] if lost else []

    def _filter_logs(self) -> None:
        logs = self.config.logs
        for index, patterns in enumerate((logs.filter_stdout, logs.filter_stderr)):
            wanted = [os.fsencode(pattern) for pattern in patterns]
            for rank in self.ranks if wanted else []:
                source = rank.pumps[index].log.path
                target = rank.folder.parent / f"filtered_{source.name}"
                with (
                    swallow(OSError),
                    source.open("rb") as lines,
                    target.open("ab") as out,
                ):
                    for line in iter(lambda lines=lines: lines.readline(1 << 20), b""):  # type: ignore[misc]
                        if any(pattern in line for pattern in wanted):
                            out.write(b"[rank %d] %s\n" % (rank.plan.rank, line.rstrip(b"\n")))
