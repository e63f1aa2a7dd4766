"""Complete what ranks say of their periods with what is seen from outside, and pass it on."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from launcher.diagnosis.findings import history, step_time
from launcher.model import records
from launcher.model.evidence import Location
from launcher.model.findings import StepTime
from launcher.model.samples import Pause, Period, Samples, Tensors, Work
from launcher.node.inspect import footprint, workers
from launcher.node.inspect.spy import Spy
from launcher.worker.debug import swallow

_FOR_THE_OTHER_RANKS = 0.05
_RANKS_A_SECOND = 400
"""Nodes of a large job report less often, to spare the coordinator."""
_CROWDED = 0.1
"""With this share of delay, a rank's threads are counted."""
_FIRST_PAUSE_BETWEEN_LOOKS, _LONGEST_PAUSE_BETWEEN_LOOKS = 4.0, 120.0
_WORTH_ASKING_THE_DEVICE = 0.1
_LATELY = 10
"""Periods."""

DeviceBusy = Callable[[int], Awaitable[float | None]]
"""Given a rank, the share of time for which its devices have lately been at work."""


class WatchedRank:
    def __init__(self, rank: int, pid: int) -> None:
        self.pid, self.threads = pid, footprint.Threads(pid)
        self.samples = Samples(rank)
        """With all that is remembered of its periods."""
        self.look_at, self.pause = 0.0, _FIRST_PAUSE_BETWEEN_LOOKS
        self.looking: asyncio.Task[None] | None = None

    def note(self, **facts: Any) -> None:
        self.samples = dataclasses.replace(self.samples, **facts)


class SampleReporter:
    def __init__(
        self,
        world_size: int,
        spy: Spy,
        offset: Callable[[], float],
        tell: Callable[[tuple[Samples, ...], tuple[Tensors, ...]], None],
    ) -> None:
        """`offset` turns this node's clock into the coordinator's."""
        self.pause = max(_FOR_THE_OTHER_RANKS, world_size / _RANKS_A_SECOND)
        self.spy, self.offset, self.tell = spy, offset, tell
        self.device_busy: DeviceBusy | None = None
        """Set if the ranks have devices."""
        self.machine = footprint.Machine()
        self.ranks: dict[int, WatchedRank] = {}
        self.untold: dict[int, Samples] = {}
        self.tensors: list[Tensors] = []
        self.timer: asyncio.TimerHandle | None = None
        self.is_ending = False

    def hear_period(self, rank: int, pid: int, message: dict[str, Any]) -> None:
        if rank not in self.ranks or self.ranks[rank].pid != pid:
            self.ranks[rank] = WatchedRank(rank, pid)
        own, offset = self.ranks[rank], self.offset()
        self.machine.refresh(each.pid for each in self.ranks.values())
        family = self.machine.descendants(pid)
        period = self._period(own, message["period"], family)
        loaders = _named(family, (message["workers"] or {}).get("name"))
        own.note(**{key: message[key] for key in ("steps", "steps_are_calls", "is_alone")})
        own.note(worker_count=len(loaders), cores=self.machine.cores, room=self.machine.room)
        own.note(is_on_a_device=self.device_busy is not None)
        if loaders:
            own.note(had_workers_at=period.end)
        if message["data_line"]:
            own.note(data_line=Location(*message["data_line"]))
        self._look_closer(own, period, loaders, message["workers"])
        news = dataclasses.replace(
            own.samples,
            periods=(period,),
            pauses=tuple(Pause(start + offset, end + offset) for start, end in message["pauses"]),
            works=tuple(records.load(Work, each) for each in message["works"]),
        )
        own.samples = history.extended(own.samples, news)
        self.untold[rank] = history.extended(self.untold.get(rank), news)
        self._flush_soon()

    def _period(
        self, own: WatchedRank, said: dict[str, Any], family: list[psutil.Process]
    ) -> Period:
        seconds, delay, runnable = said["end"] - said["start"], own.threads.delay(), 0.0
        if delay >= _CROWDED * seconds:
            runnable, threads = own.threads.demand(seconds)
            own.note(threads=threads)
        else:
            own.threads.skip_demand()
        said = said | {"delay": delay, "runnable": runnable}
        said |= {edge: said[edge] + self.offset() for edge in ("start", "end")}
        return Period(
            **{name: round(value, 4) for name, value in said.items()},
            memory=footprint.memory(own.pid),
            workers_memory=sum(footprint.memory(each.pid) for each in family),
        )

    def _look_closer(
        self, own: WatchedRank, period: Period, loaders: list[int], workers_are: dict[str, str]
    ) -> None:
        """In the background, and ever less often."""
        now = time.monotonic()
        waits = period.data >= _WORTH_ASKING_THE_DEVICE * (period.end - period.start)
        looks_at_a_worker = bool(loaders) and now >= own.look_at
        if self.is_ending or own.looking or not (looks_at_a_worker or (waits and self.device_busy)):
            return

        async def look() -> None:
            if waits and self.device_busy:
                busy, before = await self.device_busy(own.samples.rank), own.samples.device_busy
                if busy is not None:  # one reading may cover a fraction of a second
                    own.note(device_busy=busy if before is None else (busy + 3 * before) / 4)
            if looks_at_a_worker:
                own.look_at = now + own.pause
                own.pause = min(2 * own.pause, _LONGEST_PAUSE_BETWEEN_LOOKS)
                when = now + self.offset()
                own.note(
                    workers=await workers.look_at(self.spy, loaders[0], workers_are["work"], when)
                )
            own.looking = None

        own.looking = asyncio.create_task(look())

    def hear_tensors(self, rank: int, message: dict[str, Any]) -> None:
        with swallow(TypeError, ValueError):
            json.dumps(message, allow_nan=False)  # which no other node would accept
            if "damage" in message:
                message["damage"]["time"] = time.monotonic() + self.offset()
            self.tensors.append(records.load(Tensors, message | {"rank": rank}))
            self._flush_soon()

    def lately(self, rank: int) -> StepTime | None:
        if not (own := self.ranks.get(rank)):
            return None
        return step_time.of(
            [dataclasses.replace(own.samples, periods=own.samples.periods[-_LATELY:])]
        )

    def _flush_soon(self) -> None:
        self.timer = self.timer or asyncio.get_running_loop().call_later(self.pause, self.flush)

    def flush(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.tell(tuple(self.untold.values()), tuple(self.tensors))
        self.timer, self.untold, self.tensors = None, {}, []

    async def stop_looking(self) -> None:
        self.is_ending = True
        tasks = [each.looking for each in self.ranks.values() if each.looking]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _named(processes: list[psutil.Process], name: str | None) -> list[int]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() == name:
                found.append(process.pid)
    return found
