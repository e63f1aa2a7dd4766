"""Give what is typed at a client to the debuggers in this node's ranks."""

import asyncio
import os

from launcher.node.inspect.links import Link
from launcher.worker.debug import swallow

_FOR_A_CLIENT = 15
"""Seconds. With no sign of one for so long, a debugger comes to the end of its input."""


class Prompts:
    def __init__(self) -> None:
        self.open: dict[int, tuple[Link, int]] = {}
        """By rank: its link, and its own descriptor for the pipe that its debugger reads."""
        self.timer: asyncio.TimerHandle | None = None
        self.were_closed = False
        """By us, since the ranks are being stopped. A debugger that quits then decides nothing."""

    def note(self, rank: int, link: Link, pipe: int | None) -> None:
        self.open.pop(rank, None)
        if pipe is not None:
            self.open[rank] = link, pipe
            self.hear_of_a_client()

    def hear_of_a_client(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = asyncio.get_running_loop().call_later(_FOR_A_CLIENT, self._end_all)

    def type(self, rank: int, text: bytes, is_the_end: bool) -> None:
        if rank not in self.open:
            return
        link, pipe = self.open[rank]
        with swallow(OSError):
            if text and link.open:
                writer = os.open(f"/proc/{link.pid}/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK)
                with open(writer, "wb", buffering=0) as file:
                    file.write(text)
        if is_the_end:
            self.open.pop(rank)[0].end_input()

    def close(self) -> None:
        self.were_closed |= bool(self.open)
        self._end_all()

    def _end_all(self) -> None:
        for rank in list(self.open):
            self.type(rank, b"", is_the_end=True)
