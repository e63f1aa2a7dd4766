"""One rank's processes, its clocks, and the evidence about it."""

import asyncio
import dataclasses
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from launcher.diagnosis import pytext
from launcher.model import records
from launcher.model.evidence import Error, Frame, Location, Operation, RankEvidence
from launcher.model.plan import RankPlan
from launcher.node.inspect.links import Link
from launcher.node.inspect.spy import Spy
from launcher.node.inspect.writing import Writings
from launcher.node.output.pump import Pump
from launcher.node.ranks import tree
from launcher.node.ranks.children import listed_children
from launcher.node.ranks.rank_links import RankLinks
from launcher.runs.transcript import plain
from launcher.worker import calls
from launcher.worker.debug import swallow

_LASTING = ("joined", "left_at", "error", "exit_stack", "is_blind", "has_finished")
"""The parts of a snapshot that do not go out of date."""
_LAST_LINES = 5
_HANDLER_COUNTS_FOR = 3
"""Seconds. It spans two ticks, since the last may find a Python that is exiting, and has already
reset its handlers."""


class Rank:
    def __init__(self, plan: RankPlan, world_size: int, pumps: list[Pump]) -> None:
        """`pumps` are for its stdout and its stderr."""
        self.plan = plan
        self.folder = Path(plan.env["LAUNCH_LOG_DIR"])
        self.pumps = pumps
        self.pid: int | None = None
        self.process: psutil.Process | None = None
        self.exit_code: int | None = None
        self.ended_at: float | None = None
        self.start_error: str | None = None
        self.out_of_memory = False
        self.grew_at: Location | None = None
        """The line at which it was last seen to take more memory than ever."""
        self.links = RankLinks(plan.rank, world_size)
        self.world_size = world_size
        self.writings = Writings()
        self.debugging = False
        self.still = self.quiet = self.waited = 0.0
        """As in `Progress`, for all of its processes together."""
        self.interrupted_at: tuple[Frame, ...] | None = None
        """Where it was when the job was told to stop."""
        self._term_handler_seen_at: float | None = None
        self._tie: list[socket.socket] = []

    @property
    def link(self) -> Link | None:
        return self.links.main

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
        own = self.links.own
        return bool(own and own.snapshot.get("error"))

    def error_if_nothing_is_left_to_save(self) -> Error | None:
        """Its uncaught exception, if its threads have ended, its exit handlers have run, and it has
        no open file and no object with a finaliser."""
        own = self.links.own
        if not (self.running and own and own.has_nothing_to_save):
            return None
        with swallow(TypeError, KeyError):
            return records.load(Error, own.snapshot["error"])
        return None

    @property
    def has_finished(self) -> bool:
        return self.exit_code == 0 or bool(self.link and self.link.pulse.get("finished"))

    @property
    def exit_wait(self) -> float:
        return self.link.progress.exit_wait if self.link and self.link.open else 0

    @property
    def may_have_obeyed_term(self) -> bool:
        """Whether it has exited, and was seen to catch TERM shortly before."""
        if self.ended_at is None or self._term_handler_seen_at is None:
            return False
        return self.ended_at - self._term_handler_seen_at < _HANDLER_COUNTS_FOR

    def has_ended_within(self, seconds: float) -> bool:
        return self.ended_at is not None and time.monotonic() - self.ended_at < seconds

    def look_for_a_term_handler(self) -> None:
        """Note whether it catches TERM. It reads only the rank's own entries in /proc, and works
        on a process that has exited but has not been collected."""
        if not (self.running and self.process):
            return
        processes = _with_commands_of_shells(self.process)
        if self.link and self.link.open and self.link.process:
            if self.link.process not in processes:
                processes.append(self.link.process)
        if any(tree.catches(each, signal.SIGTERM) for each in processes) and not self._is_joining():
            self.note_a_term_handler()

    def note_a_term_handler(self) -> None:
        self._term_handler_seen_at = time.monotonic()

    def _is_joining(self) -> bool:
        """A framework may have a TERM handler of its own for as long as that takes."""
        if self.link is None:
            return False
        log = self.link.calls()
        if not log.is_in_a_call:
            return False
        return any(call["group"] == "init" and call["state"] == "pending" for call in log.calls())

    def started(self, pid: int) -> None:
        self.pid = self.links.own_pid = pid
        self._tie = tree.tie_to_our_life(pid)
        with swallow(psutil.Error):
            self.process = psutil.Process(pid)
        for pump in self.pumps:
            pump.close_writer()

    def ended(self, code: int) -> None:
        self.exit_code, self.ended_at, self.debugging = code, time.monotonic(), False
        for link in self.links.all():
            link.read()

    def targets(self) -> list[psutil.Process]:
        """The processes that are the rank itself, as opposed to its workers."""
        found = tree.behind_shells(self.process) if self.process and self.running else []
        if self.link and self.link.open and self.link.process and self.link.process not in found:
            found.append(self.link.process)
        return found

    @property
    def python_process(self) -> psutil.Process | None:
        return self.link.process if self.running and self.link and self.link.open else None

    def last_lines(self) -> str:
        """Of the stream that it has written to last, after those of the other."""
        said = {
            p: os.fsdecode(plain(p.last_words())).splitlines()[-_LAST_LINES:] for p in self.pumps
        }
        in_order = sorted(self.pumps, key=lambda pump: pump.log.grew_at)
        return "\n".join([line[:200] for pump in in_order for line in said[pump]][-_LAST_LINES:])

    def tick(self, seconds: float) -> None:
        clocks = [link.tick(seconds) for link in self.links.all() if link.open]
        self.still = min((each.still for each in clocks), default=self.still + seconds)
        self.quiet = min((each.quiet for each in clocks), default=self.quiet + seconds)
        self.waited = min(self.quiet, max((each.waited for each in clocks), default=0))

    async def note_where_it_is(self, patience: float) -> None:
        if self.running and self.link:
            self.interrupted_at = (await _told_by(self.link, self.plan.rank, None, patience)).stack

    async def evidence(self, dump: bytes | None, patience: float) -> RankEvidence:
        """With `patience` 0, from what is already known. Errors are not yet classified."""
        link, number = self.link, self.plan.rank
        writer = link.pid if link and link.open else self.pid
        if patience and writer and self.running:  # it may close a file before it can answer
            self.writings.look(writer)
        seen, *spawned = await asyncio.gather(
            _told_by(link, number, dump, patience),
            *(_spawned(each, n, patience) for n, each in self.links.spawned.items()),
        )
        if patience and writer and self.running:
            self.writings.look(writer, seen)
        went_on = self.exit_code == 0 or (self.running and link and not link.open)
        if went_on and not self.has_raised:
            seen = dataclasses.replace(seen, error=None)  # a Python that the wrapper has got over
        if (own := self.links.own) and link and not link.open and own != link:
            parent = await _told_by(own, number, None, patience)
            seen = dataclasses.replace(seen, error=seen.error or parent.error, stack=parent.stack)
        stopped = any(map(tree.is_stopped, self.targets()))
        said = self.pumps[1].last_words() if self.exit_code or stopped else ""
        error, stack = seen.error, seen.stack
        if self.interrupted_at is not None:
            stack = self.interrupted_at
        elif self.exit_code:
            stack = pytext.dumped_stack(said, crashed=True) or stack
            if not link and self.exit_code > 0:
                error = pytext.last_traceback(said)
        return dataclasses.replace(
            self.writings.added_to(seen),
            pid=self.pid,
            world_size=self.world_size,
            joined_as=self.links.joined_as,
            exit_wait=self.exit_wait,
            exit_code=self.exit_code,
            ended_at=self.ended_at,
            out_of_memory=self.out_of_memory,
            start_error=self.start_error,
            error=_timed(error, self.ended_at),
            stack=stack,
            stopped=stopped,
            was_interrupted=self.interrupted_at is not None,
            quiet=self.quiet,
            waited=self.waited,
            stderr=said,
            spawned=tuple(spawned),
            joined_again=self._joined_again(),
        )

    async def inspect(self, found: RankEvidence, spy: Spy, native: bool) -> RankEvidence:
        """Add what can be seen from outside."""
        link, targets = self.link, self.targets()
        if not targets or not (link or tree.is_python(targets[-1])):
            return found
        if link:
            link.is_inspected = True
        try:
            return await spy.inspect(found, targets[-1], native)
        finally:
            if link:
                link.is_inspected = False

    def _joined_again(self) -> Operation | None:
        made = [call for link in self.links.duplicates for call in _calls(link.calls())]
        joins = [call for call in made if call.group == "init"]
        return min(joins, key=lambda call: call.state != "pending", default=None)

    def close(self) -> None:
        for pump in self.pumps:
            pump.close()
        for end in self._tie:
            end.close()
        for link in self.links.all():
            link.close()


def _with_commands_of_shells(process: psutil.Process) -> list[psutil.Process]:
    """Like `tree.behind_shells`, which is too slow for every tick. Children of other programs are
    left out: a data loader's workers catch TERM, but do not decide how the rank exits."""
    found = [process]
    with swallow(psutil.Error, OSError):
        if os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in tree.SHELLS:
            for pid in listed_children(process.pid) or ():
                with swallow(psutil.Error):
                    found += _with_commands_of_shells(psutil.Process(pid))
    return found


async def _told_by(
    link: Link | None, rank: int, dump: bytes | None, patience: float
) -> RankEvidence:
    """What one process says of itself, or has left in its log of calls."""
    if link is None:
        return RankEvidence(rank)
    dumped = await link.refresh(dump, patience) if patience else None
    snapshot: dict[str, Any] = link.snapshot
    is_stopped = link.open and link.process is not None and tree.is_stopped(link.process)
    mute = is_stopped or dumped is not None or (not link.open and snapshot.get("asked"))
    log = link.calls()
    if mute and not snapshot.get("final"):
        # One that a watchdog has aborted in the same call was still handling the same error.
        is_in_the_same_call = log.is_in_a_call and log.ring == link.calls_at_snapshot
        kept = (*_LASTING, "handling") if is_in_the_same_call else _LASTING
        snapshot = {key: snapshot[key] for key in kept if key in snapshot}
    try:
        seen = records.load(RankEvidence, snapshot | {"rank": rank})
    except TypeError:
        seen = RankEvidence(rank)
    return dataclasses.replace(
        seen,
        stack=pytext.dumped_stack(dumped, crashed=False) if dumped else seen.stack,
        calls=_calls(log),
        stopped=is_stopped,
        responsive=dumped is None,
        was_waiting=link.progress.was_waiting,
        unmoved=link.progress.unmoved,
        forwards=log.forwards,
        backwards=log.backwards,
    )


async def _spawned(link: Link, rank: int, patience: float) -> RankEvidence:
    """Only its parent learns its exit code, so this has one that says no more than how it ended."""
    seen = await _told_by(link, rank, None, patience)
    code = None if link.open else int(seen.error is not None)
    return dataclasses.replace(seen, pid=link.pid, exit_code=code, ended_at=link.closed_at)


def _calls(log: calls.Reader) -> tuple[Operation, ...]:
    """The latest few, those that have not returned, and the last of each group."""
    made = [records.load(Operation, call) for call in log.calls()]
    last_in_group = {(call.group, call.members, bool(call.seq)): call for call in made}.values()
    older = [call for call in made[:-16] if call in last_in_group or call.state == "pending"]
    return (*older, *made[-16:])


def _timed(error: Error | None, ended_at: float | None) -> Error | None:
    return dataclasses.replace(error, time=ended_at or 0) if error and not error.time else error
