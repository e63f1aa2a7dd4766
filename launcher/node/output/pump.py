"""Move a rank's output from its pipe to its log.

Ranks get pipes rather than the files because a full disk must not raise in their `print`, and
because `echo > /dev/stderr` would truncate a file.
"""

import asyncio
import errno
import fcntl
import os
from pathlib import Path
from typing import ClassVar

from launcher.node.files.disk import Disk
from launcher.node.output.logfile import LogFile
from launcher.worker.debug import swallow

_LARGE_PIPE = 1 << 20
_MOST_LARGE_PIPES = 16  # a user has 64 MiB for pipes in all, after which new ones are tiny
_LONGEST_REST = 0.01  # waking for every small write would cost as much CPU as the ranks' printing


class Pump:
    large_pipes: ClassVar[set["Pump"]] = set()
    capacity = 1 << 16
    """How much the rank can write before it has to wait for us."""
    can_splice = True

    def __init__(self, path: Path, disk: Disk, limit: int | None) -> None:
        self.loop = asyncio.get_running_loop()
        self.log = LogFile(path, disk, limit)
        self.reader, self.writer = self.open_channel()
        self.moved = 0
        self.emptied_at = self.loop.time()
        self.timer: asyncio.TimerHandle | None = None
        self._listen()

    def open_channel(self) -> tuple[int, int]:
        """Our end, which never blocks, and the rank's."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        return reader, writer

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def _listen(self) -> None:
        self.timer = None
        self.loop.add_reader(self.reader, self._ready)

    def _ready(self) -> None:
        if self.log.disk.is_overfull:  # the rank has to wait, as if it wrote to the disk itself
            return self._rest(0.1)
        moved, now = self._move(), self.loop.time()
        elapsed, self.emptied_at = now - self.emptied_at, now
        if moved == 0:  # the end of the stream
            self.loop.remove_reader(self.reader)
        elif moved and moved >= self.capacity // 2:
            self._enlarge()
        else:
            # Rest, but come back when the pipe is a quarter full, if the rank keeps up this rate.
            self._rest(min(_LONGEST_REST, elapsed * self.capacity / 4 / (moved or 1)))

    def _rest(self, seconds: float) -> None:
        self.loop.remove_reader(self.reader)
        self.timer = self.loop.call_later(seconds, self._listen)

    def logs(self) -> list[LogFile]:
        return [self.log]

    def _enlarge(self) -> None:
        if self not in self.large_pipes and len(self.large_pipes) < _MOST_LARGE_PIPES:
            self.large_pipes.add(self)
            with swallow(OSError, AttributeError):
                self.capacity = fcntl.fcntl(self.reader, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)

    def _move(self) -> int | None:
        """How many bytes were moved; None if there were none yet."""
        try:
            if self.can_splice:
                try:
                    moved = self.log.take_from(self.reader, _LARGE_PIPE)
                    self.moved += moved
                    return moved
                except OSError as error:
                    self.can_splice = error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EPERM)
            data = os.read(self.reader, self.capacity)
        except BlockingIOError:
            return None
        except OSError:  # how a terminal's stream ends
            return 0
        self.write(data)
        return len(data)

    def write(self, data: bytes) -> None:
        self.moved += len(data)
        self.log.write(data)

    def drain(self) -> None:
        for _ in range(64):  # a child that goes on writing must not hold us here
            if self.reader < 0 or not self._move():
                break

    def last_words(self) -> str:
        self.drain()
        return self.log.tail().decode(errors="replace")

    def _flush(self) -> None:
        """Write what has been held back."""

    def close(self) -> None:
        self.close_writer()
        self.drain()
        if self.timer:
            self.timer.cancel()
        self.loop.remove_reader(self.reader)
        os.close(self.reader)
        self.reader = -1
        self._flush()
        for log in self.logs():
            log.close()
        self.large_pipes.discard(self)
