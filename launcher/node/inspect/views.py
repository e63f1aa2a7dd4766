"""This node's ranks as `launch top` and `launch profile` show them."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from launcher.model.evidence import Location
from launcher.model.live import Profile, RankView
from launcher.model.messages import Look, Seen
from launcher.model.plan import Node, Usage
from launcher.node.inspect.spy import CannotRead, Spy
from launcher.node.ranks import tree
from launcher.node.ranks.aside import in_a_thread
from launcher.node.ranks.attempt import LocalAttempt
from launcher.node.ranks.rank import Rank
from launcher.registry import installed
from launcher.runs.transcript import Transcript, plain
from launcher.worker.debug import swallow

_HELD_AFTER = 2
_PATIENCE = 0.7
_TO_MEASURE_CPU, _STALE_CPU = 0.3, 15
_MOST_READ_FROM_OUTSIDE = 8


@dataclass(frozen=True)
class _Load:
    time: float
    cpu_seconds: float
    memory: int


class Viewer:
    def __init__(self, attempt: LocalAttempt, node: Node) -> None:
        self.attempt, self.node, self.spy = attempt, node, Spy(attempt.children)
        self.loads: dict[int, _Load] = {}
        self.devices_answer = True
        if node.devices and not installed().accelerator(node.accelerator).shared:
            attempt.samples.device_busy = self._device_busy

    async def look(self, look: Look) -> Seen:
        ranks = self.attempt.ranks
        if look.seconds:
            wanted = (rank for rank in ranks if rank.plan.rank in look.ranks)
            profiles = await asyncio.gather(*(self._profile(r, look.seconds) for r in wanted))
            return Seen(look, profiles=tuple(profiles))
        glances = await asyncio.gather(*map(_glance, ranks))
        await self._read_from_outside(glances)
        usage = await self._usage()
        before = self.loads
        if not before or time.monotonic() - min(b.time for b in before.values()) > _STALE_CPU:
            before = _loads(ranks)
            await asyncio.sleep(_TO_MEASURE_CPU)
        self.loads = _loads(ranks)
        pairs = zip(ranks, glances, strict=True)
        return Seen(look, tuple(self._view(*pair, before, usage) for pair in pairs))

    async def _read_from_outside(self, glances: list[dict[str, Any]]) -> None:
        """The lines of ranks that hold the GIL, or are stopped."""
        pairs = zip(self.attempt.ranks, glances, strict=True)
        mute = [(rank.link.pid, seen) for rank, seen in pairs if rank.link and seen.get("is_mute")]
        stacks = (self.spy.stack(pid) for pid, _ in mute[:_MOST_READ_FROM_OUTSIDE])
        for (_, seen), stack in zip(mute, await asyncio.gather(*stacks), strict=False):
            if frame := next((frame for frame in reversed(stack) if frame.user), None):
                seen["line"] = frame.file, frame.line, frame.function

    async def _usage(self) -> Mapping[str, Usage]:
        accelerator, config = installed().accelerator(self.node.accelerator), self.attempt.config
        if not (self.node.devices and self.devices_answer):
            return {}
        self.devices_answer = False  # until it has, so that no threads pile up in a sick driver

        def ask() -> Mapping[str, Usage]:
            try:
                return accelerator.usage(config, self.node.devices)
            finally:
                self.devices_answer = True

        with swallow(Exception):
            return await in_a_thread(ask, _PATIENCE)
        return {}

    async def _device_busy(self, number: int) -> float | None:
        usage = await self._usage()
        (rank,) = (rank for rank in self.attempt.ranks if rank.plan.rank == number)
        return _mean_busy(_own_devices(rank, usage))

    def _view(
        self, rank: Rank, seen: dict[str, Any], before: dict[int, _Load], usage: Mapping[str, Usage]
    ) -> RankView:
        number, cpu = rank.plan.rank, None
        load, earlier = self.loads.get(number), before.get(number)
        if load and earlier:
            cpu = round(
                max(0, load.cpu_seconds - earlier.cpu_seconds) / (load.time - earlier.time), 2
            )
        own = _own_devices(rank, usage)
        memory = [each.memory for each in own if each.memory is not None]
        return RankView(
            number,
            self.node.host,
            _state(rank, seen),
            Location(*seen["line"]) if seen.get("line") else None,
            waiting=_rounded(seen.get("waiting")),
            collectives_per_second=_rounded(seen.get("rate")),
            steps=seen.get("steps"),
            cpu=cpu,
            memory=load.memory if load else None,
            device_busy=_mean_busy(own),
            device_memory=sum(memory) if memory else None,
            last_line=_last_line(rank),
            gang=self.attempt.plan.gang,
            step_time=self.attempt.samples.lately(number),
        )

    async def _profile(self, rank: Rank, seconds: float) -> Profile:
        number, host = rank.plan.rank, self.node.host
        targets = [each for each in rank.targets() if tree.is_python(each)]
        pid = rank.link.pid if rank.link and rank.link.open else targets and targets[-1].pid
        if not pid:
            return Profile(number, host, problem="it is not running Python")
        try:
            stacks = await self.spy.profile(pid, seconds)
        except CannotRead as error:
            return Profile(number, host, problem=str(error))
        return Profile(number, host, stacks, "" if stacks else "py-spy saw no stack")


def _own_devices(rank: Rank, usage: Mapping[str, Usage]) -> list[Usage]:
    return [usage[str(id)] for id in rank.plan.devices if str(id) in usage]


def _mean_busy(devices: list[Usage]) -> float | None:
    busy = [each.busy for each in devices if each.busy is not None]
    return sum(busy) / len(busy) if busy else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


async def _glance(rank: Rank) -> dict[str, Any]:
    if not (rank.running and rank.link and rank.link.open):
        return {}
    return await rank.link.glance(_PATIENCE) or {"is_mute": True}


def _state(rank: Rank, seen: dict[str, Any]) -> str:
    if rank.pid is None:
        return "starting"
    if rank.exit_code or rank.has_raised:
        return "failed"
    if rank.has_finished:
        return "finished"
    if rank.debugging:
        return "debugging"
    if any(map(tree.is_stopped, rank.targets())):
        return "stopped"
    if seen.get("is_mute"):
        return "unresponsive"
    # On a device, no frame shows a wait. A collective that has been pending for seconds does.
    is_held = rank.link and rank.link.progress.was_waiting and rank.waited >= _HELD_AFTER
    return "waiting" if seen.get("is_waiting") or is_held else "running"


def _loads(ranks: list[Rank]) -> dict[int, _Load]:
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process)
    found = {}
    for rank in (rank for rank in ranks if rank.running):
        family, cpu, memory = [rank.process] if rank.process else [], 0.0, 0
        for process in family:  # which grows meanwhile
            family += children.get(process.pid, ())
            with contextlib.suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                # Workers share most of their memory with the rank that forked them.
                memory = max(memory, process.memory_info().rss)
        found[rank.plan.rank] = _Load(time.monotonic(), cpu, memory)
    return found


def _last_line(rank: Rank) -> str:
    """As a terminal would show it, so that of a progress bar too."""
    pump = max(rank.pumps, key=lambda pump: pump.logs()[-1].grew_at)
    log, lines = pump.logs()[-1], Transcript()
    if log.is_closed:
        return ""
    lines.feed(log.tail()[-4096:])
    text = plain(lines.finish()).decode(errors="replace").rstrip()
    return text.rpartition("\n")[2][:200]
