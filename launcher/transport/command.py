"""The protocol through a route's command, such as ssh's, whose other end is the node's relay."""

import contextlib
import os
import resource
import select
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Iterator

from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model.job import Route
from launcher.model.records import Garbled
from launcher.transport.link import HungUp, Link
from launcher.worker.debug import swallow

_MOST_AT_ONCE = 1 << 20
_LONGEST_COMPLAINT = 4000
_TO_END_BY_ITSELF = 1


class Lines:
    """Cuts a stream of bytes into lines."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        end = data.rfind(b"\n") + 1
        if not end:
            self.unfinished += data
            if len(self.unfinished) > p.LINE_LIMIT:
                self.unfinished.clear()
            return []
        whole, self.unfinished = bytes(self.unfinished) + data[:end], bytearray(data[end:])
        return whole.split(b"\n")[:-1]


def make_room_for(links: int) -> None:
    """Raise this process's limit on open files, if so many links need that."""
    needed, (soft, hard) = 3 * links + 128, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise LaunchError(
            f"following {links} nodes takes {needed} open files, and the hard limit here is "
            f"{hard}. Raise it (`ulimit -Hn`)."
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


class CommandLink(Link):
    def __init__(self, route: Route) -> None:
        """Raises OSError."""
        self.process = subprocess.Popen(
            route.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the job, which has to be told of it
        )
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.pipes = self.process.stdin, self.process.stdout, self.process.stderr
        self.input, self.output, self.errors = (pipe.fileno() for pipe in self.pipes)
        self.readable = {self.output, self.errors}
        for pipe in self.pipes:
            os.set_blocking(pipe.fileno(), False)
        self.unsent: deque[memoryview] = deque()
        self.lines, self.complaint = Lines(), b""
        self.closed_at: float | None = None
        self._send_bytes(os.fsencode(route.input))

    def send(self, message: p.ToNode) -> None:
        self._send_bytes(p.TO_NODE.encode(message))

    def _send_bytes(self, data: bytes) -> None:
        self.unsent.append(memoryview(data))
        self._write()

    def _write(self) -> None:
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][os.write(self.input, self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # it reads no more, and what it has written says why
            self.unsent.clear()
        self.is_busy_sending = bool(self.unsent)

    def _read(self, descriptor: int) -> bytes:
        data = b""
        with contextlib.suppress(BlockingIOError):
            while descriptor in self.readable and len(data) < _MOST_AT_ONCE:
                if not (more := os.read(descriptor, _MOST_AT_ONCE)):
                    self.readable.remove(descriptor)
                data += more
        return data

    def receive(self) -> Iterator[p.FromNode | HungUp]:
        self._write()
        # Asked first, so that all that it wrote is read below. Its pipes may stay open in a
        # process that it has left behind, such as a ControlMaster.
        code = self.process.poll()
        data = self._read(self.output)
        self.complaint = (self.complaint + self._read(self.errors))[-_LONGEST_COMPLAINT:]
        for line in self.lines.feed(data):
            try:
                message = p.FROM_NODE.decode(line)
            except Garbled:  # what a login prints, for instance
                continue
            if isinstance(message, p.NeedsAgent):
                from launcher.shipping.agent import archive

                self._send_bytes(b"%d\n%s" % (len(archive()), archive()))
            yield message
        if code is not None and not data:
            complaint = self.complaint.decode(errors="replace").strip()
            yield HungUp(complaint or f"exit code {code}", is_orderly=code == 0)

    def descriptors(self) -> Iterator[tuple[int, int]]:
        for descriptor in self.readable:
            yield descriptor, select.POLLIN
        if self.unsent:
            yield self.input, select.POLLOUT

    def close(self) -> None:
        """The command then ends by itself, or else by `end_all`."""
        if self.closed_at is None:
            self._write()
            self.closed_at = time.monotonic()
            self.readable.clear()
            self.unsent.clear()
            for pipe in self.pipes:
                with swallow(OSError):
                    pipe.close()


def end_all(links: Iterable[CommandLink], wait: bool) -> list[CommandLink]:
    """End the commands of closed links, once they have had a moment to pass on our last words.
    Returns those that are left, which is none if we `wait`."""
    left = []
    for link in links:
        assert link.closed_at is not None
        patience = link.closed_at + _TO_END_BY_ITSELF - time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            link.process.wait(max(0, patience) if wait else 0)
        if link.process.returncode is None and (wait or patience <= 0):
            with swallow(OSError):
                os.killpg(link.process.pid, signal.SIGKILL)
            link.process.wait()
        elif link.process.returncode is None:
            left.append(link)
    return left
