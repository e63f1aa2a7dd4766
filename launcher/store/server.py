"""Serve a key space on a listening socket, in an asyncio loop.

Plain non-blocking sockets, because asyncio's transports cost more to set up than a client costs
to serve, and thousands connect at once.
"""

import asyncio
import errno
import socket
from collections.abc import Callable

from launcher.store.keyspace import KeySpace
from launcher.store.protocol import MAX_QUERY, Parser, ProtocolError


class StoreServer:
    """A connection that opens with `{` is not torch's, and is handed to `other` unread."""

    def __init__(
        self, listener: socket.socket, other: Callable[[socket.socket], None] | None = None
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener = listener
        self.other = other
        self.keys = KeySpace()
        self.connections: set[_Connection] = set()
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
            _Connection(self, sock).read()

    def reset(self) -> None:
        """Start again with no keys and no clients."""
        for connection in [each for each in self.connections if each.spoke]:
            connection.close()
        self.keys = KeySpace()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()
        self.loop.remove_reader(self.listener)
        self.listener.close()


class _Connection:
    __slots__ = ("backlog", "fd", "parser", "server", "sock", "spoke")

    def __init__(self, server: StoreServer, sock: socket.socket) -> None:
        self.server, self.sock, self.fd = server, sock, sock.fileno()
        self.parser = Parser()
        self.backlog = bytearray()
        self.spoke = False
        server.connections.add(self)
        server.loop.add_reader(self.fd, self.read)

    def read(self) -> None:
        server = self.server
        try:
            if not self.spoke and server.other:
                if self.sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"{":
                    self.detach()
                    server.other(self.sock)
                    return
            data = self.sock.recv(65536, socket.MSG_DONTWAIT)
            self.spoke = True
            for query, arguments in self.parser.feed(data):
                server.keys.handle(self, query, arguments)
                if len(self.backlog) > 2 * MAX_QUERY:
                    raise ProtocolError("it asks, and does not read the answers")
            if not data:
                self.close()
        except BlockingIOError:
            pass
        except (OSError, ProtocolError, ValueError):
            self.close()

    def send(self, data: bytes) -> None:
        if not self.backlog:
            data = data[self._write(data) :]
            if data:
                self.server.loop.add_writer(self.fd, self.flush)
        self.backlog += data

    def flush(self) -> None:
        del self.backlog[: self._write(self.backlog)]
        if not self.backlog:
            self.server.loop.remove_writer(self.fd)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self.sock.send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the client is gone, which `read` is about to see

    def detach(self) -> None:
        self.server.connections.discard(self)
        self.server.keys.forget(self)
        self.server.loop.remove_reader(self.fd)
        if self.backlog:
            self.server.loop.remove_writer(self.fd)

    def close(self) -> None:
        self.detach()
        self.sock.close()
