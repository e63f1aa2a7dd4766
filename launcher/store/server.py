"""Serve a key space on a listening socket, in an asyncio loop.

Bare descriptors in an epoll set of our own, because what asyncio, `selectors` and socket objects do
for each connection and each event costs more than serving a query, and thousands come at once.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable

from launcher.store.keyspace import KeySpace
from launcher.store.poller import READ, WRITE, make_poller
from launcher.store.protocol import MAX_QUERY, Parser, ProtocolError


class StoreServer:
    """A connection that opens with `{` is not torch's, and goes to `other` with what was read."""

    def __init__(
        self, listener: socket.socket, other: Callable[[socket.socket, bytes], None] | None = None
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener = listener
        self.other = other
        self.keys = KeySpace()
        self.connections: dict[int, _Connection] = {}
        self.unsent: list[_Connection] = []
        self.poller = make_poller()
        self.loop.add_reader(self.poller.fileno(), self._serve)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self._listen()

    def _listen(self) -> None:
        if self.listener.fileno() >= 0:
            self.poller.register(self.listener.fileno(), READ)

    def _accept(self) -> None:
        for _ in range(512):
            try:
                # What `accept` calls, before it makes a socket object.
                fd, _address = self.listener._accept()  # type: ignore[attr-defined]
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self.poller.unregister(self.listener.fileno())
                    self.loop.call_later(0.5, self._listen)
                return
            os.set_blocking(fd, False)
            self.connections[fd] = _Connection(self, fd)
            self.poller.register(fd, READ)

    def _serve(self) -> None:
        # Each step is taken for all connections before the next: Python code runs several times
        # slower when system calls in between keep emptying the processor's caches.
        for _ in range(32):  # rounds, before the agent's other work has its turn
            if not (ready := self.poller.poll(0, 64)):
                return
            received = []
            for fd, events in ready:
                if not (connection := self.connections.get(fd)):
                    self._accept()
                    continue
                if events & WRITE:
                    self.unsent.append(connection)
                if data := connection.read():
                    received.append((connection, data))
            for connection, data in received:
                connection.answer(data)
            for connection in self.unsent:
                connection.flush()
            self.unsent.clear()

    def reset(self) -> None:
        """Start again with no keys and no clients."""
        for connection in [each for each in self.connections.values() if each.spoke]:
            connection.close()
        self.keys = KeySpace()

    def close(self) -> None:
        for connection in list(self.connections.values()):
            connection.close()
        self.loop.remove_reader(self.poller.fileno())
        self.poller.close()
        self.listener.close()


class _Connection:
    __slots__ = ("backlog", "blocked", "fd", "parser", "server", "spoke")

    def __init__(self, server: StoreServer, fd: int) -> None:
        self.server, self.fd = server, fd
        self.parser = Parser()
        self.backlog = bytearray()
        self.spoke = self.blocked = False

    def read(self) -> bytes | None:
        try:
            # Most queries are short, and Python allocates fewer than 512 bytes much faster.
            if data := os.read(self.fd, 65536 if self.parser.buffer else 448):
                return data
        except BlockingIOError:
            return None
        except OSError:
            pass
        self.close()
        return None

    def answer(self, data: bytes) -> None:
        if not self.spoke:
            self.spoke = True
            if data.startswith(b"{") and self.server.other:
                self.detach()
                return self.server.other(socket.socket(fileno=self.fd), data)
        handlers = self.server.keys.handlers
        try:
            for query, arguments in self.parser.feed(data):
                if reply := handlers[query](self, *arguments):
                    self.send(reply)
                    if len(self.backlog) > 2 * MAX_QUERY:
                        raise ProtocolError("it asks, and does not read the answers")
        except (ProtocolError, ValueError):
            self.flush()
            self.close()

    def send(self, data: bytes) -> None:
        if not self.backlog:
            self.server.unsent.append(self)
        self.backlog += data

    def flush(self) -> None:
        if not self.backlog:
            return
        try:
            del self.backlog[: os.write(self.fd, self.backlog)]
        except BlockingIOError:
            pass
        except OSError:
            self.backlog.clear()  # the client is gone, which `read` is about to see
        if self.blocked != bool(self.backlog):
            self.blocked = not self.blocked
            self.server.poller.modify(self.fd, READ | WRITE * self.blocked)

    def detach(self) -> None:
        self.backlog.clear()
        self.server.keys.forget(self)
        self.server.poller.unregister(self.fd)
        del self.server.connections[self.fd]

    def close(self) -> None:
        self.detach()
        os.close(self.fd)
