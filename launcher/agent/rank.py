"""One rank's processes, its clocks, and the evidence about it."""

import dataclasses
import socket
import time
import zlib
from pathlib import Path
from typing import Any

import psutil

from launcher.agent import tree
from launcher.agent.links import Link
from launcher.agent.pump import Pump
from launcher.diagnosis import pytext
from launcher.model import records
from launcher.model.evidence import Error, Operation, RankEvidence
from launcher.model.plan import RankPlan
from launcher.worker import calls
from launcher.worker.debug import swallow


class Rank:
    def __init__(self, plan: RankPlan, pumps: list[Pump]) -> None:
        """`pumps` are for its stdout and its stderr."""
        self.plan = plan
        self.folder = Path(plan.env["LAUNCH_RANK_DIR"])
        self.pumps = pumps
        self.pid: int | None = None
        self.process: psutil.Process | None = None
        self.exit_code: int | None = None
        self.ended_at: float | None = None
        self.start_error: str | None = None
        self.out_of_memory = False
        self.link: Link | None = None
        self.debugging = False
        self.quiet = self.waited = 0.0
        self._progress: object = None
        self._in_call = False
        self._tie: list[socket.socket] = []

    @property
    def output(self) -> tuple[int, int]:
        return self.pumps[0].writer, self.pumps[1].writer

    @property
    def running(self) -> bool:
        return self.pid is not None and self.exit_code is None

    @property
    def has_raised(self) -> bool:
        """Its own process had an uncaught exception, whatever its exit code. One that a wrapper
        script started does not count: the wrapper may carry on."""
        return bool(self.link and self.link.pid == self.pid and self.link.snapshot.get("error"))

    def started(self, pid: int) -> None:
        self.pid = pid
        self._tie = tree.tie_to_our_life(pid)
        with swallow(psutil.Error):
            self.process = psutil.Process(pid)
        for pump in self.pumps:
            pump.close_writer()

    def ended(self, code: int) -> None:
        self.exit_code, self.ended_at, self.debugging = code, time.monotonic(), False
        if self.link:
            self.link.read()

    def attach(self, link: Link) -> None:
        if self.link:
            self.link.close()
        self.link = link

    def targets(self) -> list[psutil.Process]:
        """The processes that are the rank itself, as opposed to its workers."""
        found = tree.behind_shells(self.process) if self.process and self.running else []
        if self.link and self.link.open and self.link.process and self.link.process not in found:
            found.append(self.link.process)
        return found

    def tick(self, seconds: float) -> None:
        link = self.link
        if not link or not link.open:
            self.quiet, self.waited = self.quiet + seconds, 0
            return
        memory = link.memory()
        progress = link.pulse.get("progress"), zlib.crc32(memory)
        if progress != self._progress:
            self._progress, self.quiet, self.waited = progress, 0, 0
            self._in_call = calls.RUNNING in memory[:: calls.SLOT_SIZE]
        else:
            silent = link.unanswered > 0
            waiting = self._in_call or (link.pulse.get("pending") and not silent)
            stopped = silent and link.process is not None and tree.is_stopped(link.process)
            self.quiet += seconds
            self.waited = self.waited + seconds if waiting and not stopped else 0
        link.ask_pulse()

    async def evidence(self, dump: bool, patience: float) -> RankEvidence:
        """With `patience` 0, from what is already known. Errors are not yet classified."""
        link, dumped = self.link, None
        if link and patience:
            dumped = await link.refresh(dump, patience)
        snapshot: dict[str, Any] = link.snapshot if link else {}
        went_on = self.exit_code == 0 or (self.running and link and not link.open)
        if went_on and not self.has_raised:
            snapshot = snapshot | {"error": None}  # a Python that the wrapper has got over
        stopped = any(map(tree.is_stopped, self.targets()))
        mute = stopped or dumped is not None or (link and not link.open and snapshot.get("asked"))
        if mute and not snapshot.get("final"):
            lasting = ("joined", "left_at", "error", "exit_stack")  # the rest is out of date
            snapshot = {key: snapshot[key] for key in lasting if key in snapshot}
        try:
            seen = records.load(RankEvidence, snapshot | {"rank": self.plan.rank})
        except TypeError:
            seen = RankEvidence(self.plan.rank)
        said = self.pumps[1].last_words() if self.exit_code or stopped else ""
        error, stack = seen.error, seen.stack
        if dumped:
            stack = pytext.dumped_stack(dumped, crashed=False)
        elif self.exit_code:
            stack = pytext.dumped_stack(said, crashed=True) or stack
            if not link and self.exit_code > 0:
                error = pytext.last_traceback(said)
        made = [records.load(Operation, call) for call in calls.read(link.memory())] if link else []
        last_in_group = {(call.group, call.members, bool(call.seq)): call for call in made}.values()
        return dataclasses.replace(
            seen,
            pid=self.pid,
            exit_code=self.exit_code,
            ended_at=self.ended_at,
            out_of_memory=self.out_of_memory,
            start_error=self.start_error,
            error=_timed(error, self.ended_at),
            stack=stack,
            calls=(*(call for call in made[:-16] if call in last_in_group), *made[-16:]),
            stopped=stopped,
            responsive=dumped is None,
            quiet=self.quiet,
            waited=self.waited,
            stderr=said,
        )

    def close(self) -> None:
        for pump in self.pumps:
            pump.close()
        for end in self._tie:
            end.close()
        if self.link:
            self.link.close()


def _timed(error: Error | None, ended_at: float | None) -> Error | None:
    return dataclasses.replace(error, time=ended_at or 0) if error and not error.time else error
