"""One attempt on one node, from starting its ranks to the last stray process."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from launcher.agent import tree
from launcher.agent.annotate import Annotator
from launcher.agent.children import Children
from launcher.agent.lifeline import Lifeline
from launcher.agent.links import Link, Switchboard
from launcher.agent.rank import Rank
from launcher.agent.warm import Cold, Template
from launcher.config.schema import Config
from launcher.diagnosis.evidence import RankEvidence
from launcher.errors import NO_MORE_PROCESSES
from launcher.planning.model import Plan

_PRIVATE = ("LAUNCH_SECRET", "LAUNCH_OBSERVED")
_TO_EXIT = 5  # how long a rank that has raised may take over its exit handlers, unsignalled
_STRAY_GRACE = 5


class Attempt:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        annotate: Annotator,
        children: Children,
        template: Template,
        switchboard: Switchboard,
        lifeline: Lifeline,
        tell: Callable[..., None],
    ) -> None:
        """`tell` sends a message to the coordinator."""
        self.config, self.plan, self.annotate = config, plan, annotate
        self.children, self.template, self.switchboard = children, template, switchboard
        self.lifeline, self.tell = lifeline, tell
        self.trouble: str | None = None
        self.ranks = [Rank(each, self._cannot_write) for each in plan.ranks]
        self.by_folder = {str(rank.folder): rank for rank in self.ranks}
        self.oom_kills = tree.oom_kills()
        self.changed = asyncio.Event()
        self.starting: asyncio.Task[None] | None = None
        self.stopping = self.kill_now = False
        self.suspended: list[psutil.Process] = []
        self.silent = 0.0
        self.printed = 0
        switchboard.on_hello = self._hello
        for rank in self.ranks:
            pumps = rank.pumps
            lifeline.tell(tuple(p.reader for p in pumps), pipes=[str(p.path) for p in pumps])

    # Starting.

    async def start(self, later: Plan) -> None:
        plan = self.plan
        hidden = (*plan.unset, *_PRIVATE)
        inherited = {name: value for name, value in os.environ.items() if name not in hidden}
        how: dict[str, Any] = {"warm": False, "stopped": plan.cold_because}
        if plan.cold_because is None:
            try:
                await self.template.start(plan, later, self.ranks, inherited, self._started)
                how = {"warm": True, **self.template.ready}
            except Cold as reason:
                how["stopped"] = str(reason)
                if self.config.job.warm_start == "true":
                    self.tell("notice", message=f"starting cold: {reason}")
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
        self.tell("event", event="ranks_started", attempt=plan.attempt, pids=pids, **how)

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

    def _ended(self, rank: Rank, code: int) -> None:
        self.switchboard.accept()  # it may have said everything that it had to say in one go
        rank.ended(code)
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not self.stopping:
            rank.out_of_memory = tree.oom_kills() > self.oom_kills
        self.changed.set()
        if code:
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
        if not watching or not self.starting or not self.starting.done():
            return {"paused": paused}
        for rank in self.ranks:
            rank.tick(0 if paused else seconds)
        printed = sum(pump.moved for rank in self.ranks for pump in rank.pumps)
        running = [rank for rank in self.ranks if rank.running]
        silent = self.silent + seconds if printed == self.printed and not paused else 0
        self.silent, self.printed = min([silent, *(rank.quiet for rank in running)]), printed
        if running and self.silent and self.config.timeouts.silence:
            if all(any(map(tree.is_stopped, rank.targets())) for rank in running):
                self.silent = 0  # suspended, not frozen
        waited = max((rank.waited for rank in running), default=0)
        return {"paused": paused, "waited": waited, "silent": self.silent}

    async def evidence(self, dump: bool, patience: float, offset: float) -> list[RankEvidence]:
        found = await asyncio.gather(*(rank.evidence(dump, patience) for rank in self.ranks))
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

    def suspend(self) -> None:
        self.suspended = [each for each in self._strays() if not tree.is_stopped(each)]
        tree.send(self.suspended, signal.SIGSTOP)

    def resume(self) -> None:
        tree.send(self.suspended, signal.SIGCONT)
        self.suspended = []

    # Ending.

    def _strays(self) -> list[psutil.Process]:
        return tree.descendants([self.template.pid or 0])

    def kill(self) -> None:
        self.kill_now = True
        self.changed.set()

    async def _until(self, done: Callable[[], object], deadline: float) -> None:
        pause = 0.005
        while not done() and not self.kill_now and (left := deadline - time.monotonic()) > 0:
            self.changed.clear()
            pause = min(pause * 1.5, 0.1)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), min(pause, left))

    async def stop(self, number: int) -> None:
        """Ranks first, so that their workers live while they save; then whatever they left."""
        self.stopping = True
        if self.starting and not self.starting.done():
            self.starting.cancel()
            await asyncio.wait([self.starting])
            self.template.close()
        self.resume()
        now = time.monotonic()
        deadline = now + self.config.timeouts.shutdown
        exiting = [rank for rank in self.ranks if rank.has_raised]
        signalled: list[psutil.Process] = []

        def signal_ranks(ranks: list[Rank]) -> None:
            targets = [each for rank in ranks for each in rank.targets()]
            tree.wake_and_send(targets, number)
            signalled.extend(targets)

        def all_gone() -> bool:
            self.children.reap()
            return not any(rank.running for rank in self.ranks) and not any(map(_lives, signalled))

        signal_ranks([rank for rank in self.ranks if rank not in exiting and rank.exit_code != 0])
        await self._until(all_gone, min(deadline, now + _TO_EXIT))
        signal_ranks(exiting)
        await self._until(all_gone, deadline)
        if all_gone() and self._strays():
            # Helpers such as `tee` end by themselves once their rank has, and must get to flush.
            await self._until(lambda: not self._strays(), min(deadline, time.monotonic() + 0.5))
            tree.wake_and_send(self._strays(), signal.SIGTERM)
            patience = min(deadline, time.monotonic() + _STRAY_GRACE)
            await self._until(lambda: not self._strays(), patience)
        give_up = time.monotonic() + 60
        while (left := self._strays()) or not all_gone():
            tree.send(left, signal.SIGKILL)
            if time.monotonic() > give_up:
                pids = ", ".join(str(each.pid) for each in left)
                self.tell("notice", message=f"processes {pids} are stuck in the kernel after KILL")
                break
            await asyncio.sleep(0.01)

    def close(self) -> list[str]:
        """Returns notes for the report."""
        for rank in self.ranks:
            rank.close()
        self.lifeline.tell(release=True)
        self._filter_logs()
        lost = sum(pump.lost for rank in self.ranks for pump in rank.pumps)
        return [f"{lost:,} bytes of output could not be written: {self.trouble}"] * bool(lost)

    def _filter_logs(self) -> None:
        logs = self.config.logs
        for index, patterns in enumerate((logs.filter_stdout, logs.filter_stderr)):
            wanted = [os.fsencode(pattern) for pattern in patterns]
            for rank in self.ranks if wanted else []:
                source = rank.pumps[index].path
                target = rank.folder.parent / f"filtered_{source.name}"
                with (
                    contextlib.suppress(OSError),
                    source.open("rb") as lines,
                    target.open("ab") as out,
                ):
                    for line in iter(lambda lines=lines: lines.readline(1 << 20), b""):  # type: ignore[misc]
                        if any(pattern in line for pattern in wanted):
                            out.write(b"[rank %d] %s\n" % (rank.plan.rank, line.rstrip(b"\n")))


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
