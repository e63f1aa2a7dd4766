"""Read a rank's stacks from outside with py-spy: its native frames, and its child processes'."""

import asyncio
import dataclasses
import json
import os
import signal
from collections.abc import Sequence
from typing import Any

import psutil

from launcher.agent import tree
from launcher.agent.children import Children
from launcher.diagnosis import pytext
from launcher.model.evidence import Frame, RankEvidence, Thread
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file

_PATIENCE = 10
_AT_ONCE = 4
_MOST_CHILDREN = 32
_MOST_NATIVE_FRAMES = 12


class CannotRead(Exception):
    """Says why, in words that follow "because"."""


class Spy:
    def __init__(self, children: Children) -> None:
        self.children = children
        self.room = asyncio.Semaphore(_AT_ONCE)

    async def inspect(
        self, rank: RankEvidence, process: psutil.Process, native: bool
    ) -> RankEvidence:
        """Add what can be seen of `process`, which is that rank. Reading native frames suspends it
        for a moment; nothing else does."""
        started = self._children(process)
        found = await asyncio.gather(
            self._threads(process, native and not rank.stopped),
            *(self._threads(child, native=False) for child in started),
            return_exceptions=True,
        )
        for each in found:
            if isinstance(each, BaseException) and not isinstance(each, CannotRead):
                raise each
        own, *theirs = found
        if isinstance(own, BaseException):
            rank = dataclasses.replace(rank, unseen=str(own))
        else:
            rank = _with_own(rank, own)
        processes = [
            Thread(f"process {child.pid}", _own_part(threads[0].stack), child.pid)
            for child, threads in zip(started, theirs, strict=True)
            if isinstance(threads, list) and threads
        ]
        return dataclasses.replace(rank, threads=(*rank.threads, *processes))

    def _children(self, process: psutil.Process) -> list[psutil.Process]:
        with swallow(psutil.Error):
            return list(filter(tree.is_python, process.children(recursive=True)))[-_MOST_CHILDREN:]
        return []

    async def _threads(self, process: psutil.Process, native: bool) -> list[Thread]:
        """The main thread comes first."""
        async with self.room:
            try:
                traces = await self._dump(process.pid, "--native" if native else "--nonblocking")
            except CannotRead:
                # Unwinding can fail, and so can a look at a stack that is changing.
                traces = await self._dump(process.pid, "--nonblocking")
        traces.reverse()  # into the order in which they were started
        traces.sort(key=lambda trace: trace["os_thread_id"] != process.pid)
        threads = [
            Thread(trace["thread_name"] or "", _stack(trace["frames"]), holds_gil=trace["owns_gil"])
            for trace in traces
        ]
        return [thread for thread in threads if thread.stack]

    async def _dump(self, pid: int, how: str) -> list[dict[str, Any]]:
        from launcher.shipping.agent import py_spy

        if not (program := py_spy()):
            raise CannotRead("py-spy is not installed")
        with open(memory_file("spy"), "rb") as out, open(memory_file("spy"), "rb") as err:
            words = [program, "dump", "--json", how, "--pid", str(pid)]
            code = await self._run(words, (out.fileno(), err.fileno()))
            printed, complaint = (os.pread(each.fileno(), 1 << 26, 0) for each in (out, err))
        if code == 0:
            with swallow(ValueError):
                return list(json.loads(printed))
        reason = complaint.decode(errors="replace").strip()
        if "permission denied" in reason.lower() or "not permitted" in reason:
            raise CannotRead("ptrace is refused (see kernel.yama.ptrace_scope, and SYS_PTRACE)")
        raise CannotRead(f"py-spy failed: {reason.partition(os.linesep)[0] or code}")

    async def _run(self, words: list[str], output: tuple[int, int]) -> int:
        ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        try:
            pid = self.children.spawn(words, {}, "/", output)
        except OSError as error:
            raise CannotRead(f"py-spy could not be started: {error.strerror}") from None
        spy = psutil.Process(pid)
        self.children.watch(pid, ended.set_result)
        try:
            await asyncio.wait([ended], timeout=_PATIENCE)
        finally:
            if not ended.done():
                tree.send([spy], signal.SIGKILL)  # which also lets its target go on
        if not ended.done():
            raise CannotRead(f"py-spy gave no answer in {_PATIENCE} s")
        return ended.result()


def _stack(frames: Sequence[dict[str, Any]]) -> tuple[Frame, ...]:
    """The Python frames, followed by the native ones that the last of them has called."""
    python = [index for index, frame in enumerate(frames) if not frame["module"]]
    places = [(frames[i]["filename"], frames[i]["line"], frames[i]["name"]) for i in python[:100]]
    if not (stack := pytext.described(reversed(places))):  # our own thread in the rank, say
        return ()
    native = [
        Frame("", 0, _without_templates(frame["name"]), user=False, library=library)
        for frame in frames[: python[0]][:_MOST_NATIVE_FRAMES]
        if not (library := os.path.basename(frame["module"])).startswith("libpython")
    ]
    return (*stack, *reversed(native))


def _without_templates(function: str) -> str:
    return function.partition("<")[0][:120]


def _own_part(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A forked process still has the frames of its parent, below its own."""
    starts = [
        i for i, frame in enumerate(stack) if frame.file.endswith("multiprocessing/process.py")
    ]
    return stack[starts[-1] :] if starts else stack


def _with_own(rank: RankEvidence, seen: list[Thread]) -> RankEvidence:
    if not seen:
        return rank
    main, *others = seen
    if not rank.stack or not rank.responsive:
        dead = [thread for thread in rank.threads if thread.error]
        return dataclasses.replace(rank, stack=main.stack, threads=(*others, *dead))
    # A rank knows better which of its frames are the user's, and who holds the GIL changes.
    named = {thread.name: thread.stack for thread in others}
    threads = tuple(
        dataclasses.replace(each, stack=_with_native(each.stack, named.get(each.name, ())))
        for each in rank.threads
    )
    return dataclasses.replace(rank, stack=_with_native(rank.stack, main.stack), threads=threads)


def _with_native(stack: tuple[Frame, ...], seen: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Unless the thread has moved on between the two looks."""
    python = [(frame.file, frame.line) for frame in seen if not frame.library]
    if stack and python[-1:] == [(stack[-1].file, stack[-1].line)]:
        return (*stack, *(frame for frame in seen if frame.library))
    return stack
