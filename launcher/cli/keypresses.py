"""Read single keys from the terminal, without waiting for Enter."""

import contextlib
import os
import select
import termios
import tty
from collections.abc import Callable, Iterator

from launcher.worker.debug import swallow


@contextlib.contextmanager
def as_they_are_pressed() -> Iterator[Callable[[], bytes]]:
    """Gives a function that returns at once with the keys pressed since its last call."""
    if not _is_in_the_foreground():
        yield lambda: b""
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield _pressed
    finally:
        with swallow(termios.error):  # the terminal may have hung up
            if _is_in_the_foreground():
                termios.tcsetattr(0, termios.TCSANOW, before)


def _is_in_the_foreground() -> bool:
    """A process in the background is stopped if it reads from its terminal, or changes it."""
    with swallow(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


def _pressed() -> bytes:
    with swallow(OSError):
        if _is_in_the_foreground() and select.select([0], [], [], 0)[0]:
            return os.read(0, 1024)
    return b""
