"""End an attempt's processes on one node: the ranks first, then whatever they left."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

import psutil

from launcher.model.messages import Notice
from launcher.node.ranks import tree
from launcher.node.ranks.children import Children
from launcher.node.ranks.rank import Rank
from launcher.worker.debug import swallow
from launcher.worker.ranges import named

_WORTH_SAYING = 2  # how long we wait for a process before we say so
_TO_FLUSH = 0.5  # helpers such as `tee` end by themselves once their rank has
_STRAY_GRACE = 5
_LEAST_FOR_KILL, _MOST_FOR_KILL = 5, 60  # a driver may take long to free a device's memory


class Stopper:
    def __init__(
        self,
        ranks: Sequence[Rank],
        children: Children,
        processes: Callable[[], list[psutil.Process]],
        may_be_hurried: Callable[[Rank], bool],
        grace: float,
        tell: Callable[[Notice], None],
    ) -> None:
        """`processes` lists all that belong to the attempt. `may_be_hurried` says whether a rank
        that has raised can now be signalled. `grace` is timeouts.shutdown."""
        self.ranks, self.children, self.processes = ranks, children, processes
        self.may_be_hurried, self.grace, self.tell = may_be_hurried, grace, tell
        self.changed = asyncio.Event()
        self.signalled: list[psutil.Process] = []
        self.cancelled = self.kill_now = False

    def cancel(self) -> None:
        """Someone wants the job to end, so background work is not waited for."""
        self.cancelled = True
        self.changed.set()

    def allow_only(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self.kill)

    def kill(self) -> None:
        self.kill_now = True
        self.changed.set()

    async def stop(self, number: int) -> None:
        deadline = time.monotonic() + self.grace
        finished = [rank for rank in self.ranks if rank.exit_code == 0 and not rank.has_raised]
        await self._stop_ranks(number, finished, deadline)
        if self._ranks_are_gone() and self.processes():
            await self._stop_strays(finished, deadline)
        await self._kill_the_rest()

    async def _stop_ranks(self, number: int, finished: list[Rank], deadline: float) -> None:
        """Their workers live on while they save. One that has raised is on its way out already,
        and a signal would cut its exit handlers short."""
        raised = [rank for rank in self.ranks if rank.has_raised]
        for rank in self.ranks:
            if rank not in raised and rank not in finished:
                self.signalled += rank.targets()
        tree.wake_and_send(self.signalled, number)

        def slow_to_exit() -> str:
            slow = [rank.plan.rank for rank in raised if rank.running]
            return f"the threads and exit handlers of {named(slow)}" if slow else ""

        def hurry_and_see_if_gone() -> bool:
            for rank in raised:
                if rank.process and rank.process not in self.signalled:
                    if self.may_be_hurried(rank):
                        self.signalled.append(rank.process)
                        tree.send([rank.process], number)
            return self._ranks_are_gone()

        await self._wait_and_say(hurry_and_see_if_gone, slow_to_exit, deadline)
        if slow := slow_to_exit():
            self._say_ended(slow)

    async def _stop_strays(self, finished: list[Rank], deadline: float) -> None:
        def background_work() -> str:
            work = [each for each in self.processes() if self._is_left_by(each, finished)]
            return "" if self.cancelled or not work else f"{_names(work)}, left by a finished rank"

        await self._wait_and_say(lambda: not background_work(), background_work, deadline)
        if work := background_work():
            self._say_ended(work)
            deadline += min(self.grace, _STRAY_GRACE)
        await self._until(lambda: not self.processes(), min(deadline, time.monotonic() + _TO_FLUSH))
        tree.wake_and_send(self.processes(), signal.SIGTERM)
        patience = min(deadline, time.monotonic() + _STRAY_GRACE)
        await self._until(lambda: not self.processes(), patience)

    def _is_left_by(self, process: psutil.Process, ranks: list[Rank]) -> bool:
        if len(ranks) == len(self.ranks):
            return True
        with swallow(psutil.Error, OSError):
            session, folder = os.getsid(process.pid), process.environ().get("LAUNCH_LOG_DIR")
            return any(session == rank.pid or folder == str(rank.folder) for rank in ranks)
        return False

    async def _kill_the_rest(self) -> None:
        give_up = time.monotonic() + min(max(2 * self.grace, _LEAST_FOR_KILL), _MOST_FOR_KILL)
        while (left := self.processes()) or not self._ranks_are_gone():
            tree.send(left, signal.SIGKILL)
            if time.monotonic() > give_up:
                self.children.abandon(left)
                where = os.uname().nodename
                self.tell(Notice(f"on {where}, {_names(left)} is stuck in the kernel after KILL"))
                break
            await asyncio.sleep(0.01)

    def _ranks_are_gone(self) -> bool:
        self.children.reap()
        return not any(rank.running for rank in self.ranks) and not any(map(_lives, self.signalled))

    async def _wait_and_say(
        self, done: Callable[[], object], awaited: Callable[[], str], deadline: float
    ) -> None:
        await self._until(done, min(deadline, time.monotonic() + _WORTH_SAYING))
        if not self.kill_now and time.monotonic() < deadline and (what := awaited()):
            limit = f"timeouts.shutdown ({self.grace:g} s)"
            self.tell(Notice(f"waiting up to {limit} for {what}", in_report=False))
        await self._until(done, deadline)

    def _say_ended(self, what: str) -> None:
        if not self.kill_now:
            self.tell(Notice(f"timeouts.shutdown ({self.grace:g} s) cut short {what}"))

    async def _until(self, done: Callable[[], object], deadline: float) -> None:
        pause = 0.005
        while not done() and not self.kill_now and (left := deadline - time.monotonic()) > 0:
            self.changed.clear()
            pause = min(pause * 1.5, 0.1)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), min(pause, left))


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _names(processes: list[psutil.Process]) -> str:
    names = []
    for process in processes[:3]:
        with swallow(psutil.Error):
            names.append(f"{process.name()} (pid {process.pid})")
    if len(processes) > 3:
        names.append(f"{len(processes) - 3} more")
    return ", ".join(names)
