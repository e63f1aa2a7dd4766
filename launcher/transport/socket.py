"""The protocol between an agent and the process on the same machine that has started it.

It needs no disk, so a job stays in hand when its run directory freezes. Requests go down a pipe.
What the agent says goes into a spool, which never fills up and never holds the agent up. A socket
passes that spool and those of the logs as descriptors, and wakes the reader.
"""

import contextlib
import json
import os
import select
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from launcher.model import protocol as p
from launcher.model.events import Event, Notice
from launcher.model.records import Garbled
from launcher.runs import spool
from launcher.runs.directory import RunDir
from launcher.runs.feed import Feed, Growth
from launcher.transport.link import Link
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file

_MESSAGES, _WAKE, _RELEASE = b"messages", b"wake", b"release "
_LOG = b"log "


class AgentEnd:
    def __init__(self, news: int) -> None:
        self.news = socket.socket(fileno=news)
        self.news.setblocking(False)  # a guard that is stopped must not stop us
        self.messages = memory_file("launch-events")
        self._pass(_MESSAGES, [self.messages])

    def _pass(self, what: bytes, descriptors: Sequence[int] = ()) -> None:
        with swallow(OSError):
            socket.send_fds(self.news, [what], descriptors)

    def send(self, message: p.FromNode) -> None:
        spool.append(self.messages, p.FROM_NODE.encode(message))
        if isinstance(message, p.Answer):
            self._pass(_WAKE)

    def share_log(self, name: str, log: int, source: int | None) -> None:
        """`name` is its path in the run directory, `log` its spool, and `source` what fills it."""
        self._pass(_LOG + name.encode(), [log] if source is None else [log, source])

    def release_logs(self, folder: str) -> None:
        """The logs in that folder of the run directory are complete."""
        self._pass(_RELEASE + folder.encode())


@dataclass
class SharedLog:
    spool: int
    source: int | None
    """The rank's pipe or terminal, until the log is complete."""
    is_complete: bool = False


class SocketLink(Link, Feed):
    """As a feed, it reads the files only for what a spool no longer has. Any thread may do that."""

    def __init__(
        self,
        run: RunDir,
        requests: IO[bytes],
        news: socket.socket,
        relay: socket.socket | None = None,
        most: int = 1 << 20,
    ) -> None:
        """`relay` gets a copy of the news. No more than `most` logs are held open."""
        Feed.__init__(self, run)
        self.requests, self.news, self.relay, self.most = requests, news, relay, most
        for sock in filter(None, (news, relay)):
            sock.setblocking(False)
        self.lock = threading.RLock()
        self.messages: int | None = None
        self.logs: dict[str, SharedLog] = {}
        self.received = 0
        self.has_hung_up = False

    def send_first(self, order: dict[str, object]) -> None:
        """The line that gives the other end its job."""
        with swallow(OSError, ValueError):
            self.requests.write(json.dumps(order).encode() + b"\n")
            self.requests.flush()
            os.set_blocking(self.requests.fileno(), False)

    def send(self, message: p.ToNode) -> None:
        """A signal handler may call this."""
        with swallow(OSError, ValueError):
            os.write(self.requests.fileno(), p.TO_NODE.encode(message))

    def receive(self) -> Iterator[p.FromNode]:
        with self.lock:
            found, self.received = self._messages_from(self.received)
        for message in found:
            if isinstance(message, p.Moved):
                self.run = RunDir(message.path)
            yield message

    def descriptors(self) -> list[tuple[int, int]]:
        return [] if self.has_hung_up else [(self.news.fileno(), select.POLLIN)]

    def speak_for_the_agent(self, message: p.FromNode) -> None:
        """For its guard, once it has died."""
        if self.messages is not None:
            spool.append(self.messages, b"\n" + p.FROM_NODE.encode(message))

    def _messages_from(self, offset: int) -> tuple[list[p.FromNode], int]:
        self._take_descriptors()
        if self.messages is None:
            return [], offset
        data = os.pread(self.messages, spool.size(self.messages) - offset, offset)
        whole, found = data[: data.rfind(b"\n") + 1], []
        for line in filter(None, whole.splitlines()):
            with swallow(Garbled):  # the agent was killed in the middle of it
                found.append(p.FROM_NODE.decode(line))
        self._take_descriptors()  # so that we have the logs of each attempt among those messages
        return found, offset + len(whole)

    def _take_descriptors(self) -> None:
        with swallow(OSError), contextlib.suppress(BlockingIOError):
            while (received := socket.recv_fds(self.news, 8192, 2))[0]:
                self._take(received[0], received[1])
            self.has_hung_up = True

    def _take(self, what: bytes, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if self.relay:
            with swallow(OSError):
                socket.send_fds(self.relay, [what], descriptors[:1])
        if what == _MESSAGES and descriptors:
            self.messages = descriptors.pop()
        elif what.startswith(_LOG) and descriptors and len(self.logs) < self.most:
            log = SharedLog(descriptors.pop(0), descriptors.pop() if descriptors else None)
            self.logs[what.removeprefix(_LOG).decode()] = log
        elif what.startswith(_RELEASE):
            self._release(what.removeprefix(_RELEASE).decode())
        for descriptor in descriptors:
            os.close(descriptor)

    def _release(self, folder: str) -> None:
        """A console that is a whole attempt behind has to make do with the files."""
        for name, log in list(self.logs.items()):
            if log.is_complete:
                self._forget(name)
            elif name.startswith(f"{folder}/"):
                if log.source is not None:
                    os.close(log.source)
                log.source, log.is_complete = None, True

    def _forget(self, name: str) -> None:
        log = self.logs.pop(name)
        for descriptor in (log.spool, log.source):
            if descriptor is not None:
                os.close(descriptor)

    # As a feed.

    def events(self, offset: int) -> tuple[list[Event], int]:
        """What the agent says to this console alone is among them, as notices without a time."""
        with self.lock:
            messages, offset = self._messages_from(offset)
        found: list[Event] = []
        for message in messages:
            if isinstance(message, p.Events):
                found += message.events
            elif isinstance(message, p.Said):
                found.append(Notice(message=message.text))
        return found, offset

    def look(self, log: str) -> Growth:
        with self.lock:
            if log in self.logs:
                status = os.fstat(self.logs[log].spool)
                return Growth(status.st_size, status.st_mtime_ns)
        return super().look(log)

    def read(self, log: str, offset: int, most: int) -> bytes:
        with self.lock:
            if log in self.logs and (data := spool.read(self.logs[log].spool, offset, most)):
                return data
        return super().read(log, offset, most)

    def resumes_at(self, log: str) -> int:
        with self.lock:
            if log in self.logs:
                return spool.start(self.logs[log].spool)
        return super().resumes_at(log)

    def finished_with(self, log: str) -> bool:
        with self.lock:
            if log in self.logs and self.logs[log].is_complete:
                self._forget(log)
        return True

    def close(self) -> None:
        with self.lock:
            for name in list(self.logs):
                self._forget(name)
            if self.messages is not None:
                os.close(self.messages)
            self.messages = None
            self.news.close()
            self.has_hung_up = True
            with swallow(OSError):
                self.requests.close()
