"""Watches one rank from inside, and answers its agent. Plugins add what their framework knows."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import ModuleType

from . import calls, debugger, frames, ranges
from .imports import ImportWatcher
from .kernel import memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Real-time, so that it is none of the signals that scripts and schedulers use.
STACK_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 11


class Observer:
    """What a provider's `install(observer)` is given.

    `install` may run in the warm-start template, before the process is any rank, so read the
    rank's variables only in callbacks.
    """

    def __init__(self) -> None:
        self.after_fork: list[Callable[[], None]] = []
        """Called in each rank that was forked from the template, to reseed for instance."""
        self.holders: list[str] = []
        """Modules whose globals keep connections open. Emptying them shortens a warm exit."""
        self.progress: Callable[[], tuple[object, bool]] = lambda: (None, False)
        """A value that changes when collectives complete, and whether one is pending. Cheap."""
        self.operations: Callable[[bool], list[dict[str, Any]]] = lambda dump: []
        """The latest collectives as fields of `Operation`; also writes a dump file when asked."""
        self.joined = False
        self.failed = False
        """Whether the process is known to be exiting with an error."""
        self._calls = calls.CallLog()
        self._imports = ImportWatcher()
        self._link: socket.socket | None = None
        self._lock = _thread.RLock()
        self._main_thread = _thread.get_ident()
        self._closed = False
        self._left_at: float | None = None
        self._error: dict[str, Any] | None = None
        self._last_failure: dict[str, Any] | None = None
        # What was being handled when each of those two was raised.
        self._behind_error: list[dict[str, Any]] = []
        self._behind_failure: list[dict[str, Any]] = []
        self._exit: dict[str, Any] = {}

    # For plugins.

    def on_import(self, module: str, callback: Callable[[ModuleType], None]) -> None:
        self._imports.add(module, callback)

    def begin(
        self,
        name: str,
        group: str,
        members: str,
        seq: int,
        size: str = "",
        peer: int = -1,
        site: str = "",
    ) -> int:
        """Record that a blocking call starts. Pass the result to `end`."""
        return self._calls.begin(name, group, members, seq, size, peer, site)

    def end(self, call: int, error: BaseException | None = None) -> None:
        if error is None or isinstance(error, (TypeError, ValueError)):  # those never left the rank
            self._last_failure, self._behind_failure = None, []
            self._calls.memory[call] = calls.DONE if error is None else calls.REFUSED
        else:
            self._behind_failure = frames.chain(error.__context__)
            self._last_failure = frames.error(error)
            self._calls.memory[call] = calls.FAILED

    @staticmethod
    def members(ranks: list[int]) -> str:
        return ranges.compress(ranks, strides=True)

    @staticmethod
    def call_site() -> dict[str, Any] | None:
        return next((f for f in reversed(frames.stack(sys._getframe())) if f["user"]), None)

    def join(self) -> None:
        """This process is the one that takes part in the job, whichever started it."""
        self._left_at = None
        with contextlib.suppress(Exception):
            self._connect()

    def leave(self) -> None:
        """It will make no more collective calls."""
        self._left_at = time.monotonic()

    def report(self) -> None:
        """Tell the agent how things stand, ahead of something that may block or kill us."""
        with contextlib.suppress(Exception):
            uncaught = getattr(sys, "last_value", None)
            if uncaught is not None and self._error is None and self._exiting():
                self._raised(uncaught)  # the script replaced sys.excepthook
            self._send("snapshot", **self._snapshot(dump=self.failed))

    # For start.py.

    def load_plugins(self) -> None:
        for number, path in enumerate(json.loads(os.environ.get("LAUNCH_OBSERVERS", "[]"))):
            with contextlib.suppress(Exception):
                package = ModuleType(f"_launch_plugin{number}")
                package.__path__ = [os.path.dirname(path)]
                sys.modules[package.__name__] = package
                frames.OURS.append(path)
                name = f"{package.__name__}.{os.path.basename(path)[:-3]}"
                __import__(name, fromlist=["install"]).install(self)
                ours = (m for n, m in sys.modules.items() if n.startswith(f"{package.__name__}."))
                frames.OURS.extend(str(module.__file__) for module in ours)
        self.on_import("pdb", lambda pdb: debugger.install(pdb, self._send))
        atexit.register(self._at_exit)  # first registered, so last to run
        os.register_at_fork(after_in_child=self._in_child)
        # Before any import, so that libraries which wrap these or keep a reference get ours.
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        self._sys_exit, sys.exit = sys.exit, self._on_exit

    def start(self) -> None:
        """The first Python in a rank's process tree speaks for it, until another calls `join`."""
        folder = os.environ.get("LAUNCH_RANK_DIR")
        if folder and os.environ.get("LAUNCH_OBSERVED") != folder:
            os.environ["LAUNCH_OBSERVED"] = folder
            self.join()

    # The link to the agent.

    def _connect(self) -> None:
        if self._link is not None:
            return
        link = socket.socket(socket.AF_UNIX)
        link.settimeout(None)
        link.connect(f"\0{os.environ['LAUNCH_AGENT']}")
        stacks = memory_file("launch-stacks")
        faulthandler.register(STACK_SIGNAL, stacks)
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        hello = {"type": "hello", "pid": os.getpid(), "folder": os.environ["LAUNCH_RANK_DIR"]}
        socket.send_fds(link, [json.dumps(hello).encode() + b"\n"], [self._calls.share(), stacks])
        self._link, self._main_thread = link, _thread.get_ident()
        # Not a threading.Thread, which the script would see. It starts with every signal blocked,
        # or the kernel could hand it one that should have interrupted the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, (link,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _send(self, kind: str, **fields: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._link is not None:
                message = json.dumps({"type": kind, **fields}).encode() + b"\n"
                self._link.sendall(message, socket.MSG_NOSIGNAL)

    def _serve(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while request := link.recv(1):
                # Holding the lock keeps the interpreter from finalising while we are in C++.
                with self._lock, contextlib.suppress(Exception):
                    if self._closed:
                        return
                    if request == b"p":
                        progress, pending = self.progress()
                        self._send("pulse", progress=str(progress), pending=pending)
                    else:
                        self._send("snapshot", asked=True, **self._snapshot(request == b"d"))

    def _in_child(self) -> None:
        self._lock = _thread.RLock()
        if self._link is not None:
            self._link.close()
            self._link, self._calls = None, calls.CallLog()

    def _snapshot(self, dump: bool) -> dict[str, Any]:
        if self._link is None:
            return {}
        operations = []
        with contextlib.suppress(Exception):
            operations = self.operations(dump)
        by_thread: dict[int, Any] = getattr(sys, "_current_exceptions", lambda: {})()
        handled = by_thread.get(self._main_thread)
        handled = handled[1] if isinstance(handled, tuple) else handled
        handling = (
            self._behind_error if self._error else self._behind_failure or frames.chain(handled)
        )
        return {
            "stack": frames.stack(sys._current_frames().get(self._main_thread)),
            "operations": operations,
            "joined": self.joined,
            "left_at": self._left_at,
            "error": self._error,
            "handling": handling,
            "final": self._closed or self._error is not None,
            "last_failure": self._last_failure,
            **self._exit,
        }

    # How the process ends.

    def _exiting(self) -> bool:
        """Whether the script is over: all that is left on the stack is an exit handler."""
        outermost = sys._getframe()
        while outermost.f_back is not None:
            outermost = outermost.f_back
        return outermost.f_code.co_name not in ("<module>", "_run_module_as_main")

    def _on_exception(self, kind: Any, exception: BaseException, traceback: Any) -> None:
        ours = self._link is not None and _thread.get_ident() == self._main_thread
        fatal = ours and self._exiting()  # libraries also call the hook just to print something
        if fatal:
            with contextlib.suppress(Exception):
                self._raised(exception)  # we may be asked while it is printed
        self._excepthook(kind, exception, traceback)
        if fatal:
            self.report()

    def _raised(self, exception: BaseException) -> None:
        self._behind_error = frames.chain(exception.__context__)
        self.failed, self._error = True, frames.error(exception)
        extra = {"py_callstack": self._error["traceback"], "timestamp": str(int(time.time()))}
        summary = f"{self._error['type']}: {self._error['message']}"
        path = os.path.join(os.environ["LAUNCH_RANK_DIR"], "error.json")
        if self._link is not None and not os.path.exists(path):  # torch's @record got there first
            with contextlib.suppress(OSError):
                with open(f"{path}.tmp", "w") as file:
                    body = {"message": summary, "extraInfo": extra}
                    json.dump({"format": 1, "message": body}, file)
                os.replace(f"{path}.tmp", path)

    def _on_exit(self, status: Any = None, /) -> NoReturn:
        """Exit the interpreter by raising SystemExit(status)."""
        handled, where = sys.exc_info()[1], frames.stack(sys._getframe())
        try:
            self._sys_exit(status)
        except SystemExit as leaving:
            if self._link is not None and _thread.get_ident() == self._main_thread:
                leaving.__dict__["_launch"] = _Fate(lambda: self._exited(status, handled, where))
            raise

    def _exited(self, status: Any, handled: BaseException | None, where: list[Any]) -> None:
        self._exit = {"exit_stack": where}
        if status not in (None, 0):
            self.failed = True
            if isinstance(handled, Exception):  # as Hydra does: print the error, then exit 1
                self._raised(handled)

    def _at_exit(self) -> None:
        with self._lock:
            self._closed = True
            self.report()
        if self._error and self._error["type"] == "KeyboardInterrupt":
            # Python ends by SIGINT only if the last source text that it ran raised this, and the
            # imports behind our report have run some since.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


class _Fate:
    """Rides on a SystemExit, to learn whether anyone caught it: an exception that ends the
    process is freed by the interpreter, with no Python frame left below."""

    def __init__(self, uncaught: Callable[[], None]) -> None:
        self.uncaught = uncaught

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            if sys._getframe().f_back is None:
                self.uncaught()
