"""The agent's link to its guard, and through that to a `launch` on the same machine."""

import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

from launcher.model import protocol as p
from launcher.transport.command import Lines
from launcher.transport.socket import AgentEnd


class Lifeline(AgentEnd):
    def __init__(self, requests: int, news: int, lease: int) -> None:
        super().__init__(news)
        self.requests, self.lease = requests, lease
        self.lines = Lines()
        self.unread: list[bytes] = []

    def first_order(self) -> dict[str, Any] | None:
        """Wait for the job. None if the guard turns out to have none."""
        while not self.unread:
            if not (data := os.read(self.requests, 1 << 20)):
                return None
            self.unread = self.lines.feed(data)
        return dict(json.loads(self.unread.pop(0)))

    def watch(self, on_request: Callable[[p.Ask], None], on_gone: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def take(lines: list[bytes]) -> None:
            for message in map(p.TO_NODE.decode, lines):
                assert isinstance(message, p.Ask)
                on_request(message)

        def read() -> None:
            if data := os.read(self.requests, 1 << 16):
                take(self.lines.feed(data))
            else:
                loop.remove_reader(self.requests)
                on_gone()

        loop.call_soon(take, self.unread)
        loop.add_reader(self.requests, read)

    def say(self, text: str) -> None:
        """On this node's console alone."""
        self.send(p.Said(text))
