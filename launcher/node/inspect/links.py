"""The agent's end of the links to the observers inside ranks."""

import asyncio
import contextlib
import json
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from launcher.node.inspect.progress import Progress
from launcher.node.ranks import tree
from launcher.worker import calls
from launcher.worker.debug import swallow
from launcher.worker.link import (
    ASK_GLANCE,
    ASK_PACE,
    ASK_PERIODS,
    ASK_PULSE,
    ASK_SNAPSHOT,
    END_INPUT,
    STACK_SIGNAL,
)


class Link:
    def __init__(self, sock: socket.socket, on_hello: Callable[["Link", str], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.sock, self.on_hello = sock, on_hello
        self.on_message: Callable[[dict[str, Any]], None] = lambda message: None
        self.on_hang_up: Callable[[], None] = lambda: None
        peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = struct.unpack("3i", peer)
        self.process: psutil.Process | None = None
        self.fds: list[int] = []
        self.stacks_fd: int | None = None
        """The rank's own number for `fds[1]`; None once the program has taken the stack signal."""
        self.buffer = bytearray()
        self.open = True
        self.closed_at: float | None = None
        self.progress = Progress()
        self.is_inspected = False
        """Whether it may be we who have suspended its process."""
        self.has_nothing_to_save = False
        """After an uncaught exception: see `Rank.error_if_nothing_is_left_to_save`."""
        self.pulse: dict[str, Any] = {}
        self.snapshot: dict[str, Any] = {}
        self.calls_at_snapshot: list[int] = []
        self.unanswered = 0
        self.answered = asyncio.Event()
        self.glanced: asyncio.Future[dict[str, Any]] | None = None
        sock.setblocking(False)
        self.loop.add_reader(sock, self.read)

    def read(self) -> None:
        while self.open:
            try:
                data, fds, _, _ = socket.recv_fds(self.sock, 1 << 16, 2)
            except BlockingIOError:
                return
            except OSError:
                data, fds = b"", []
            self.fds += fds
            self.buffer += data
            lines: list[bytearray] = []
            if b"\n" in data:
                *lines, self.buffer = self.buffer.split(b"\n")
            for line in lines:
                with swallow(ValueError, KeyError, psutil.Error):
                    self._handle(json.loads(line))
            if not data:
                self._hang_up()

    def _handle(self, message: dict[str, Any]) -> None:
        if message["type"] == "hello":
            self.stacks_fd = message["stacks_fd"]
            self.on_hello(self, message["folder"])
            self.process = psutil.Process(self.pid)
        elif message["type"] == "signal_taken":
            self.stacks_fd = None
        elif message["type"] == "nothing_to_save":
            self.has_nothing_to_save = True
        elif message["type"] == "pulse":
            self.pulse, self.unanswered = message, 0
        elif message["type"] == "glance" and self.glanced:
            self.glanced.set_result(message)
            self.glanced = None
        elif message["type"] == "snapshot":
            self.snapshot, self.calls_at_snapshot = message, self.calls().ring
            if message.get("asked"):
                self.answered.set()
        self.on_message(message)

    def _ask(self, request: bytes) -> None:
        with swallow(OSError):
            self.sock.send(request)

    def tick(self, seconds: float) -> Progress:
        answers = self.unanswered == 0
        is_mute = not (answers or self.is_inspected)
        is_stopped = is_mute and self.process is not None and tree.is_stopped(self.process)
        self.progress.tick(seconds, self.pulse, self.calls(), answers, is_stopped)
        self.unanswered += 1
        if answers:
            self._ask(ASK_PULSE)
        return self.progress

    def start_sampling(self, with_pace: bool) -> None:
        self._ask(ASK_PACE if with_pace else ASK_PERIODS)

    def end_input(self) -> None:
        self._ask(END_INPUT)

    async def glance(self, patience: float) -> dict[str, Any] | None:
        if self.glanced is None:
            self.glanced = self.loop.create_future()
            self._ask(ASK_GLANCE)
        answer = self.glanced
        await asyncio.wait([answer], timeout=patience)
        return answer.result() if answer.done() else None

    def calls(self) -> calls.Reader:
        return calls.Reader(self.fds[0] if self.fds else None)

    async def refresh(self, dump: bytes | None, patience: float) -> str | None:
        """Get a new snapshot. If the observer cannot answer, returns faulthandler's dump."""
        if not self.open or not self.process or tree.is_stopped(self.process):
            return None
        self.answered.clear()
        self._ask(dump or ASK_SNAPSHOT)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.answered.wait(), patience)
            return None
        if not self.open or self.stacks_fd is None or len(self.fds) < 2:
            return ""
        with swallow(OSError):
            # If the program has closed that descriptor, the dump could land in a file of its own.
            theirs = os.stat(f"/proc/{self.pid}/fd/{self.stacks_fd}")
            if os.path.samestat(theirs, os.fstat(self.fds[1])):
                return await stacks_by_signal(self.process, self.fds[1])
        return ""

    def _hang_up(self) -> None:
        if self.open:
            self.open, self.closed_at = False, time.monotonic()
            self.loop.remove_reader(self.sock)
            self.sock.close()
            self.answered.set()
            self.on_hang_up()

    def close(self) -> None:
        """Release the log of calls too, which outlasts a hang-up. It may be repeated."""
        self._hang_up()
        while self.fds:
            os.close(self.fds.pop())


async def stacks_by_signal(process: psutil.Process, stacks: int) -> str:
    """Have faulthandler write a process's stacks to the file `stacks`, and return them."""
    if not tree.catches(process, STACK_SIGNAL) or tree.blocks(process, STACK_SIGNAL):
        return ""  # it would die of the signal, or get it from `sigwait`
    with open(os.dup(stacks), "rb", buffering=0) as file:  # the original may be closed meanwhile
        start = seen = os.fstat(file.fileno()).st_size
        tree.send([process], STACK_SIGNAL)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            before, seen = seen, os.fstat(file.fileno()).st_size
            if start < before == seen:
                break
        return os.pread(file.fileno(), seen - start, start).decode(errors="replace")


class LinkListener:
    """Accepts observers on an abstract Unix socket, from our own user only."""

    def __init__(self, name: str) -> None:
        self.takers: dict[str, Callable[[Link], None]] = {}
        """By the folder of each rank that may be running."""
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.setblocking(False)
        if sys.platform == "linux":
            self.sock.bind(f"\0{name}")
            self.sock.listen(4096)
            asyncio.get_running_loop().add_reader(self.sock, self.accept)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self.sock.accept()[0], self._hello)
                if link.uid == os.geteuid():
                    link.read()
                else:
                    link.close()

    def _hello(self, link: Link, folder: str) -> None:
        self.takers.get(os.path.normpath(folder), Link.close)(link)
