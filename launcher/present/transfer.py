"""A progress bar for a transfer of the job's files. Off a terminal, it is a line now and then."""

import contextlib
import threading
import time
from collections.abc import Iterator

from launcher.client.files.progress import Progress
from launcher.diagnosis.render import duration, size
from launcher.present.console import Console

_WORTH_SHOWING = 0.5
_BETWEEN_LINES = 10
_WIDTH = 20


class Bar:
    def __init__(self, console: Console, label: str = "") -> None:
        self.console, self.label = console, label
        self.began: tuple[float, int] | None = None
        """When it was first seen, and how far it was then."""
        self.said_at = 0.0
        self.is_drawn = False

    def show(self, progress: Progress | None) -> None:
        """Call this a few times a second."""
        now = time.monotonic()
        if not (progress and progress.verb and progress.total):
            self.began = None
            return self._draw("")
        if self.began is None:
            self.began, self.said_at = (now, progress.done), now - 0.8 * _BETWEEN_LINES
        seconds, done = now - self.began[0], min(progress.done, progress.total)
        if seconds < _WORTH_SHOWING:
            return
        share, rate = done / progress.total, (done - self.began[1]) / seconds
        figures = f"{share:.0%} of {size(progress.total)}"
        if rate > 0:
            figures += f", {size(rate)}/s, {duration((progress.total - done) / rate)} left"
        head = f"{self.label}launch: {progress.verb} the job's files"
        if self.console.screen_for(2):
            self._draw(f"{head} [{'#' * round(share * _WIDTH):{_WIDTH}}] {figures}")
        elif now - self.said_at >= _BETWEEN_LINES:
            self.said_at = now
            self.console.say(f"{head}: {figures}")

    def _draw(self, text: str) -> None:
        screen = self.console.screen_for(2)
        if screen and (text or self.is_drawn):
            with self.console.lock:
                screen.set_status(text)
        self.is_drawn = bool(text)


@contextlib.contextmanager
def showing(progress: Progress, console: Console) -> Iterator[None]:
    bar, is_over = Bar(console), threading.Event()

    def show() -> None:
        while not is_over.wait(0.1):
            bar.show(progress)
        bar.show(None)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
