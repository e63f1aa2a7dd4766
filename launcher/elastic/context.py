"""`start_processes`, and the handle that it returns."""

import errno
import os
import secrets
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from launcher import embedded
from launcher.client import calling
from launcher.config.interpolate import escape
from launcher.elastic.failures import ProcessFailure
from launcher.elastic.logs import DefaultLogsSpecs, Std, to_map
from launcher.model.events import RanksStarted
from launcher.model.report import Report
from launcher.planning.prepare import preview
from launcher.registry import installed

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Of what a plan sets, these make the observer work. The rest are for the caller to set or not.
_KEPT = (
    "LAUNCH_RANK_DIR",
    "LAUNCH_LOG_DIR",
    "LAUNCH_AGENT",
    "LAUNCH_OBSERVERS",
    "LAUNCH_BOOT",
    "PYTHONPATH",
    "TORCHELASTIC_ERROR_FILE",
)


class SignalException(Exception):
    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg)
        self.sigval = sigval


@dataclass
class RunProcsResult:
    return_values: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, ProcessFailure] = field(default_factory=dict)
    stdouts: dict[int, str] = field(default_factory=dict)
    stderrs: dict[int, str] = field(default_factory=dict)

    def is_failed(self) -> bool:
        return bool(self.failures)


class PContext:
    def __init__(
        self,
        name: str,
        running: embedded.Running,
        redirected: dict[int, Std],
        temporary: bool,
        is_program: bool,
    ) -> None:
        self.name, self.nprocs = name, len(redirected)
        self._running, self._temporary, self._is_program = running, temporary, is_program
        self._lock = threading.RLock()
        self._result: RunProcsResult | None = None
        self._handlers: dict[int, Any] = {}
        self._pids: dict[int, int] = {}

        def paths(stream: Std) -> dict[int, str]:
            log = running.run.log
            return {
                r: str(log(0, r, stream)) if std & stream else "" for r, std in redirected.items()
            }

        self.stdouts, self.stderrs = paths(Std.OUT), paths(Std.ERR)
        self.error_files = {r: f"{running.run.attempt(0)}/{r}/error.json" for r in redirected}
        while not self._pids:
            report = running.poll()
            for event in running.run.read_events()[0]:
                if isinstance(event, RanksStarted):
                    self._pids |= {int(rank): pid for rank, pid in event.pids.items()}
            if report:
                self._pids = {rank.rank: rank.pid or 0 for rank in report.ranks}
                break
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, _raise) for number in _ENDING}

    def pids(self) -> dict[int, int]:
        return dict(self._pids)

    def wait(self, timeout: float = -1, period: float = 1) -> RunProcsResult | None:
        """None if `timeout` passes first; negative waits for ever. We need no `period`."""
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                report = self._running.poll(0)
                if report:
                    return self._finish(report)
            if timeout >= 0 and time.monotonic() >= deadline:
                return None
            time.sleep(0.02)

    def close(self, death_sig: int | None = None, timeout: float = 30) -> None:
        """Signal the processes, and kill those that are left after `timeout`."""
        handle = self._running.handle
        with self._lock:
            if self._running.poll(0) is None:
                if (death_sig or signal.SIGTERM) in _ENDING:
                    handle.stop(death_sig or signal.SIGTERM)
                else:
                    timeout = 0
        if self.wait(timeout) is None:
            handle.kill()
            self.wait()

    def _finish(self, report: Report) -> RunProcsResult:
        if threading.current_thread() is threading.main_thread():
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._result is None:
            run, result = self._running.run, RunProcsResult({}, {}, self.stdouts, self.stderrs)
            if report.cause is None:
                result.return_values = calling.collect(run, report)
            else:
                codes = {rank.rank: rank.exit_code for rank in report.ranks}
                # As in torch, programs that we had to stop count as failures, and functions do not.
                stopped = [rank for rank, code in codes.items() if code and self._is_program]
                for rank in dict.fromkeys([*(report.cause.ranks or range(self.nprocs)), *stopped]):
                    pid, code = self._pids.get(rank, 0), codes.get(rank) or 1
                    result.failures[rank] = ProcessFailure(rank, pid, code, self.error_files[rank])
            shutil.rmtree(run.path if self._temporary else run.path / "call", ignore_errors=True)
            self._result = result
        return self._result


class MultiprocessContext(PContext):
    """That of a function."""


class SubprocessContext(PContext):
    """That of a program."""


def _raise(number: int, frame: object) -> None:
    raise SignalException(f"Process {os.getpid()} got signal: {number}", signal.Signals(number))


def start_processes(
    name: str,
    entrypoint: Callable[..., Any] | str,
    args: dict[int, tuple[Any, ...]],
    envs: dict[int, dict[str, str]],
    logs_specs: DefaultLogsSpecs,
    log_line_prefixes: dict[int, str] | None = None,
    start_method: str = "spawn",
    numa_options: object = None,
    duplicate_stdout_filters: list[str] | None = None,
    duplicate_stderr_filters: list[str] | None = None,
) -> PContext:
    """Start a copy of a function or a program for each key of `args`."""
    count = len(args)
    for what, given in (("args", args), ("envs", envs)):
        if set(given) != set(range(count)):
            raise RuntimeError(
                f"{what}, local rank mapping mismatch: {sorted(given)} is not 0 to {count - 1}"
            )
    if start_method not in ("spawn", "fork", "forkserver"):
        raise ValueError(f"cannot find context for {start_method!r}")
    if numa_options is not None:
        raise ValueError(
            "numa_options cannot be honoured. Use launcher.run with accelerator.bind_cpus=true."
        )
    if not callable(entrypoint) and not shutil.which(entrypoint):
        code = errno.EACCES if os.path.exists(entrypoint) else errno.ENOENT
        raise OSError(code, os.strerror(code), entrypoint)
    temporary = logs_specs.root_log_dir == os.devnull
    teed = to_map(Std.NONE if temporary else logs_specs.tee, count)
    hidden = to_map(Std.NONE if temporary else logs_specs.redirects, count)
    wanted = logs_specs.local_ranks_filter or range(count)
    shown = {r: (3 & ~int(hidden[r]) | int(teed[r])) if r in wanted else 0 for r in range(count)}
    kind = "function" if callable(entrypoint) else "program"
    packed = calling.pack({kind: entrypoint, "args": dict(args), "envs": envs})
    folder = f"{envs[0].get('TORCHELASTIC_RUN_ID', 'test_run_id')}_{secrets.token_hex(4)}"
    root = tempfile.gettempdir() if temporary else logs_specs.root_log_dir
    keys: dict[str, object] = {
        "backend": "local",
        "backend.detach": False,
        "accelerator": "cpu",
        "framework": "none",
        "topology.processes_per_node": count,
        "job.name": escape(name),
        "job.warm_start": "auto" if callable(entrypoint) and start_method != "spawn" else "false",
        "timeouts.shutdown": 30,
        "run.dir": escape(os.path.join(root, folder)),
        "logs.console": ",".join(f"{rank}:{streams}" for rank, streams in shown.items()),
        "logs.filter_stdout": [escape(each) for each in duplicate_stdout_filters or ()],
        "logs.filter_stderr": [escape(each) for each in duplicate_stderr_filters or ()],
    }
    if callable(entrypoint):
        keys["job.env.PYTHONPATH"] = escape(embedded.search_path())
    command = [embedded.GENERATED_MAIN]
    for variable in preview(embedded.configure(command, implied=keys), installed()).ranks[0].env:
        if variable not in _KEPT:
            inherited = os.environ.get(variable)
            keys[f"job.env.{variable}"] = None if inherited is None else escape(inherited)

    def prefix(rank: int, stream: int) -> str:
        return (
            (log_line_prefixes or {}).get(rank, f"[{name}{rank}]:") if teed[rank] & stream else ""
        )

    running = embedded.Running(
        embedded.configure(command, implied=keys), packed.files, True, prefix
    )
    redirected = {rank: hidden[rank] | teed[rank] for rank in range(count)}
    context = MultiprocessContext if callable(entrypoint) else SubprocessContext
    return context(name, running, redirected, temporary, not callable(entrypoint))
