"""How a process failed, and `record`, which writes that down."""

import faulthandler
import functools
import json
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_UNKNOWN = "<N/A>"


@dataclass
class ProcessFailure:
    local_rank: int
    pid: int
    exitcode: int
    error_file: str
    error_file_data: dict[str, Any] = field(init=False)
    message: Any = field(init=False)
    timestamp: int = field(init=False)

    def __post_init__(self) -> None:
        self.error_file_data, self.timestamp = {"message": "<NONE>"}, int(time.time())
        if not os.path.isfile(self.error_file):
            self.error_file = _UNKNOWN
            by_signal = f"Signal {-self.exitcode} ({self.signal_name()}) received by PID {self.pid}"
            self.message = by_signal if self.exitcode < 0 else f"Exited with code {self.exitcode}"
            return
        with open(self.error_file) as file:
            self.error_file_data = json.load(file)
        self.message = self.error_file_data["message"]
        holder = (
            self.message["extraInfo"] if isinstance(self.message, dict) else self.error_file_data
        )
        self.timestamp = int(holder.get("timestamp", 0))

    def signal_name(self) -> str:
        with suppress(ValueError):
            return signal.Signals(-self.exitcode).name
        return _UNKNOWN


class ChildFailedError(Exception):
    """Raise it inside a `record`ed function to pass the first failure on as that function's."""

    def __init__(self, name: str, failures: dict[int, ProcessFailure]) -> None:
        self.name, self.failures = name, failures
        rank, first = self.get_first_failure()
        super().__init__(
            f"{name} FAILED; first rank {rank}, exit code {first.exitcode}: {first.message}"
        )

    def get_first_failure(self) -> tuple[int, ProcessFailure]:
        return min(self.failures.items(), key=lambda item: item[1].timestamp)


class ErrorHandler:
    """Writes an exception to $TORCHELASTIC_ERROR_FILE. `record` takes a subclass."""

    def initialize(self) -> None:
        with suppress(RuntimeError, ValueError, OSError):  # stderr may be no file
            faulthandler.enable()

    def record_exception(self, e: BaseException) -> None:
        stack = "".join(traceback.format_exception(e))
        extra = {"py_callstack": stack, "timestamp": str(int(time.time()))}
        _write({"message": {"message": f"{type(e).__name__}: {e}", "extraInfo": extra}})


def _write(data: dict[str, Any]) -> None:
    with suppress(KeyError, OSError), open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
        json.dump(data, file)


def record(
    fn: Callable[_P, _T], error_handler: ErrorHandler | None = None
) -> Callable[_P, _T | None]:
    """Write an exception to $TORCHELASTIC_ERROR_FILE on its way out. Our ranks need no decorator
    for that; this serves code that may also run under something else."""
    handler = error_handler or ErrorHandler()

    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        handler.initialize()
        try:
            return fn(*args, **kwargs)
        except SystemExit as leaving:
            if leaving.code == 0:
                return None
            raise
        except Exception as error:
            first = error.get_first_failure()[1] if isinstance(error, ChildFailedError) else None
            if first and first.error_file != _UNKNOWN:
                _write(first.error_file_data)
            else:
                handler.record_exception(error)
            raise

    return wrapper
