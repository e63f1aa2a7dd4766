"""torchelastic's `start_processes` interface, carried out by our agent. See docs/python.md."""

from launcher.elastic.context import (
    MultiprocessContext,
    PContext,
    RunProcsResult,
    SignalException,
    SubprocessContext,
    start_processes,
)
from launcher.elastic.failures import ChildFailedError, ErrorHandler, ProcessFailure, record
from launcher.elastic.logs import DefaultLogsSpecs, Std, to_map

__all__ = [
    "ChildFailedError", "DefaultLogsSpecs", "ErrorHandler", "MultiprocessContext", "PContext",
    "ProcessFailure", "RunProcsResult", "SignalException", "Std", "SubprocessContext", "record",
    "start_processes", "to_map",
]  # fmt: skip
