"""Watches one rank from inside, and answers its agent. Plugins add what their framework knows."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType

from . import calls, debugger, files, frames, imports, ranges, relocation, rich_width, threads
from .debug import log, swallow
from .ending import Ending
from .link import (
    ASK_DUMP_FOR_THE_USER,
    ASK_GLANCE,
    ASK_PACE,
    ASK_PERIODS,
    ASK_PULSE,
    ASK_SNAPSHOT,
    END_INPUT,
    Link,
)
from .sampler import Sampler, last_step
from .standin import StandIn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .sampler import Pacer

    Progress = Callable[[], tuple[object, bool | None]]
    Operations = Callable[[bool], list[dict[str, Any]]]

_BY_STACKS = "collectives cannot be followed, so a wait is judged by the ranks' stacks alone"
_TO_FIND_FILES = 2  # whose disk may be frozen
_FOR_A_SAVE_IN_THE_BACKGROUND, _TO_BE_STOPPED = 600, 3


class Observer:
    """What a provider's `install(observer)` is given.

    `install` may run in the warm-start template, before the process is any rank, so read the
    rank's variables only in callbacks.
    """

    swallow = swallow
    """`with observer.swallow(OSError):` suppresses the error, and `LAUNCH_DEBUG=1` logs it."""
    debug = staticmethod(log)
    """Writes a line to that log."""

    def __init__(self) -> None:
        self.after_fork: list[Callable[[], None]] = []
        """Called in each rank that was forked from the template, to reseed for instance."""
        self.fork_checks: list[Callable[[], str | None]] = []
        """Called in a trial fork of the template. Each says what the imports so far have done
        that makes such a process unfit to be a rank, or returns None."""
        self.on_late_import: dict[str, Callable[[ModuleType], None]] = {}
        """By module that `Framework.late_imports` may load ahead of its time: called when the
        rank really imports it, to give it what it would have captured then."""
        self.holders: list[str] = []
        """Modules whose globals keep connections open. Emptying them shortens a warm exit."""
        self.released: Callable[[], bool] = lambda: False
        """Whether that has freed all that owned the connections, even if some are still open."""
        self.progress: Progress = lambda: (None, False)
        """A value that changes when collectives complete, and whether one is pending, or None
        if only `operations` can tell. It is called about once a second."""
        self.operations: Operations = lambda dump: []
        """The latest collectives as fields of `Operation`. It calls `keep_dump` if asked to."""
        self.probes: list[tuple[Progress, Operations]] = []
        """More pairs like those two, for plugins that can be loaded beside others."""
        self.compilers: list[str] = []
        """How the paths of a compiler's files end. A rank that runs one is not stalled."""
        self.before_ending: list[Callable[[bool], None]] = []
        """Called when the rank leaves its group, fails, exits or is about to be stopped, with
        whether it is safe to wait for a device. That can be more than once."""
        self.is_blind = False
        """Whether the rank may be waiting in a collective that no probe can see."""
        self.has_finished = False
        """Whether the program is over, and only waits for other ranks before it exits."""
        self.joined = False
        self.failed = False
        """Whether the process is known to be exiting with an error."""
        self._has_unawaited_work: Callable[[], bool] = lambda: False
        self._link = Link(self._answer, self._sample)
        self._sampler = Sampler(self._link.send, lambda: self._ending.main_thread)
        self._calls = self._link.calls
        self._threads = threads.Threads()
        self._relayed_input = debugger.RelayedInput()
        self._dumps: dict[str, dict[str, Any]] = {}
        self._ending = Ending(self._raised, self._exited, self.report)
        self._imports = imports.ImportWatcher()
        self._losses: set[str] = set()
        self._failed_once: set[object] = set()
        self._unsent_notices: list[str] = []
        self._plugins = 0
        self._closed = False
        self._has_nothing_to_finalise = False  # which only a warm rank finds out, as it exits
        self._left_at: float | None = None
        self._error: dict[str, Any] | None = None
        self._last_failure: dict[str, Any] | None = None
        # What was being handled when each of those two was raised.
        self._behind_error: list[dict[str, Any]] = []
        self._behind_failure: list[dict[str, Any]] = []
        self._exit_stack: list[dict[str, Any]] = []

    # For plugins.

    def on_import(
        self,
        module: str,
        callback: Callable[[ModuleType], None],
        loss: str = "",
        blinds: bool = False,
        is_optional: bool = False,
    ) -> None:
        """Call back once the program has imported a module. If that raises, the user is told, as
        by `lose`. With a `loss`, the same goes for a package that turns out to have no such
        module, unless it `is_optional`."""

        def attach(imported: ModuleType) -> None:
            with self.relying(loss or f"{module} is not observed in the ranks", blinds):
                callback(imported)

        def look_for_it(package: ModuleType) -> None:
            with self.relying(loss, blinds):
                if imports.is_gone(module):
                    raise ModuleNotFoundError(f"there is no {module}")

        self._imports.add(module, attach)
        if loss and not is_optional and "." in module:
            self._imports.add(module.partition(".")[0], look_for_it)

    @contextlib.contextmanager
    def relying(self, loss: str, blinds: bool = False) -> Iterator[None]:
        """For code that relies on a library's insides. An error in it is passed to `lose`."""
        try:
            yield
        except Exception as error:
            self.lose(loss, error, blinds)

    def lose(self, loss: str, error: Exception, blinds: bool = False) -> None:
        """Say once what no longer works, and why. If that `blinds` the rank to some collectives,
        verdicts fall back on the stacks."""
        self.is_blind |= blinds
        if loss not in self._losses:
            self._losses.add(loss)
            why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            self.notice(f"{loss}. Something that launch relies on has changed ({why})")

    def notice(self, message: str) -> None:
        """Put a line on the job's console, once however many ranks send it."""
        if self._link.connected:
            self._link.send("notice", message=message)
        else:
            self._unsent_notices.append(message)

    def imported(self, package: str) -> None:
        """Say that a costly package is being imported. If it is a rank that does so, rather than
        the template, the user is told why."""
        self._link.send("imported", package=package)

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
        return self._calls.begin(
            self._calls.describe(name, group, members, size, peer, [site]), seq
        )

    def end(self, call: int, error: BaseException | None = None) -> None:
        if error is None or isinstance(error, (TypeError, ValueError)):  # those never left the rank
            self._calls.words[call] = calls.DONE if error is None else calls.REFUSED
            if self._last_failure:
                self._last_failure, self._behind_failure = None, []
        else:
            self._behind_failure = frames.chain(error.__context__)
            self._last_failure = frames.error(error)
            self._calls.words[call] = calls.FAILED

    def keep_dump(self, name: str, contents: dict[str, Any]) -> None:
        """From `operations`: have the agent write this as JSON, in the attempt's `dumps`."""
        self._dumps[name] = contents

    def _mismatched(self) -> None:
        """`operations` now shows a mismatch that the job cannot survive."""
        self._link.send("mismatched")

    def _trains(self, pacer: Pacer) -> None:
        """The rank has made its first step, whether or not it has joined a group."""
        if self._sampler.pacer is None:
            self._sampler.pacer = pacer
            self._link.send("trains")

    def _rehearsed(self) -> None:
        """The rank is about to make a step beyond job.stop_after_steps. Having it stopped just here
        cuts no checkpoint short."""
        patience = time.monotonic() + _FOR_A_SAVE_IN_THE_BACKGROUND
        self._send_the_rest(may_wait=True)
        while threads.any_is_saving(self._ending.main_thread) and time.monotonic() < patience:
            time.sleep(0.05)
        self._sampler.stop()
        self._link.send("rehearsed")
        time.sleep(_TO_BE_STOPPED)

    _last_step = staticmethod(last_step)
    _is_library = staticmethod(frames.is_library)
    _hide_from_coverage = staticmethod(frames.hide_from_coverage)

    @staticmethod
    def members(ranks: list[int]) -> str:
        return ranges.compress(ranks, strides=True)

    @staticmethod
    def call_site() -> dict[str, Any] | None:
        return next((f for f in reversed(frames.stack(sys._getframe())) if f["user"]), None)

    def join(self, rank: int | None = None, size: int | None = None, apart: bool = False) -> None:
        """This process takes part in a group of `size` ranks, whichever process started it. By
        default that is the job. `apart` says that the group does not meet at the job's store."""
        self._left_at = None
        self._connect()
        self._link.send("joins", rank=rank, size=size, apart=apart)
        self._check_the_copy()

    def _check_the_copy(self) -> None:
        with swallow(Exception):
            if path := relocation.missed():
                self.notice(f"{path} was imported from the checkout, and not from the job's copy")

    def _connect(self) -> None:
        if self._link.connected:
            return
        with swallow(Exception):
            self._link.connect()
            self._ending.main_thread = _thread.get_ident()
            if not faulthandler.is_enabled():
                faulthandler.enable(2)
            while self._unsent_notices:
                self.notice(self._unsent_notices.pop(0))

    def leave(self) -> None:
        """It will make no more collective calls."""
        self._left_at = time.monotonic()
        self._send_the_rest()
        self._sampler.stop()
        self._link.send("leaves")

    def _send_the_rest(self, may_wait: bool = False) -> None:
        """What findings are made from is otherwise sent every few seconds."""
        if not self._link.connected:
            return
        with self._link.lock, swallow(Exception):
            self._sampler.send_period()
            if os.environ.get("LAUNCH_WATCH"):
                files = filter(os.path.isfile, [*sys.argv[:1], *frames.module_files()])
                own = (file for file in files if not frames.is_library(file))
                self._link.send("sources", files=[*map(os.path.abspath, own)])
        if _thread.get_ident() == self._ending.main_thread:
            for callback in self.before_ending:
                callback(may_wait)

    def report(self) -> None:
        """Tell the agent how things stand, ahead of something that may block or kill us."""
        self._ending.check()
        self._send_the_rest()
        with swallow(Exception):
            if self._link.connected:
                self._link.send("snapshot", **self._snapshot(dump=self.failed))

    # For start.py and the template.

    def install(self) -> None:
        self.load_plugins(json.loads(os.environ.get("LAUNCH_OBSERVERS", "[]")))
        self.on_import(
            "pdb",
            lambda pdb: debugger.install(pdb, self._link.send, self._relayed_input),
            "time in pdb counts towards the timeouts, and ranks do not take turns at its prompt",
        )
        self.on_import(
            "rich.console",
            rich_width.ask_stdout_first,
            "rich may draw lines too wide for the console",
        )
        atexit.register(self._at_exit)  # first registered, so last to run
        os.register_at_fork(after_in_child=self._in_child)
        self._ending.install()
        self._threads.install()
        StandIn(_signal, "signal", self._link.before_handler_is_set)
        frames.hide_from_coverage(__name__.rpartition(".")[0])

    def load_plugins(self, paths: list[str]) -> None:
        for path in paths:
            self._plugins += 1
            package = ModuleType(f"_launch_plugin{self._plugins}")
            package.__path__ = [os.path.dirname(path)]
            sys.modules[package.__name__] = package
            frames.OURS.append(path)
            try:
                name = f"{package.__name__}.{os.path.basename(path)[:-3]}"
                __import__(name, fromlist=["install"]).install(self)
            except Exception as error:
                self.notice(f"ranks go without {path}, which failed to load: {error!r}")
            prefix = f"{package.__name__}."
            loaded = [module for name, module in sys.modules.items() if name.startswith(prefix)]
            frames.OURS.extend(str(module.__spec__.origin) for module in loaded if module.__spec__)

    def start(self) -> None:
        """The first Python in a rank's process tree speaks for it, until another calls `join`."""
        folder = os.environ.get("LAUNCH_LOG_DIR")
        speaker, _, spoken_for = os.environ.get("LAUNCH_OBSERVED", "").partition(" ")
        replaced_itself = speaker == str(os.getpid())  # by `exec`
        if folder and (spoken_for != folder or replaced_itself):
            os.environ["LAUNCH_OBSERVED"] = f"{os.getpid()} {folder}"
            self._connect()

    def _in_child(self) -> None:
        self._link.disown()
        self._sampler.forget()
        self._ending.main_thread, self._threads.dead = None, []

    # What the agent is told.

    def _answer(self, request: bytes) -> None:
        # Holding the lock keeps the interpreter from finalising while we are in C++.
        with self._link.lock:
            if self._closed:
                return
            self._ending.check()
            if request == ASK_PULSE:
                self._link.send("pulse", **self._pulse())
            elif request in (ASK_PACE, ASK_PERIODS):
                self._sampler.start(sends_pace=request == ASK_PACE)
            elif request == END_INPUT:
                self._relayed_input.end()
            elif request == ASK_GLANCE:
                self._link.send("glance", **self._sampler.glance())
            else:
                snapshot = self._snapshot(request != ASK_SNAPSHOT, request == ASK_DUMP_FOR_THE_USER)
                self._link.send("snapshot", asked=True, **snapshot)

    def _sample(self) -> float | None:
        """Take a sample if one is due. Returns the seconds until the next."""
        sampler = self._sampler
        with self._link.lock:
            if sampler.due_at and not self._closed and time.monotonic() >= sampler.due_at:
                with self._asking(sampler, "stragglers and findings may be missed"):
                    sampler.sample()
        due_at = sampler.due_at
        return None if due_at is None or self._closed else max(0, due_at - time.monotonic())

    @contextlib.contextmanager
    def _asking(self, probe: object, loss: str, blinds: bool = False) -> Iterator[None]:
        """Like `relying`, for what reads the program's state while the program changes it. One
        error may be bad timing, so only two in a row count."""
        try:
            yield
        except Exception as error:
            log(f"{loss}, because of {error!r}")
            if probe in self._failed_once:
                self.lose(loss, error, blinds)
            self._failed_once.add(probe)
        else:
            self._failed_once.discard(probe)

    def _pulse(self) -> dict[str, Any]:
        found = []
        for progress, _ in (*self.probes, (self.progress, self.operations)):
            with self._asking(progress, _BY_STACKS, blinds=True):
                found.append(progress())
        pending = [each for _, each in found]
        is_unawaited = self._has_unawaited_work()
        needs_position = self.is_blind or is_unawaited
        return {
            "progress": str([value for value, _ in found]),
            "pending": any(pending),
            "may_wait": None in pending or self.is_blind,
            "compiling": threads.any_runs(self.compilers),
            "debugging": debugger.debugpy_holds(self._ending.main_thread),
            "position": threads.position(self._ending.main_thread) if needs_position else None,
            "wakings": threads.wakings() if is_unawaited else None,
            "finished": self.has_finished,
            "exiting": threads.holds_up_the_exit(self._ending.main_thread),
        }

    def _snapshot(self, dump: bool, on_request: bool = False) -> dict[str, Any]:
        operations, others = [], []
        for _, probe in (*self.probes, (self.progress, self.operations)):
            for _ in range(2):  # without them, the rank would seem to have made no collective
                with self._asking(probe, _BY_STACKS, blinds=True):
                    operations += probe(dump)
                    break
        with swallow(Exception):
            others = self._threads.describe(self._ending.main_thread)
        dumps, self._dumps = self._dumps, {}
        stamp = {"launch": {"time": time.time(), "on_request": on_request}}
        return {
            "stack": frames.stack(threads.current_frames().get(self._ending.main_thread or 0)),
            "threads": others,
            "dumps": {name: json.dumps(contents | stamp) for name, contents in dumps.items()},
            "is_blind": self.is_blind,
            "has_finished": self.has_finished,
            "is_exiting": threads.holds_up_the_exit(self._ending.main_thread),
            "operations": operations,
            "joined": self.joined,
            "left_at": self._left_at,
            "error": self._error,
            "handling": self._handling(),
            "final": self._closed or self._error is not None,
            "last_failure": self._last_failure,
            "exit_stack": self._exit_stack,
        }

    def _handling(self) -> list[dict[str, Any]]:
        """The errors that the main thread is cleaning up after."""
        if self._error:
            return self._behind_error
        by_thread: dict[int | None, Any] = getattr(sys, "_current_exceptions", dict)()
        handled = by_thread.get(self._ending.main_thread)
        if isinstance(handled, tuple):  # before Python 3.12
            handled = handled[1]
        return self._behind_failure or frames.chain(handled)

    # How the process ends.

    def _raised(self, exception: BaseException) -> None:
        self._behind_error = frames.chain(exception.__context__)
        error = frames.error(exception)
        error["files"] = threads.within(_TO_FIND_FILES, lambda: files.behind(exception)) or []
        self.failed, self._error = True, error
        extra = {"py_callstack": self._error["traceback"], "timestamp": str(int(time.time()))}
        summary = f"{self._error['type']}: {self._error['message']}"
        path = os.path.join(os.environ["LAUNCH_LOG_DIR"], "error.json")
        if not os.path.exists(path):  # torch's @record got there first
            with swallow(OSError):
                with open(f"{path}.tmp", "w") as file:
                    body = {"message": summary, "extraInfo": extra}
                    json.dump({"format": 1, "message": body}, file)
                os.replace(f"{path}.tmp", path)

    def _exited(self, failed: bool, stack: list[dict[str, Any]]) -> None:
        self._exit_stack = stack
        self.failed |= failed

    def _at_exit(self) -> None:
        with self._link.lock:
            self._closed = True
            self._check_the_copy()
            self.report()
            if self._error and self._has_nothing_to_finalise:
                with swallow(Exception):
                    sys.stdout.flush()  # as Python is about to
                    sys.stderr.flush()
                    self._link.send("nothing_to_save")
        if self._error and self._error["type"] == "KeyboardInterrupt":
            # Python ends by SIGINT only if the last source text that it ran raised this, and the
            # imports behind our report have run some since.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
