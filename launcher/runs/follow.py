"""Show a run's logs and events as they are written. A slow console slows only this reader."""

import os
import string
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from launcher.config import values
from launcher.config.schema import Logs
from launcher.runs.console import Console
from launcher.runs.directory import STREAMS, RunDir

_CHUNK = 256 * 1024
_IDLE = 0.1  # print() writes its text and its newline separately, so give the newline a moment


def streams_for(spec: str, number: int) -> int:
    return next((streams for ranks, streams in values.routes(spec) if number in ranks), 0)


class Tail:
    def __init__(self, path: str, rank: int, stream: int, prefix: bytes, wanted: bool) -> None:
        self.path, self.rank, self.stream = path, rank, stream
        self.prefix, self.wanted = prefix, wanted
        self.shown = self.scanned = 0
        self.grew_at = 0.0
        self.in_bar = self.behind = False

    def step(self, console: Console, prefix: bytes, live: bool, final: bool) -> bool:
        """Show up to a chunk of whole lines. `live` also shows a line that is still unfinished."""
        self.behind = False
        try:
            size = os.stat(self.path).st_size
            idle = size == self.scanned and time.monotonic() - self.grew_at > _IDLE
            unfinished_too = final or (idle and (live or self.in_bar))
            if size <= self.shown or (size == self.scanned and not unfinished_too):
                return False
            with open(self.path, "rb", buffering=0) as file:
                end = self._end_of_lines(file.fileno(), size) or (size if unfinished_too else 0)
                while self.shown < end:
                    data = os.pread(file.fileno(), min(_CHUNK, end - self.shown), self.shown)
                    if not data:
                        return False
                    console.write(self, self.stream, prefix, data)
                    self.shown += len(data)
                    self.in_bar = data.endswith(b"\r")
            self.behind = bool(end) and size - end > _CHUNK
            return bool(end)
        except OSError:
            return False

    def _end_of_lines(self, fd: int, size: int) -> int:
        self.scanned = max(self.scanned, self.shown)
        while self.scanned < size and (data := os.pread(fd, _CHUNK, self.scanned)):
            start, self.grew_at = self.scanned, time.monotonic()
            self.scanned += len(data)
            if cut := (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1):
                self.scanned = start + cut
                return self.scanned
        return 0


class Follower:
    def __init__(
        self,
        run: RunDir,
        console: Console,
        logs: Logs,
        node: str | None = None,
        narrate: bool = True,
        prefixes: Callable[[int, int], str] | None = None,
    ) -> None:
        """With `node`, only that node's ranks are shown."""
        self.run, self.console, self.logs, self.node = run, console, logs, node
        self.narrate, self.prefixes = narrate, prefixes
        self.messages: deque[str] = deque()
        self.offset = 0
        self.tails: list[Tail] = []
        self.debugged: int | None = None
        self.only_attempt: int | None = None

    @property
    def behind(self) -> bool:
        return any(tail.wanted and tail.behind for tail in self.tails) and self.debugged is None

    def step(self, final: bool = False) -> bool:
        """Returns whether there was anything new. `final` shows all that is left."""
        events, self.offset = self.run.read_events(self.offset)
        busy = bool(events)
        for event in events:
            if event["event"] in ("attempt_started", "attempt_ended"):
                self._drain()
            elif event.get("message"):
                self._show()
            self._apply(event)
        while self.messages:
            self.console.say(f"launch: {self.messages.popleft()}")
        if final:
            self._drain()
        return self._show() or busy

    def _apply(self, event: dict[str, Any]) -> None:
        if event["event"] == "attempt_started":
            self.tails = self._tails(event) if self.only_attempt in (None, event["attempt"]) else []
        if self.narrate and event.get("message"):
            self.console.say(f"launch: {event['message']}")
        if event["event"] == "debugger":
            here = [tail for tail in self.tails if tail.rank == event["rank"]]
            if event["state"] == "active" and here:
                self.debugged = event["rank"]
            elif here:
                self._show()
                self.debugged = None

    def _tails(self, event: dict[str, Any]) -> list[Tail]:
        tails, first = [], 0
        for node_rank, node in enumerate(event["nodes"]):
            for local_rank in range(node["processes"] if self.node in (None, node["id"]) else 0):
                names = {"rank": first + local_rank, "local_rank": local_rank}
                text = string.Template(self.logs.prefix).safe_substitute(
                    names, node_rank=node_rank, host=node["host"], attempt=event["attempt"]
                )
                rank, wanted = names["rank"], streams_for(self.logs.console, names[self.logs.by])
                for stream in STREAMS:
                    prefix = os.fsencode(self.prefixes(rank, stream) if self.prefixes else text)
                    path = str(self.run.log(event["attempt"], rank, stream))
                    tails.append(Tail(path, rank, stream, prefix, bool(wanted & stream)))
            first += node["processes"]
        return tails

    def _show(self, final: bool = False) -> bool:
        if self.debugged is not None:  # the others' lines wait in their files
            own = [tail for tail in self.tails if tail.rank == self.debugged]
            return sum(tail.step(self.console, b"", True, True) for tail in own) > 0
        wanted = [tail for tail in self.tails if tail.wanted]
        # In a pipe, showing half a line risks another rank's line landing in the middle of it.
        live = self.console.terminal or len({tail.rank for tail in wanted}) == 1
        return sum(tail.step(self.console, tail.prefix, live, final) for tail in wanted) > 0

    def _drain(self) -> None:
        self.debugged = None
        while self._show(final=True):
            pass
        if self.logs.prefix or len(self.tails) > 2:  # one bare rank's output is passed on as it is
            for stream in STREAMS:
                self.console.end_line(stream)
