"""The agent's end of the link to its guard. `runs/feed.py` is the other."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from launcher.model import records
from launcher.model.report import Report
from launcher.runs import spool
from launcher.worker.debug import swallow
from launcher.worker.kernel import memory_file


class Lifeline:
    def __init__(self, orders: int, news: int) -> None:
        self.orders = orders
        self.news = socket.socket(fileno=news)
        self.news.setblocking(False)  # a guard that is stopped must not stop us
        self.kill_ordered = False
        self.events = memory_file("launch-events")
        self._send({"kind": "events"}, [self.events])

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

    def _send(self, news: dict[str, object], fds: Sequence[int] = ()) -> None:
        with swallow(OSError):
            socket.send_fds(self.news, [json.dumps(news).encode()], fds)

    def share_log(self, name: str, log: int, source: int | None) -> None:
        """`name` is its path in the run directory, `log` its spool, and `source` what fills it."""
        self._send({"kind": "log", "name": name}, [log] if source is None else [log, source])

    def release_logs(self) -> None:
        """The logs that have been shared are complete."""
        self._send({"kind": "release"})

    def show(self, event: dict[str, Any]) -> None:
        spool.append(self.events, json.dumps(event).encode() + b"\n")

    def say(self, message: str) -> None:
        """On this node's console alone."""
        self.show({"event": "said", "message": message})

    def moved(self, path: str) -> None:
        self.show({"event": "moved", "path": path})

    def crashed(self, error: str) -> None:
        self.show({"event": "crashed", "error": error})

    def ended(self, report: Report) -> None:
        self.show({"event": "ended", "report": records.dump(report)})
