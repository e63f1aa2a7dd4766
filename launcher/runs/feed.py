"""A run's events and logs, as a console reads them."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from launcher.model.events import Event
from launcher.runs.directory import RunDir
from launcher.worker.debug import swallow
from launcher.worker.kernel import release_space


@dataclass(frozen=True)
class Growth:
    size: int = 0
    written_at: int = 0


@functools.cache
def _cleaner() -> ThreadPoolExecutor:
    """So that the console does not wait for the disk."""
    return ThreadPoolExecutor(1)


class Feed:
    """Logs are named by their path in the run directory."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    def events(self, offset: int) -> tuple[list[Event], int]:
        return self.run.read_events(offset)

    def look(self, log: str) -> Growth:
        return Growth(*self.run.open_log(log).stat())

    def read(self, log: str, offset: int, most: int) -> bytes:
        return self.run.open_log(log).read(offset, most)

    def resumes_at(self, log: str) -> int:
        """After `read` has found nothing before the log's end: where there is something again."""
        return self.run.open_log(log).start()

    def finished_with(self, log: str) -> bool:
        """The console has shown it, and its attempt has ended. False if more may yet turn up."""
        return False

    def close(self) -> None:
        pass

    def discard(self, log: str, length: int | None = None) -> None:
        """Free the start of a file that has been shown, or with no `length`, all of it."""
        _cleaner().submit(self._discard, log, length)

    def _discard(self, log: str, length: int | None) -> None:
        with swallow(OSError):
            if length is None:
                (self.run.path / log).unlink(missing_ok=True)
            else:
                with open(self.run.path / log, "r+b") as file:
                    release_space(file.fileno(), length)
