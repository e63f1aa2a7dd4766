"""Move a rank's output from its pipe to its file.

Ranks get pipes rather than the files because a full disk must not raise in their `print`, and
because `echo > /dev/stderr` would truncate a file.
"""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path

from launcher.worker.kernel import splice

_BATCH = 1 << 20
_REST = 0.01  # waking for every small write would cost as much CPU as the ranks' printing


class Pump:
    def __init__(self, path: Path, on_trouble: Callable[[Path, OSError], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.path, self.on_trouble = path, on_trouble
        self.reader, self.writer = os.pipe()
        self.file: int | None = None
        self.moved = self.lost = 0
        self.tail = b""
        self.can_splice = True
        self.timer: asyncio.TimerHandle | None = None
        os.set_blocking(self.reader, False)
        self.write(b"")
        self._listen()

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def _listen(self) -> None:
        self.timer = None
        self.loop.add_reader(self.reader, self._ready)

    def _ready(self) -> None:
        moved = self._move()
        if moved is None or moved < 16384:
            self.loop.remove_reader(self.reader)
            if moved != 0:  # which would be the end of the stream
                self.timer = self.loop.call_later(_REST, self._listen)

    def _move(self) -> int | None:
        try:
            if self.can_splice and self.file is not None:
                try:
                    moved = splice(self.reader, self.file, _BATCH)
                    self.moved += moved
                    return moved
                except OSError as error:
                    self.can_splice = error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EPERM)
            data = os.read(self.reader, _BATCH)
        except BlockingIOError:
            return None
        self.write(data)
        return len(data)

    def write(self, data: bytes) -> None:
        self.moved += len(data)
        try:
            if self.file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.file = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
                os.lseek(self.file, 0, os.SEEK_END)
            while data:
                data = data[os.write(self.file, data) :]
        except OSError as error:
            self.lost += len(data)
            self.tail = (self.tail + data)[-16384:]
            self.on_trouble(self.path, error)

    def drain(self) -> None:
        for _ in range(16):  # a child that goes on writing must not hold us here
            if self.reader < 0 or not self._move():
                break

    def last_words(self) -> str:
        self.drain()
        data = b""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
            data = file.read(65536)
        return (data + self.tail).decode(errors="replace")

    def close(self) -> None:
        self.close_writer()
        self.drain()
        if self.timer:
            self.timer.cancel()
        self.loop.remove_reader(self.reader)
        for fd in (self.reader, self.file):
            if fd is not None:
                os.close(fd)
        self.reader, self.file = -1, None
