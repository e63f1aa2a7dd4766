"""Give a rank a terminal of its own, for a stream that the console shows on one.

The log file gets the lines as they would stand on that terminal in the end, without colours or
redraws. The console follows a second, hidden file, which has every byte.
"""

import asyncio
import fcntl
import os
import struct
import termios
from pathlib import Path

from launcher.node.files.disk import Disk
from launcher.node.output.logfile import LogFile
from launcher.node.output.pump import Pump
from launcher.runs import transcript
from launcher.runs.directory import terminal_copy
from launcher.worker.debug import swallow

_NARROWEST = 20


class TerminalPump(Pump):
    capacity = 4096
    can_splice = False
    refused: str | None = None
    """A line for the console, if the rank has had to do without."""

    def __init__(self, path: Path, disk: Disk, limit: int | None, stream: int, margin: int) -> None:
        """`margin` is the width of the console's prefix, which the rank's lines must leave free."""
        self.stream, self.margin = stream, margin
        self.transcript = transcript.Transcript()
        self.copy = LogFile(terminal_copy(path), disk)
        self.settler: asyncio.TimerHandle | None = None
        super().__init__(path, disk, limit)

    def open_channel(self) -> tuple[int, int]:
        try:
            ours, theirs = os.openpty()
        except OSError as error:
            self.refused = f"ranks get pipes, because no terminal can be opened: {error.strerror}"
            return super().open_channel()
        os.set_blocking(ours, False)
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        self._copy_size(ours)
        return ours, theirs

    def _copy_size(self, terminal: int) -> None:
        with swallow(OSError):
            columns, rows = os.get_terminal_size(self.stream)  # which we inherit from `launch`
            columns = max(columns - self.margin, min(columns, _NARROWEST))
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def resize(self) -> None:
        self._copy_size(self.reader)

    def _enlarge(self) -> None:
        pass  # a terminal's buffer has one size

    def write(self, data: bytes) -> None:
        self.moved += len(data)
        self.copy.write(data)
        self.transcript.feed(data)
        self._settle()

    def _settle(self) -> None:
        self.log.write(transcript.plain(self.transcript.settle()))
        if self.settler:
            self.settler.cancel()
        if self.transcript.is_holding:
            self.settler = self.loop.call_later(transcript.HOLD, self._settle)

    def last_words(self) -> str:
        written = super().last_words()
        return written + transcript.plain("\n".join(self.transcript.live())).decode(
            errors="replace"
        )

    def logs(self) -> list[LogFile]:
        return [self.log, self.copy]

    def _flush(self) -> None:
        if self.settler:
            self.settler.cancel()
        self.log.write(transcript.plain(self.transcript.finish()))
