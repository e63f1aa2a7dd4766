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


def install(pdb: Any, send: Callable[..., None]) -> None:
    turn: list[int] = []

    def acquire() -> None:
        if not turn and "LAUNCH_LOG_DIR" in os.environ:
            send("debugger", state="waiting")
            turn.append(os.open(os.path.dirname(os.environ["LAUNCH_LOG_DIR"]), os.O_RDONLY))
            with swallow(OSError):
                fcntl.flock(turn[0], fcntl.LOCK_EX)
            send("debugger", state="active")

    def release(state: str) -> None:
        if turn:
            send("debugger", state=state)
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
