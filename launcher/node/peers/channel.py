"""A connection with one line of JSON for each message. Nothing on it is run or unpickled."""

import asyncio
import socket
from typing import TypeVar

from launcher.model.ledger import Address
from launcher.model.records import Codec, Garbled
from launcher.worker.debug import swallow

T = TypeVar("T")

STRANGER_LIMIT, MESSAGE_LIMIT = 4096, 64 << 20
"""The longest message before the handshake, and after it."""
_BACKLOG_LIMIT = 2 * MESSAGE_LIMIT


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.limit = STRANGER_LIMIT

    @classmethod
    async def over(cls, sock: socket.socket, opening: bytes = b"") -> "Channel":
        """`opening` is what has already been read from it."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        reader.feed_data(opening)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.create_connection(lambda: protocol, sock=sock)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    @property
    def local(self) -> Address:
        return self._address("sockname")

    @property
    def remote(self) -> Address:
        return self._address("peername")

    def _address(self, end: str) -> Address:
        host, port, *_ = self.writer.get_extra_info(end) or ("", 0)
        return Address(host.removeprefix("::ffff:"), port)

    def write(self, line: bytes) -> None:
        """Never waits. A peer that leaves too much unread loses its connection."""
        if self.writer.transport.get_write_buffer_size() > _BACKLOG_LIMIT:
            self.abort()
        if not self.writer.is_closing():
            self.writer.write(line)

    async def receive(self, codec: Codec[T]) -> T | None:
        """The next message, or None once the connection has closed. Raises Garbled."""
        line = bytearray()
        try:
            while not line.endswith(b"\n") and len(line) <= self.limit:
                try:
                    line += await self.reader.readuntil()
                except asyncio.LimitOverrunError as overrun:
                    line += await self.reader.readexactly(overrun.consumed)
        except (OSError, EOFError):
            return None
        if len(line) > self.limit:
            raise Garbled(f"a message is longer than {self.limit:,} bytes")
        return codec.decode(bytes(line))

    async def close(self) -> None:
        """Hang up, after a few seconds for what was written to leave."""
        self.writer.close()
        try:
            with swallow(OSError, asyncio.TimeoutError):
                await asyncio.wait_for(self.writer.wait_closed(), 5)
        finally:
            self.abort()

    def abort(self) -> None:
        self.writer.transport.abort()
