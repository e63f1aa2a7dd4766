"""A rank's log on the disk, which `logs.max_size` keeps in two files.

The newest output is in `stdout.log`. What came just before is in `stdout.log.N`, where N is how
many bytes the rank had written up to that file's end. So a byte keeps its offset, and a reader its
place, however often the log is rotated.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

OLDER = re.compile(r"(.*\.log)\.(\d+)")
_CHUNK = 1 << 20


class Log:
    def __init__(self, path: Path, limit: int | None) -> None:
        self.path, self.limit = path, limit

    def _older(self, end: int) -> Path:
        return self.path.with_name(f"{self.path.name}.{end}")

    def _ends(self) -> list[int]:
        """Of the older files. There are two only while it is being rotated."""
        found = self.path.parent.glob(f"{glob.escape(self.path.name)}.*") if self.limit else ()
        return [int(name[2]) for path in found if (name := OLDER.fullmatch(path.name))]

    def _base(self) -> int:
        """The offset at which the newest file starts."""
        return max(self._ends(), default=0)

    # Reading, while another process may be rotating it.

    def stat(self) -> tuple[int, int]:
        """The offset of its end, and when it was last written."""
        while True:
            base, found = self._base(), (0, 0)
            with contextlib.suppress(OSError):
                status = os.stat(self.path)
                found = status.st_size, status.st_mtime_ns
            if base == self._base():
                return base + found[0], found[1]

    def start(self) -> int:
        """The offset of the first byte that it still has."""
        base = self._base()
        with contextlib.suppress(OSError):
            return base and base - self._older(base).stat().st_size
        return base

    def read(self, offset: int, most: int) -> bytes:
        """Nothing if those bytes have been dropped."""
        while True:
            base, data = self._base(), b""
            path = self.path if offset >= base else self._older(base)
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                at = offset - base + (0 if offset >= base else os.fstat(file.fileno()).st_size)
                data = os.pread(file.fileno(), most, at) if at >= 0 else b""
            if base == self._base():
                return data

    def tail(self, most: int, end: int | None = None) -> bytes:
        data, end = b"", self.stat()[0] if end is None else end
        offset = max(self.start(), end - most)
        while offset + len(data) < end and (more := self.read(offset + len(data), most)):
            data += more
        return data[: max(0, end - offset)]

    def start_of_last(self, lines: int) -> int:
        """The offset at which so many lines are left."""
        first, end, size = self.start(), self.stat()[0], 1 << 12
        while lines:
            data = self.tail(size, end)
            pieces = data.removesuffix(b"\n").rsplit(b"\n", lines)
            if len(pieces) > lines:
                return end - len(data) + len(pieces[0]) + 1
            if size >= end - first:
                return first
            size *= 8
        return end

    def chunks_of_lines(self) -> Iterator[bytes]:
        offset = self.start()
        while chunk := self.read(offset, _CHUNK):
            chunk = chunk[: chunk.rfind(b"\n") + 1 or None]
            offset += len(chunk)
            yield chunk

    # Writing.

    def append(self, data: bytes) -> int:
        """Returns how much it has taken, which is at least one byte of any."""
        with open(self.path, "ab", buffering=0) as file:
            length = file.tell()
            room = len(data) if self.limit is None else self.limit // 2 - length
            if len(data) <= room or not data:
                return file.write(data)
            # Only a line that would not fit in any file is cut.
            if part := data[: data.rfind(b"\n", 0, max(0, room)) + 1 or (0 if length else room)]:
                return file.write(part)
        self._rotate(self._base() + length)
        return self.append(data)

    def _rotate(self, end: int) -> None:
        earlier = self._ends()
        self.path.rename(self._older(end))
        for each in earlier:
            self._older(each).unlink(missing_ok=True)

    def skip_to(self, offset: int) -> None:
        """For a copy, if the original has dropped what would have come next."""
        self.path.write_bytes(b"")
        self._rotate(offset)

    def remove(self) -> None:
        for path in (self.path, *map(self._older, self._ends())):
            path.unlink(missing_ok=True)
