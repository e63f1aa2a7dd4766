"""The link between an agent and the coordinator: lines of JSON, after a shared-secret handshake.

Nothing that arrives here is run or unpickled. Each node plans its own ranks from its own config.
"""

import asyncio
import hmac
import json
import secrets
import socket
from typing import Any

from launcher.errors import LaunchError
from launcher.worker.debug import swallow

PROTOCOL = 1
Message = dict[str, Any]
_STRANGER_LIMIT, _MEMBER_LIMIT = 1 << 20, 1 << 28
_WRONG_SECRET = (
    "this node's secret is not the job's. Give every node the same LAUNCH_SECRET; under a "
    "scheduler, a run directory that all nodes see does as well."
)


class Refused(LaunchError):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.limit = _STRANGER_LIMIT

    @classmethod
    async def over(cls, sock: socket.socket, opening: bytes = b"") -> "Channel":
        """`opening` is what has already been read from it."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        reader.feed_data(opening)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.create_connection(lambda: protocol, sock=sock)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    def address(self, end: str) -> str:
        """`end` is sockname or peername. Empty for the coordinator's own agent."""
        found = self.writer.get_extra_info(end)
        return str(found[0]).removeprefix("::ffff:") if isinstance(found, tuple) else ""

    def send(self, kind: str, /, **fields: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps({**fields, "type": kind}).encode() + b"\n")

    async def receive(self) -> Message | None:
        """None once the link is closed or has carried anything but a message."""
        line = bytearray()
        with swallow(OSError, EOFError, ValueError, RecursionError):
            while not line.endswith(b"\n") and len(line) < self.limit:
                try:
                    line += await self.reader.readuntil()
                except asyncio.LimitOverrunError as overrun:
                    line += await self.reader.readexactly(overrun.consumed)
            message = json.loads(line)
            if isinstance(message, dict) and isinstance(message.get("type"), str):
                return message
        return None

    async def close(self) -> None:
        """Once what was sent has left."""
        self.writer.close()
        with swallow(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self.writer.wait_closed(), 5)
        self.abort()

    def abort(self) -> None:
        self.writer.transport.abort()

    async def introduce(self, secret: str, hello: Message) -> None:
        """The agent's half of the handshake. EOFError if no coordinator is at the other end."""
        nonce = secrets.token_hex(16)
        self.send("knock", protocol=PROTOCOL, nonce=nonce)
        reply = await self.receive()
        if reply and reply["type"] == "challenge":
            self.send("hello", proof=_proof(secret, "agent", reply.get("nonce")), **hello)
            reply = await self.receive()
        if reply and reply["type"] == "refused":
            raise Refused(str(reply.get("message")))
        if not reply or reply["type"] != "welcome":
            raise EOFError
        if not _matches(reply.get("proof"), _proof(secret, "coordinator", nonce)):
            raise Refused(_WRONG_SECRET)
        self.limit = _MEMBER_LIMIT

    async def challenge(self, secret: str) -> tuple[Message, str]:
        """The coordinator's half. Returns the agent's hello, and our proof for the welcome."""
        knock, nonce = await self.receive(), secrets.token_hex(16)
        if not knock or knock["type"] != "knock":
            raise EOFError
        if knock.get("protocol") != PROTOCOL:
            raise Refused("this node has another version of launch. Install the same on all.")
        self.send("challenge", nonce=nonce)
        if not (hello := await self.receive()):
            raise EOFError
        if not _matches(hello.get("proof"), _proof(secret, "agent", nonce)):
            raise Refused(_WRONG_SECRET)
        self.limit = _MEMBER_LIMIT
        return hello, _proof(secret, "coordinator", knock.get("nonce"))


def _proof(secret: str, role: str, nonce: object) -> str:
    return hmac.new(ascii(secret).encode(), f"{role} {nonce!a}".encode(), "sha256").hexdigest()


def _matches(given: object, expected: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(expected))
