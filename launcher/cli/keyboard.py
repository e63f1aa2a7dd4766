"""Read what the user types, at times when no rank of this machine does."""

import contextlib
import os
import select
import termios
import tty
from typing import Any


def is_ours() -> bool:
    """Whether stdin is a terminal that we may read. A job in the background would be stopped."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class Keyboard:
    def __init__(self) -> None:
        self.has_ended = False
        self.settings: list[Any] | None = None

    def __enter__(self) -> "Keyboard":
        return self

    def __exit__(self, *error: object) -> None:
        self.take_lines()

    def read(self) -> bytes | None:
        """None if nothing has been typed, and nothing at the end of the input."""
        if self.has_ended or (os.isatty(0) and not is_ours()):
            return None
        with contextlib.suppress(OSError):
            if select.select([0], [], [], 0)[0]:
                data = os.read(0, 4096)
                self.has_ended = not data and not os.isatty(0)
                return data
        return None

    def take_single_keys(self) -> None:
        """What was typed before is dropped, since it was meant for the program."""
        if self.settings is None and is_ours():
            self.settings = termios.tcgetattr(0)
            tty.setcbreak(0, termios.TCSAFLUSH)

    def take_lines(self) -> None:
        if self.settings and is_ours():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self.settings)
        self.settings = None
