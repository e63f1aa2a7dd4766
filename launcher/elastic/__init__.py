"""torchelastic's `start_processes` interface, carried out by our agent. See docs/python.md."""

from launcher.elastic.context import PContext, RunProcsResult, SignalException, start_processes
from launcher.elastic.failures import ChildFailedError, ProcessFailure, record
from launcher.elastic.logs import DefaultLogsSpecs, Std, to_map

__all__ = [
    "ChildFailedError", "DefaultLogsSpecs", "PContext", "ProcessFailure", "RunProcsResult",
    "SignalException", "Std", "record", "start_processes", "to_map",
]  # fmt: skip
