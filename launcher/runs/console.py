"""Put many ranks' output on one console, a whole line at a time."""

import os
import re
import select
import time
from collections.abc import Callable
from dataclasses import dataclass

Sink = Callable[[bytes], None]
_BARE_RETURN = re.compile(rb"\r(?!\n|\Z)")


def descriptor_sink(fd: int) -> Sink:
    def write(data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(fd, view) :]
            except BlockingIOError:
                select.select([], [fd], [])

    return write


@dataclass
class _Line:
    """The unfinished line on a screen."""

    owner: object = None
    stream: int = 0
    after_return: bool = False
    is_bar: bool = False


class Console:
    def __init__(self, out: Sink, err: Sink, shared: bool, terminal: bool) -> None:
        self.sinks: dict[int, Sink | None] = {1: out, 2: err}
        self.terminal = terminal
        line = _Line()
        self.lines = {1: line, 2: line if shared else _Line()}
        self.cut_off: set[object] = set()
        self.quiet_when_closed = False
        self.writing_since: float | None = None

    @classmethod
    def standard(cls) -> "Console":
        try:
            shared = os.path.sameopenfile(1, 2)
        except OSError:
            shared = False
        return cls(descriptor_sink(1), descriptor_sink(2), shared, os.isatty(1) and os.isatty(2))

    def write(self, source: object, stream: int, prefix: bytes, data: bytes) -> None:
        line = self.lines[stream]
        if source in self.cut_off:  # we have ended its line for it
            self.cut_off.discard(source)
            data = data.removeprefix(b"\n")
        if not data:
            return
        if line.owner is not None and line.owner is not source:
            self.cut_off.add(line.owner)
            self.end_line(stream, erase=self.terminal and line.is_bar)
        fresh = line.owner is None or (line.after_return and not data.startswith(b"\n"))
        ended = data.endswith(b"\n")
        line.is_bar = not ended and (b"\r" in data[data.rfind(b"\n") + 1 :] or line.is_bar)
        line.owner, line.stream = None if ended else source, stream
        line.after_return = data.endswith(b"\r")
        if prefix:
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            if b"\r" in data:
                data = _BARE_RETURN.sub(lambda match: b"\r" + prefix, data)
        self._put(stream, prefix + data if fresh else data)

    def end_line(self, stream: int, erase: bool = False) -> None:
        line = self.lines[stream]
        if line.owner is not None:
            line.owner, line.is_bar = None, False
            self._put(line.stream, b"\r\x1b[K" if erase else b"\n")

    def say(self, text: str) -> None:
        """Our own words. They go to stderr, so that stdout is the ranks' alone."""
        self.write(self, 2, b"", f"{text}\n".encode(errors="replace"))

    def _put(self, stream: int, data: bytes) -> None:
        sink = self.sinks[stream]
        self.writing_since = time.monotonic()
        try:
            if sink:
                sink(data)
        except (OSError, ValueError):
            self.sinks[stream] = None
            if stream == 1 and not self.quiet_when_closed:
                self.say("launch: stdout is closed; the job goes on, and so do its log files")
        finally:
            self.writing_since = None

    def blocked_for(self) -> float:
        since = self.writing_since
        return 0 if since is None else time.monotonic() - since
