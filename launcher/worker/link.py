"""A rank's connection to its agent, and the thread that answers it."""

from __future__ import annotations

import _socket
import _thread
import faulthandler
import json
import os
import signal
import struct
import sys
from collections.abc import Callable
from select import POLLIN, poll

from .calls import CallLog
from .debug import swallow
from .descriptor import Descriptor
from .kernel import let_read_our_stacks, memory_file, send_all
from .threads import hide_from_tracers

# Real-time, so that it is none of the signals that scripts and schedulers use.
STACK_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 11
ASK_PULSE, ASK_SNAPSHOT, ASK_DUMP, ASK_DUMP_FOR_THE_USER = b"p", b"s", b"d", b"u"
ASK_PACE, ASK_PERIODS, ASK_GLANCE = b"a", b"t", b"g"
END_INPUT = b"e"


class Link:
    def __init__(self, answer: Callable[[bytes], None], idle: Callable[[], float | None]) -> None:
        """In a thread of ours, `answer` is called with each of the agent's requests, and `idle` in
        between. That returns the seconds until it wants to be called again, if it does."""
        self.calls = CallLog()
        self.lock = _thread.RLock()
        self._answer, self._idle = answer, idle
        self._socket: Descriptor | None = None
        self._stacks: Descriptor | None = None
        self._signal_is_ours = True
        self._address = self._folder = ""
        self._agent = 0

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def connect(self) -> None:
        self._address = f"\0{os.environ['LAUNCH_AGENT']}"
        self._folder = os.environ["LAUNCH_LOG_DIR"]
        self._open()

    def _open(self) -> Descriptor:
        sock = _socket.socket(_socket.AF_UNIX)
        calls = self.calls.share()
        try:
            sock.settimeout(None)
            sock.connect(self._address)
            credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            self._agent = struct.unpack("3i", credentials)[0]
            let_read_our_stacks(self._agent)
            stacks = self._print_stacks_on_signal()
            hello: dict[str, object] = {
                "type": "hello",
                "folder": self._folder,
                "stacks_fd": stacks,
            }
            hello |= {"python": sys.version.split()[0], "path": [*map(str, sys.path)]}
            files = [calls] if stacks is None else [calls, stacks]
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(files)}i", *files)
            sock.sendmsg([json.dumps(hello).encode() + b"\n"], [rights])
            self._socket = Descriptor(sock.detach())
        finally:
            sock.close()
            os.close(calls)
        # Not a threading.Thread, which the script would see. It starts with every signal blocked,
        # or the kernel could hand it one that should have interrupted the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, (self._socket,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._socket

    def _print_stacks_on_signal(self) -> int | None:
        """Let the agent get stacks even while the GIL is held. Returns the file that they go to."""
        if not self._signal_is_ours:
            return None
        if self._stacks is None or not self._stacks.is_ours():
            self._stacks = Descriptor(memory_file("launch-stacks"))
        faulthandler.register(STACK_SIGNAL, self._stacks.number)
        return self._stacks.number

    def before_handler_is_set(self, number: object = None, *handler: object) -> None:
        """The agent must not send the stack signal to a handler of the program's. It also has to
        know of one for TERM, after which an exit with 0 may be no success."""
        if number == signal.SIGTERM and handler and callable(handler[0]):
            self.send("catches_term")
        if number == STACK_SIGNAL:
            self._signal_is_ours = False
            self.send("signal_taken")

    def send(self, kind: str, **fields: object) -> None:
        with self.lock, swallow(OSError):
            if self._socket is not None:
                sock = self._socket if self._socket.is_ours() else self._open()
                send_all(sock.number, json.dumps({"type": kind, **fields}).encode() + b"\n")

    def _serve(self, sock: Descriptor) -> None:
        hide_from_tracers()
        requests = poll()
        requests.register(sock.number, POLLIN)
        with swallow(OSError):
            while sock.is_ours():
                pause = self._idle()
                if pause is not None and not (requests.poll(pause * 1000) and sock.is_ours()):
                    continue
                if not (request := os.read(sock.number, 1)):
                    break
                with swallow(Exception):  # observing never fails the job
                    self._answer(request)
        if sock is self._socket and not sock.is_ours():
            self.send("reconnected")

    def disown(self) -> None:
        """In a forked child, which does not speak for the rank."""
        self.lock = _thread.RLock()
        if self._agent:
            let_read_our_stacks(self._agent)
        if self._socket is not None:
            self._socket.close()
            self._socket = None
            self.calls.forget()
