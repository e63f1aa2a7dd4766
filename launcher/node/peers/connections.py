"""A node's open connections, by the numbers that `control` knows them by."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Iterable

from launcher.control.effects import Closed, Connection, Input, Opened, Received, TurnedAway
from launcher.errors import LaunchError
from launcher.model.ledger import Address
from launcher.model.messages import Message
from launcher.model.records import Codec, Garbled
from launcher.node.peers import handshake, meeting
from launcher.node.peers.channel import Channel
from launcher.node.peers.endpoint import Endpoint
from launcher.node.peers.tasks import TaskGroup
from launcher.worker import debug

CODEC: Codec[Message] = Codec(Message)
_TO_PROVE_ITSELF = 60


class Connections:
    def __init__(self, endpoint: Endpoint, tasks: TaskGroup, step: Callable[[Input], None]) -> None:
        self.endpoint, self.tasks, self.step = endpoint, tasks, step
        self.open: dict[Connection, Channel] = {}
        self.dialling: dict[Connection, asyncio.Task[None]] = {}
        self.closing: set[asyncio.Task[None]] = set()
        self.numbers = itertools.count(-1, -1)

    def accept(self, sock: socket.socket, opening: bytes) -> None:
        self.tasks.create_task(self._accept(sock, opening))

    async def _accept(self, sock: socket.socket, opening: bytes) -> None:
        try:
            channel = await Channel.over(sock, opening)
        except OSError:  # it has been reset already
            return sock.close()
        try:
            await asyncio.wait_for(
                handshake.examine(channel, self.endpoint.secret), _TO_PROVE_ITSELF
            )
        except handshake.Rejected as refusal:
            self.step(TurnedAway(channel.remote.host, str(refusal)))
            await channel.close()
        except (handshake.NotANode, asyncio.TimeoutError):
            channel.abort()
        else:
            await self.serve(next(self.numbers), channel)

    def dial(self, number: Connection, address: Address | None) -> None:
        self.dialling[number] = self.tasks.create_task(self._dial(number, address))

    async def _dial(self, number: Connection, address: Address | None) -> None:
        candidates, nobody_there = [address] if address else [], True
        if address is None:
            with debug.swallow(LaunchError):
                candidates = await asyncio.to_thread(self.endpoint.locate)
        for candidate in candidates:
            try:
                channel = await meeting.reach(candidate, self.endpoint.secret, _TO_PROVE_ITSELF)
            except (ConnectionRefusedError, meeting.Stranger, handshake.Rejected):
                continue
            except OSError:
                nobody_there = False
            else:
                # Before Python 3.12, a cancellation can be lost inside `wait_for`.
                if self.dialling.pop(number, None) is None:
                    return channel.abort()
                return await self.serve(number, channel)
        if self.dialling.pop(number, None):
            self.step(Closed(number, nobody_there))

    async def serve(self, number: Connection, channel: Channel) -> None:
        self.open[number] = channel
        self.step(Opened(number, channel.local.host, channel.remote))
        while (message := await self._receive(channel)) is not None and number in self.open:
            self.step(Received(number, message))
        if self.open.pop(number, None):
            channel.abort()
            self.step(Closed(number))

    async def _receive(self, channel: Channel) -> Message | None:
        try:
            return await channel.receive(CODEC)
        except Garbled as error:
            debug.log(f"hanging up on {channel.remote.host}, which sent no message: {error}")
            return None

    def send(self, numbers: Iterable[Connection], message: Message) -> None:
        line = CODEC.encode(message)
        for number in numbers:
            if channel := self.open.get(number):
                channel.write(line)

    def close(self, number: Connection) -> None:
        if task := self.dialling.pop(number, None):
            task.cancel()
        if channel := self.open.pop(number, None):
            task = self.tasks.create_task(channel.close())
            self.closing.add(task)
            task.add_done_callback(self.closing.discard)

    async def close_all(self) -> None:
        for number in [*self.dialling, *self.open]:
            self.close(number)
        if self.closing:
            await asyncio.wait(self.closing)
