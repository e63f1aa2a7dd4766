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

_MAX_BACKLOG = 2 * MAX_QUERY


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
            self.connections[fd] = _Connection(fd, self.unsent)
            self.poller.register(fd, READ)

    def _serve(self) -> None:
        # Each step is taken for all connections before the next: Python code runs several times
        # slower when system calls in between keep emptying the processor's caches.
        for _ in range(32):  # rounds, before the agent's other work has its turn
            if not (ready := self.poller.poll(0, 256)):
                return
            self._answer(self._read(ready))
            self._write()

    def _read(self, ready: list[tuple[int, int]]) -> list[tuple["_Connection", bytes]]:
        received = []
        for fd, events in ready:
            if not (connection := self.connections.get(fd)):
                self._accept()
                continue
            if events & WRITE:
                self.unsent.append(connection)
            try:
                # Most queries are short, and Python allocates fewer than 512 bytes much faster.
                data = os.read(fd, 65536 if connection.buffer else 448)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data:
                self._drop(connection)
            elif connection.spoke or not (self.other and data.startswith(b"{")):
                connection.spoke = True
                received.append((connection, data))
            else:
                self._forget(connection)
                self.other(socket.socket(fileno=fd), data)
        return received

    def _answer(self, received: list[tuple["_Connection", bytes]]) -> None:
        handlers = self.keys.handlers
        for connection, data in received:
            try:
                for query, arguments in connection.feed(data):
                    if reply := handlers[query](connection, *arguments):
                        connection.send(reply)
                        if len(connection.backlog) > _MAX_BACKLOG:
                            raise ProtocolError("it asks, and does not read the answers")
            except (ProtocolError, ValueError):
                self._write()  # what it asked before is still answered
                self._drop(connection)

    def _write(self) -> None:
        for connection in self.unsent:
            if not (backlog := connection.backlog):
                continue
            try:
                sent = os.write(connection.fd, backlog)
            except BlockingIOError:
                sent = 0
            except OSError:
                sent = len(backlog)  # the client is gone, which `_read` is about to see
            if blocked := sent < len(backlog):
                del connection.mutable_backlog()[:sent]
            else:
                connection.backlog = b""
            if blocked != connection.blocked:
                connection.blocked = blocked
                self.poller.modify(connection.fd, READ | WRITE if blocked else READ)
        self.unsent.clear()

    def _forget(self, connection: "_Connection") -> None:
        connection.backlog = b""  # its descriptor may be another's by the next `_write`
        self.keys.forget(connection)
        self.poller.unregister(connection.fd)
        del self.connections[connection.fd]

    def _drop(self, connection: "_Connection") -> None:
        self._forget(connection)
        os.close(connection.fd)

    def reset(self) -> None:
        """Start again with no keys and no clients."""
        for connection in [each for each in self.connections.values() if each.spoke]:
            self._drop(connection)
        self.keys = KeySpace()

    def close(self) -> None:
        for connection in list(self.connections.values()):
            self._drop(connection)
        self.loop.remove_reader(self.poller.fileno())
        self.poller.close()
        self.listener.close()


class _Connection(Parser):
    __slots__ = ("backlog", "blocked", "fd", "spoke", "unsent")

    def __init__(self, fd: int, unsent: list["_Connection"]) -> None:
        super().__init__()
        self.fd, self.unsent = fd, unsent
        self.backlog: bytes | bytearray = b""
        self.spoke = self.blocked = False

    def send(self, data: bytes) -> None:
        if self.backlog:
            self.mutable_backlog().extend(data)
        else:
            self.backlog = data
            self.unsent.append(self)

    def mutable_backlog(self) -> bytearray:
        """Made on demand, so that the usual lone reply is never copied."""
        if not isinstance(self.backlog, bytearray):
            self.backlog = bytearray(self.backlog)
        return self.backlog
