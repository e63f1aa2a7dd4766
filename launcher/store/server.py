"""Serve a key space on a listening socket, in an asyncio loop.

Plain sockets in a selector of our own, because what asyncio does for each connection and each event
costs more than serving a query, and thousands of clients come at once.
"""

import asyncio
import errno
import selectors
import socket
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE

from launcher.store.keyspace import KeySpace
from launcher.store.protocol import MAX_QUERY, Parser, ProtocolError

_DONTWAIT, _PEEK = int(socket.MSG_DONTWAIT), int(socket.MSG_PEEK | socket.MSG_DONTWAIT)


class StoreServer:
    """A connection that opens with `{` is not torch's, and is handed to `other` unread."""

    def __init__(
        self, listener: socket.socket, other: Callable[[socket.socket], None] | None = None
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener = listener
        self.other = other
        self.keys = KeySpace()
        self.unsent: list[_Connection] = []
        self.selector = selectors.DefaultSelector()
        self.loop.add_reader(self.selector.fileno(), self._serve)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self._listen()

    def _listen(self) -> None:
        if self.listener.fileno() >= 0:
            self.loop.add_reader(self.listener, self._accept)

    def _accept(self) -> None:
        for _ in range(512):
            try:
                sock, _address = self.listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self.loop.remove_reader(self.listener)
                    self.loop.call_later(0.5, self._listen)
                return
            _Connection(self, sock)

    def _serve(self) -> None:
        # Each step is taken for all connections before the next: Python code runs several times
        # slower when system calls in between keep emptying the processor's caches.
        for _ in range(32):  # rounds, before the agent's other work has its turn
            if not (ready := self.selector.select(0)):
                return
            self.unsent += [key.data for key, events in ready if events & EVENT_WRITE]
            received = [(key.data, key.data.read()) for key, events in ready if events & EVENT_READ]
            for connection, data in received:
                if data:
                    connection.answer(data)
            unsent, self.unsent = self.unsent, []
            for connection in unsent:
                connection.flush()

    def _connections(self) -> list["_Connection"]:
        return [key.data for key in self.selector.get_map().values()]

    def reset(self) -> None:
        """Start again with no keys and no clients."""
        for connection in [each for each in self._connections() if each.spoke]:
            connection.close()
        self.keys = KeySpace()

    def close(self) -> None:
        for connection in self._connections():
            connection.close()
        self.loop.remove_reader(self.listener)
        self.listener.close()
        self.loop.remove_reader(self.selector.fileno())
        self.selector.close()


class _Connection:
    __slots__ = ("backlog", "blocked", "fd", "parser", "server", "sock", "spoke")

    def __init__(self, server: StoreServer, sock: socket.socket) -> None:
        self.server, self.sock, self.fd = server, sock, sock.fileno()
        self.parser = Parser()
        self.backlog = bytearray()
        self.spoke = self.blocked = False
        server.selector.register(self.fd, EVENT_READ, self)

    def read(self) -> bytes | None:
        try:
            if not self.spoke and self.server.other and self.sock.recv(1, _PEEK) == b"{":
                self.detach()
                self.server.other(self.sock)
                return None
            self.spoke = True
            # Most queries are short, and Python allocates fewer than 512 bytes much faster.
            if data := self.sock.recv(65536 if self.parser.buffer else 448, _DONTWAIT):
                return data
        except BlockingIOError:
            return None
        except OSError:
            pass
        self.close()
        return None

    def answer(self, data: bytes) -> None:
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
            del self.backlog[: self.sock.send(self.backlog, _DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:
            self.backlog.clear()  # the client is gone, which `read` is about to see
        if self.blocked != bool(self.backlog):
            self.blocked = not self.blocked
            self.server.selector.modify(self.fd, EVENT_READ | EVENT_WRITE * self.blocked, self)

    def detach(self) -> None:
        self.backlog.clear()
        self.server.keys.forget(self)
        self.server.selector.unregister(self.fd)

    def close(self) -> None:
        self.detach()
        self.sock.close()
