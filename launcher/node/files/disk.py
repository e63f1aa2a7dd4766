"""The run directory, as an agent uses it: only through one thread, which may be held up for ever.

A slow, full, moved or deleted directory is named at once, and holds up nothing but that thread.
"""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from launcher.model.events import Event
from launcher.model.job import Job
from launcher.runs import presence
from launcher.runs.directory import CONFIG, EVENTS, FOUND, RunDir
from launcher.runs.files import write_file
from launcher.runs.start import Start

T = TypeVar("T")

_SLOW_AFTER = 2
_MOST_UNWRITTEN = 256 << 20


class Disk:
    def __init__(
        self, job: Job, node: str, notice: Callable[[str], None], moved: Callable[[str], None]
    ) -> None:
        """`notice` tells the user. `moved` gets the directory's new path."""
        self.loop = asyncio.get_running_loop()
        self.path, self.node, self.on_notice, self.on_moved = job.run_dir, node, notice, moved
        self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self.run = RunDir(f"/proc/self/fd/{self.fd}")
        """It stays the same directory, whatever that is renamed to."""
        self.start = Start(self.run, job.resumed)
        self.real_path = os.readlink(self.run.path)
        self.info = self.run.info()
        self.is_fetched_from = bool(job.client_run_dir)
        """A client copies it, and knows it by its path and by offsets in its files."""
        self.record: dict[Path, IO[bytes]] = {}
        """Its files, held open so that we can put them back if the script empties its folder."""
        self.thread = ThreadPoolExecutor(1, "disk")
        self.busy_since: float | None = None
        self.stalled_since: float | None = None
        self.unwritten = 0
        """Bytes of the ranks' output that wait in memory."""
        self.overfull_since: float | None = None
        self.error: str | None = None
        """Why the last write failed, if it did."""
        self.refreshed_at = time.monotonic()
        self.has_left = False

    def inside(self, path: Path) -> Path:
        """For a path in the directory, one that survives its being moved."""
        return self.run.path / path.relative_to(self.path)

    # From the loop.

    def submit(self, work: Callable[[], T]) -> "Future[T | None]":
        """In order with all other work. The result is None after an OSError, which is told."""
        future = self.thread.submit(self._do, work)
        future.add_done_callback(self._raise_a_bug)
        return future

    async def call(self, work: Callable[[], T]) -> T | None:
        return await asyncio.shield(asyncio.wrap_future(self.submit(work)))

    async def catch_up(self) -> None:
        """Wait until all that was submitted is done, unless the disk has stopped answering."""
        done = asyncio.wrap_future(self.submit(lambda: None))
        while not done.done() and not self.is_stalled:
            await asyncio.wait([done], timeout=0.2)

    @property
    def is_stalled(self) -> bool:
        return self.stalled_since is not None

    @property
    def is_overfull(self) -> bool:
        return self.unwritten > _MOST_UNWRITTEN

    def check(self) -> None:
        """Call this a few times a second."""
        now, where = time.monotonic(), f"the run directory {self.path}, on {os.uname().nodename},"
        self.overfull_since = (self.overfull_since or now) if self.is_overfull else None
        since = min(filter(None, (self.busy_since, self.overfull_since)), default=now)
        if now - since >= _SLOW_AFTER and not self.is_stalled:
            self.stalled_since = since
            self.on_notice(
                f"{where} is slow or frozen. The job goes on with its timeouts paused, and its "
                "output waits in memory."
            )
        elif now - since < _SLOW_AFTER and self.stalled_since is not None:
            self.on_notice(f"{where} is working again, after {now - self.stalled_since:.0f} s")
            self.stalled_since = None

    # In the thread.

    def notice(self, text: str) -> None:
        self.loop.call_soon_threadsafe(self.on_notice, text)

    def _raise_a_bug(self, future: "Future[T | None]") -> None:
        if not future.cancelled() and future.exception():
            self.loop.call_soon_threadsafe(future.result)

    def _do(self, work: Callable[[], T]) -> T | None:
        self.busy_since = time.monotonic()
        try:
            self._follow()
            try:
                return work()
            except FileNotFoundError:
                if self.start.path.exists():
                    raise
            self._make_the_record_again()  # the script has emptied its output folder
            return work()
        except OSError as error:
            self.failed(error)
            return None
        finally:
            self.busy_since = None

    def failed(self, error: OSError) -> None:
        if self.error != error.strerror:
            self.error = error.strerror
            self.notice(
                f"cannot write to the run directory {self.path}: {error.strerror}. The job goes "
                "on, and so does the console, but its files are incomplete until this is put right."
            )

    def is_at_work(self) -> None:
        """Work that is long but getting on calls this between its parts."""
        self.busy_since = time.monotonic()

    def _follow(self) -> None:
        """Notice that the directory has been moved or deleted."""
        real_path = os.readlink(self.run.path)
        if real_path == self.real_path:
            return
        what = "moved"
        if real_path == f"{self.real_path} (deleted)":
            if self.is_fetched_from:
                return self._make_again(self.real_path)
            # Not in the same place, which the user may have cleared for another run.
            what, real_path = "deleted", f"{self.real_path}-rest-{self.info.get('token', '')[:4]}"
            self._make_again(real_path)
        self.notice(f"the run directory {self.path} was {what}. The job goes on in {real_path}.")
        self.real_path = real_path
        self.loop.call_soon_threadsafe(self.on_moved, real_path)

    def _make_again(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        os.dup2(fd, self.fd, inheritable=False)
        os.close(fd)
        self._make_the_record_again()

    def append_event(self, event: Event) -> None:
        self.run.append_events(event)
        if self.run.own / EVENTS not in self.record:
            self._hold_the_record()

    def _make_the_record_again(self) -> None:
        self.start.mail.mkdir(parents=True, exist_ok=True)
        for path, file in self.record.items():
            status = os.fstat(file.fileno())
            data = os.pread(file.fileno(), status.st_size, 0)
            write_file(path, data, private=not status.st_mode & 0o044, keep=True)
            file.close()
        self.record.clear()
        self.run.write_info(self.info, keep=True)
        self.start.nodes.arrive(self.node, [os.getpid()])
        self._hold_the_record()

    def _hold_the_record(self) -> None:
        paths = [self.run.own / name for name in (CONFIG, EVENTS, FOUND)]
        paths += [self.start.submitted_file, self.start.way_in]
        for path in paths:
            if path not in self.record and path.exists():
                self.record[path] = path.open("rb")

    def show_presence(self) -> None:
        """Call this a few times a second."""
        if self.has_left:
            return
        if not os.path.exists(self.start.nodes.folder / self.node):
            self._make_the_record_again()
        if time.monotonic() - self.refreshed_at >= presence.REFRESH_EVERY:
            self.refreshed_at = time.monotonic()
            self.start.nodes.refresh(self.node)
