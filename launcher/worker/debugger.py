"""Tell the agent when pdb has a rank, and let one rank at a time read the terminal."""

from __future__ import annotations

import fcntl
import functools
import os
from collections.abc import Callable

from .debug import swallow

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(pdb: Any, send: Callable[..., None]) -> None:
    turn: list[int] = []

    def acquire() -> None:
        if not turn and "LAUNCH_RANK_DIR" in os.environ:
            send("debugger", state="waiting")
            turn.append(os.open(os.path.dirname(os.environ["LAUNCH_RANK_DIR"]), os.O_RDONLY))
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
