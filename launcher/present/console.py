"""Put many ranks' output on one console, a whole line at a time."""

import os
import re
import select
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from launcher.present.screen import Screen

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
    """The unfinished line in a pipe or a file."""

    owner: object = None
    stream: int = 0
    after_return: bool = False


class Console:
    def __init__(self, out: Sink, err: Sink, shared: bool, terminal: tuple[int, ...] = ()) -> None:
        """`shared`: both streams go to one place. `terminal`: those that go to a terminal."""
        self.sinks: dict[int, Sink | None] = {1: out, 2: err}
        self.terminal = terminal
        self.screen = None
        if terminal:
            self.screen = Screen(lambda data: self._put(terminal[-1], data), terminal[-1])
        line = _Line()
        self.lines = {1: line, 2: line if shared else _Line()}
        self.cut_off: set[object] = set()
        self.bars_share_a_line = False
        """Whether one rank's progress bar is drawn over another's, as suits a notebook."""
        self.in_a_bar: set[object] = set()
        self.quiet_when_closed = False
        self.lock = threading.RLock()
        self.writing_since: float | None = None

    @classmethod
    def standard(cls) -> "Console":
        try:
            shared = os.path.sameopenfile(1, 2)
        except OSError:
            shared = False
        terminal = tuple(fd for fd in (1, 2) if os.isatty(fd) and os.environ.get("TERM") != "dumb")
        if len(terminal) == 2 and os.fstat(1).st_rdev != os.fstat(2).st_rdev:
            terminal = (2,)  # two terminals, and bars are drawn on stderr
        return cls(descriptor_sink(1), descriptor_sink(2), shared, terminal)

    def without_a_screen(self) -> "Console":
        """For several runs at once, whose progress bars one screen could not keep apart."""
        return Console(descriptor_sink(1), descriptor_sink(2), self.lines[1] is self.lines[2])

    def is_relayed(self) -> bool:
        """Whether its terminal is only a way to another program, as mpirun gives one to a task."""
        try:
            for fd in self.terminal:
                os.tcgetpgrp(fd)
        except OSError:
            return True
        return False

    def screen_for(self, stream: int) -> Screen | None:
        return self.screen if stream in self.terminal else None

    def write(self, source: object, stream: int, prefix: bytes, data: bytes) -> None:
        """For a stream that does not go to the screen."""
        line = self.lines[stream]
        if source in self.cut_off:  # we have ended its line for it
            self.cut_off.discard(source)
            data = data.removeprefix(b"\n")
        if not data:
            return
        if line.owner is not None and line.owner is not source:
            self.cut_off.add(line.owner)
            is_a_bar = source in self.in_a_bar or b"\r" in data.partition(b"\n")[0]
            self.end_line(stream, b"\r" if is_a_bar and line.owner in self.in_a_bar else b"\n")
        if b"\n" in data:
            self.in_a_bar.discard(source)
        if self.bars_share_a_line and b"\r" in data.rpartition(b"\n")[2]:
            self.in_a_bar.add(source)
        fresh = line.owner is None or (line.after_return and not data.startswith(b"\n"))
        ended = data.endswith(b"\n")
        line.owner, line.stream = None if ended else source, stream
        line.after_return = data.endswith(b"\r")
        if prefix:
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            if b"\r" in data:
                data = _BARE_RETURN.sub(lambda match: b"\r" + prefix, data)
        self._put(stream, prefix + data if fresh else data)

    def end_line(self, stream: int, ending: bytes = b"\n") -> None:
        line = self.lines[stream]
        if line.owner is not None:
            line.owner = None
            self._put(line.stream, ending)

    def say(self, text: str) -> None:
        """Our own words. They go to stderr, so that stdout is the ranks' alone."""
        with self.lock:
            if screen := self.screen_for(2):
                screen.say(text)
            else:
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
