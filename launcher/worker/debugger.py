"""Tell the agent when a debugger has a rank, and let one rank at a time read the terminal."""

from __future__ import annotations

import fcntl
import functools
import os
import sys
from collections.abc import Callable

from . import threads
from .debug import swallow

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DEBUGPY_WAITS = ("do_wait_suspend", "wait_for_ready_to_run", "_wait_for_attach")


def debugpy_holds(thread: int | None) -> bool:
    """Whether the thread stands at one of debugpy's breakpoints, or waits for its client."""
    if "pydevd" not in sys.modules:
        return False
    frame = threads.current_frames().get(thread or 0)
    while frame is not None:
        code = frame.f_code
        if code.co_name in _DEBUGPY_WAITS and code.co_filename.endswith("pydevd.py"):
            return True
        frame = frame.f_back
    return False


def _has_no_input() -> bool:
    """False if the rank's command has given it a file or a pipe to read."""
    return os.path.samestat(os.fstat(0), os.stat(os.devnull))


class RelayedInput:
    """On another machine than the user's, the debugger reads a pipe that the agent writes to."""

    def __init__(self) -> None:
        self.writer: int | None = None
        self.file: Any = None
        self.original: Any = None

    def begin(self) -> None:
        if self.file is None and os.environ.get("LAUNCH_RELAYS_INPUT") and _has_no_input():
            os.register_at_fork(after_in_child=self.end)  # a child's copy would keep the pipe open
            reader, self.writer = os.pipe()
            self.file = open(reader, errors="replace")  # noqa: SIM115 (until `finish`)
        if self.file and sys.stdin is not self.file:  # torch's own debugger replaces it each time
            self.original, sys.stdin = sys.stdin, self.file

    def end(self) -> None:
        """The debugger comes to the end of its input."""
        writer, self.writer = self.writer, None
        if writer is not None:
            os.close(writer)

    def finish(self) -> None:
        self.end()
        if self.file:
            if sys.stdin is self.file:
                sys.stdin = self.original
            self.file.close()
        self.file = None


def install(pdb: Any, send: Callable[..., None], relayed: RelayedInput) -> None:
    turn: list[int] = []

    def acquire() -> None:
        relayed.begin()
        if not turn and "LAUNCH_LOG_DIR" in os.environ:
            send("debugger", state="waiting")
            turn.append(os.open(os.path.dirname(os.environ["LAUNCH_LOG_DIR"]), os.O_RDONLY))
            with swallow(OSError):
                fcntl.flock(turn[0], fcntl.LOCK_EX)
            send("debugger", state="active", pipe=relayed.writer)

    def release(state: str) -> None:
        if turn:
            send("debugger", state=state)
            relayed.finish()
            if state != "quit":  # nobody else should be prompted while the job ends
                os.close(turn.pop())

    def before(method: str, action: Callable[[], None]) -> None:
        original = getattr(pdb.Pdb, method)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with swallow(OSError):
                action()
            return original(*args, **kwargs)

        setattr(pdb.Pdb, method, wrapper)

    before("interaction", acquire)
    before("set_continue", lambda: release("left"))
    before("set_quit", lambda: release("quit"))
