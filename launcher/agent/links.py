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

from launcher.agent import tree
from launcher.worker import calls
from launcher.worker.observer import STACK_SIGNAL


class Link:
    def __init__(self, sock: socket.socket, on_hello: Callable[["Link", str], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.sock, self.on_hello = sock, on_hello
        self.on_message: Callable[[dict[str, Any]], None] = lambda message: None
        peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = struct.unpack("3i", peer)
        self.process: psutil.Process | None = None
        self.fds: list[int] = []
        self.buffer = b""
        self.open = True
        self.pulse: dict[str, Any] = {}
        self.snapshot: dict[str, Any] = {}
        self.unanswered = 0
        self.answered = asyncio.Event()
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
            *lines, self.buffer = (self.buffer + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, psutil.Error):
                    self._handle(json.loads(line))
            if not data:
                self._hang_up()

    def _handle(self, message: dict[str, Any]) -> None:
        if message["type"] == "hello":
            self.on_hello(self, message["folder"])
            self.process = psutil.Process(self.pid)
        elif message["type"] == "pulse":
            self.pulse, self.unanswered = message, 0
        elif message["type"] == "snapshot":
            self.snapshot = message
            if message.get("asked"):
                self.answered.set()
        self.on_message(message)

    def _ask(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self.sock.send(request)

    def ask_pulse(self) -> None:
        self.unanswered += 1
        if self.unanswered == 1:
            self._ask(b"p")

    def memory(self) -> bytes:
        return os.pread(self.fds[0], calls.SLOTS * calls.SLOT_SIZE, 0) if self.fds else b""

    async def refresh(self, dump: bool, patience: float) -> str | None:
        """Get a new snapshot. If the observer cannot answer, returns faulthandler's dump."""
        if not self.open or not self.process or tree.is_stopped(self.process):
            return None
        self.answered.clear()
        self._ask(b"d" if dump else b"s")
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.answered.wait(), patience)
            return None
        # Only a process that still has our handler may be signalled: any other would die of it.
        if not self.open or len(self.fds) < 2 or not tree.catches(self.process, STACK_SIGNAL):
            return ""
        start = seen = os.fstat(self.fds[1]).st_size
        tree.send([self.process], STACK_SIGNAL)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            if not self.fds:
                return ""
            before, seen = seen, os.fstat(self.fds[1]).st_size
            if start < before == seen:
                break
        return os.pread(self.fds[1], seen - start, start).decode(errors="replace")

    def _hang_up(self) -> None:
        if self.open:
            self.open = False
            self.loop.remove_reader(self.sock)
            self.sock.close()
            self.answered.set()

    def close(self) -> None:
        self._hang_up()
        while self.fds:
            os.close(self.fds.pop())


class Switchboard:
    """Accepts observers on an abstract Unix socket, from our own user only."""

    def __init__(self, name: str) -> None:
        self.on_hello: Callable[[Link, str], None] = lambda link, folder: link.close()
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.setblocking(False)
        if sys.platform == "linux":
            self.sock.bind(f"\0{name}")
            self.sock.listen(4096)
            asyncio.get_running_loop().add_reader(self.sock, self.accept)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self.sock.accept()[0], lambda link, folder: self.on_hello(link, folder))
                if link.uid == os.geteuid():
                    link.read()
                else:
                    link.close()
