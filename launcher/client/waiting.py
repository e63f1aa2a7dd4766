"""No command waits for long without saying what for."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.worker.debug import swallow

Say = Callable[[str], None]
_WORTH_SAYING = 3


def on_stderr(text: str) -> None:
    with swallow(OSError, ValueError):
        print(f"launch: {text}", file=sys.stderr, flush=True)


@dataclass(eq=False)
class _Wait:
    what: Callable[[], str]
    say: Say
    since: float


class _Watcher(threading.Thread):
    """A thread, because the wait may be inside a plugin's call."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.waits: list[_Wait] = []

    def run(self) -> None:
        while True:
            time.sleep(0.5)
            due = [
                each for each in list(self.waits) if time.monotonic() - each.since > _WORTH_SAYING
            ]
            for each in due:
                each.since = float("inf")
            if due and (what := due[-1].what()):  # the innermost
                due[-1].say(f"waiting for {what}")


_watcher: _Watcher | None = None


@contextlib.contextmanager
def waiting_for(what: str | Callable[[], str], say: Say = on_stderr) -> Iterator[None]:
    global _watcher
    if _watcher is None or not _watcher.is_alive():
        _watcher = _Watcher()
        with swallow(RuntimeError):  # no more threads are allowed
            _watcher.start()
    wait, waits = (
        _Wait(what if callable(what) else lambda: what, say, time.monotonic()),
        _watcher.waits,
    )
    waits.append(wait)
    try:
        yield
    finally:
        waits.remove(wait)
