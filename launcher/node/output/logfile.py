"""One log of one rank, on its way through its spool to the disk."""

import os
import time
from pathlib import Path

from launcher.node.files.disk import Disk
from launcher.runs import spool
from launcher.runs.log import Log
from launcher.worker.kernel import memory_file, release_space, splice

_RETRY_AFTER = 1
_CHUNK = 1 << 20
_KEPT_IF_ROTATED = 32 << 20  # for a console that is behind, and would find it in no file


class LogFile:
    def __init__(self, path: Path, disk: Disk, limit: int | None = None) -> None:
        self.path, self.disk, self.target = path, disk, disk.inside(path)
        self.file = Log(self.target, limit)
        self.kept = _KEPT_IF_ROTATED if limit else spool.KEPT
        self.grew_at = 0.0
        self.spool = memory_file("launch-log")
        self.size = self.refused = 0
        self.is_queued = self.is_closed = False
        # The disk's thread has these.
        self.saved = self.freed = self.on_disk = self.given_up = 0
        self._save_soon()

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while view:
                view = view[os.write(self.spool, view) :]
        except OSError as error:  # `ulimit -f` holds for a spool too
            self.refused += len(view)
            self.disk.failed(error)
        self._grew(len(data) - len(view))

    @property
    def lost(self) -> int:
        return self.refused + self.given_up

    def take_from(self, pipe: int, most: int) -> int:
        """The bytes are in the pipe or in the spool at every moment, even if we are killed."""
        moved = splice(pipe, self.spool, most)
        self._grew(moved)
        return moved

    def tail(self) -> bytes:
        return os.pread(self.spool, 65536, max(0, self.size - 65536))

    def close(self) -> None:
        """What still cannot be written is counted as lost."""
        self.is_closed = True
        self.disk.submit(self._finish)

    def _grew(self, count: int) -> None:
        if count:
            self.size, self.grew_at = self.size + count, time.monotonic()
            self.disk.unwritten += count
            self._save_soon()

    def _save_soon(self) -> None:
        if not self.is_queued and not self.is_closed:
            self.is_queued = True
            self.disk.submit(self._save)

    def _retry(self) -> None:
        self.is_queued = False
        self._save_soon()

    def _count_as_written(self, count: int) -> None:
        self.disk.unwritten -= count

    # In the disk's thread.

    def _save(self) -> None:
        self.is_queued = False
        if not self._try_to_append():
            self.is_queued = True
            if self.disk.is_overfull:  # ranks would wait for ever
                self._give_up()
            loop = self.disk.loop
            loop.call_soon_threadsafe(loop.call_later, _RETRY_AFTER, self._retry)

    def _finish(self) -> None:
        if not self._try_to_append():
            self._give_up()
        os.close(self.spool)

    def _try_to_append(self) -> bool:
        try:
            self._append()
        except OSError as error:
            self.disk.failed(error)
            return False
        return True

    def _append(self) -> None:
        if not self.target.parent.is_dir():
            self.target.parent.mkdir(parents=True, exist_ok=True)
        self.file.append(b"")  # which makes it
        length = self.file.stat()[0]
        if length < self.on_disk and self.disk.is_fetched_from and not self.file.limit:
            length = self._put_back(length)
        if length < self.on_disk:
            self.disk.notice(
                f"logs in the run directory {self.disk.path} were removed or cut short. They go on "
                "from here."
            )
        self.on_disk, end = length, self.size
        while self.saved < end:
            data = os.pread(
                self.spool, min(end - self.saved, self.file.limit or _CHUNK, _CHUNK), self.saved
            )
            count = self.file.append(data)
            self.on_disk += count
            self._advance(count)
            self.disk.is_at_work()

    def _put_back(self, length: int) -> int:
        """Write again what was removed, since a client counts on each byte keeping its offset."""
        start = max(length, self.freed)
        with open(self.target, "r+b") as file:
            file.seek(start)
            file.write(os.pread(self.spool, self.saved - start, start))
        return self.saved

    def _give_up(self) -> None:
        count = self.size - self.saved
        self.given_up += count
        self._advance(count)

    def _advance(self, count: int) -> None:
        self.saved += count
        self.disk.loop.call_soon_threadsafe(self._count_as_written, count)
        if self.saved - self.freed >= self.kept + spool.KEPT:
            self.freed = (self.saved - self.kept) // spool.KEPT * spool.KEPT
            release_space(self.spool, self.freed)
