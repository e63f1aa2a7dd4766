"""`LAUNCH_DEBUG=1`: log the errors that the launcher catches and carries on after."""

from __future__ import annotations

import contextlib
import os
from types import TracebackType

ENABLED = os.environ.get("LAUNCH_DEBUG", "0") not in ("", "0")


def log(text: str) -> None:
    """Write a line to stderr if debugging is on."""
    if ENABLED:
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"launch debug [{os.getpid()}]: {text}\n"))


class swallow:
    """Like `contextlib.suppress`, but the debug log shows what was suppressed."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self.kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, self.kinds):
            return False
        if ENABLED:
            log(f"swallowed {type(error).__name__}: {error} ({_path(trace)})")
        return True


def _path(trace: TracebackType | None) -> str:
    """The lines from where the error was caught to where it was raised."""
    places = []
    while trace is not None:
        file = os.sep.join(trace.tb_frame.f_code.co_filename.split(os.sep)[-2:])
        places.append(f"{file}:{trace.tb_lineno}")
        trace = trace.tb_next
    return " > ".join(places)
