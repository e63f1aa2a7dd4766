"""The agent's end of the link to its guard."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from typing import Any

from launcher.worker.debug import swallow


class Lifeline:
    def __init__(self, orders: int, news: int) -> None:
        self.orders = orders
        self.news = socket.socket(fileno=news)
        self.news.setblocking(False)  # a guard that is stopped must not stop us
        self.kill_ordered = False

    def first_order(self) -> dict[str, Any] | None:
        data = b""
        while b"\n" not in data:
            if not (chunk := os.read(self.orders, 1 << 20)):
                return None
            data += chunk
        first, _, rest = data.partition(b"\n")
        self.kill_ordered = bool(rest)
        return dict(json.loads(first))

    def watch(self, on_kill: Callable[[], None], on_gone: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def read() -> None:
            if os.read(self.orders, 4096):
                on_kill()
            else:
                loop.remove_reader(self.orders)
                on_gone()

        loop.add_reader(self.orders, read)
        if self.kill_ordered:
            loop.call_soon(on_kill)

    def tell(self, fds: tuple[int, ...] = (), **news: object) -> None:
        with swallow(OSError):
            data = json.dumps(news).encode()
            socket.send_fds(self.news, [data], fds) if fds else self.news.send(data)

    def say(self, message: str) -> None:
        """Straight to this node's console, for when events.jsonl cannot carry it."""
        self.tell(say=[message])
