"""Read a rank's stacks from outside with py-spy: its native frames, and its child processes'."""

import asyncio
import dataclasses
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

from launcher.diagnosis import pytext
from launcher.model.evidence import Frame, RankEvidence, Thread
from launcher.node.ranks import tree
from launcher.node.ranks.aside import in_a_process
from launcher.node.ranks.children import Children
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file

_PATIENCE = 10
_AT_ONCE = 4
_MOST_CHILDREN = 32
_MOST_NATIVE_FRAMES = 12
_SAMPLES_A_SECOND = 47
_RAW_FRAME = re.compile(r"(\S+) \((.*?)(?::(\d+))?\)(?:;|$)")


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
        printed = await self._run(["dump", "--json", how, "--pid", str(pid)], _PATIENCE)
        try:
            return list(json.loads(printed))
        except ValueError:
            raise CannotRead("py-spy's answer cannot be read") from None

    async def stack(self, pid: int) -> tuple[Frame, ...]:
        """That of the main thread, if it can be read."""
        with swallow(CannotRead, psutil.Error):
            threads = await self._threads(psutil.Process(pid), native=False)
            return threads[0].stack if threads else ()
        return ()

    async def profile(self, pid: int, seconds: float) -> dict[str, int]:
        """See `Profile.stacks`. The process is never suspended for it."""
        how = ["--nonblocking", "--idle", "--threads", "--full-filenames", "--format=raw"]
        when = [f"--rate={_SAMPLES_A_SECOND}", f"--duration={math.ceil(seconds)}"]
        with open(memory_file("profile"), errors="replace") as file:
            target = f"--output=/proc/{os.getpid()}/fd/{file.fileno()}"
            await self._run(["record", *how, *when, target, f"--pid={pid}"], seconds + _PATIENCE)
            return _main_thread(file, pid)

    async def _run(self, words: list[str], patience: float) -> bytes:
        from launcher.shipping.agent import py_spy

        if not (program := py_spy()):
            raise CannotRead("py-spy is not installed")
        try:
            done = await in_a_process(self.children, [program, *words], {}, "/", patience)
        except OSError as error:
            raise CannotRead(f"py-spy could not be started: {error.strerror}") from None
        if done.code == 0:
            return done.out
        if done.code is None:
            raise CannotRead(f"py-spy gave no answer in {patience:g} s")
        reason = done.err.decode(errors="replace").strip()
        if "permission denied" in reason.lower() or "not permitted" in reason:
            raise CannotRead("ptrace is refused (see kernel.yama.ptrace_scope, and SYS_PTRACE)")
        raise CannotRead(f"py-spy failed: {reason.partition(os.linesep)[0] or done.code}")


def _main_thread(lines: Iterable[str], pid: int) -> dict[str, int]:
    """From lines like `thread (12): MainThread;main (a.py:3);step (a.py:9) 57`."""
    threads: dict[str, Counter[str]] = defaultdict(Counter)
    for line in lines:
        stack, _, count = line.rstrip().rpartition(" ")
        thread, _, frames = stack.partition(";")
        places = [(file, int(n or 0), name) for name, file, n in _RAW_FRAME.findall(frames)]
        text = "\n".join(f"{f.function} ({f.file}:{f.line})" for f in pytext.described(places))
        if text and count.isdecimal():
            threads[thread][text] += int(count)
    # Without suspending a process, py-spy may learn neither a thread's id nor its name.
    names = (f"({pid})", "MainThread")
    main = [name for name in threads if any(each in name for each in names)] or [
        name for name in threads if any(stack.startswith("<module>") for stack in threads[name])
    ]
    return dict(threads[main[0]]) if main else {}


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
