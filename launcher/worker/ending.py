"""Find out how the program ends: by an uncaught exception, or by which call of `sys.exit`."""

from __future__ import annotations

import _thread
import os
import posix
import sys
from collections.abc import Callable
from types import FrameType

from . import frames
from .debug import swallow
from .standin import StandIn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Ending:
    def __init__(
        self,
        raised: Callable[[BaseException], None],
        exited: Callable[[bool, list[dict[str, Any]]], None],
        report: Callable[[], None],
    ) -> None:
        """`raised` gets the error that ends the program. `exited` gets whether `sys.exit` ends it
        with a failure, and the stack of that call. `report` tells the agent."""
        self.raised, self.exited, self.report = raised, exited, report
        self.main_thread: int | None = None
        """None while this process does not speak for a rank."""
        self.seen = False

    def install(self) -> None:
        """Before any import, so that libraries which wrap these or keep a reference get ours."""
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        StandIn(sys, "exit", self._before_exit)
        os._exit = StandIn(posix, "_exit", lambda *status: self.check())

    def check(self) -> None:
        """Report an uncaught exception that a hook of the program's own has kept from ours."""
        with swallow(Exception):
            if self._note_uncaught():
                self.report()

    def _note_uncaught(self) -> bool:
        # The interpreter leaves an uncaught exception here. So do pytest and debuggers, with
        # exceptions that they have caught.
        error = getattr(sys, "last_value", None)
        if self.seen or self.main_thread is None or not isinstance(error, BaseException):
            return False
        if not _escaped(error, sys._current_frames().get(self.main_thread)):
            return False
        self._note(error)
        return True

    def _note(self, error: BaseException) -> None:
        self.seen = True
        try:
            self.raised(error)
        except BaseException as interruption:  # from a signal handler, as when a worker has died
            self.raised(error)
            if not isinstance(interruption, Exception):
                raise

    def _on_exception(self, kind: Any, exception: BaseException, traceback: Any) -> None:
        fatal = False
        with swallow(Exception):
            fatal = self._note_uncaught()  # first, since we may be asked while it is printed
        self._excepthook(kind, exception, traceback)
        if fatal:
            self.report()

    def _before_exit(self, status: object = None, *surplus: object) -> object:
        if _thread.get_ident() != self.main_thread:
            return None
        self.check()
        handled, stack = sys.exc_info()[1], frames.stack(sys._getframe())

        def uncaught() -> None:
            failed = status % 256 != 0 if isinstance(status, int) else status is not None
            self.exited(failed, stack)
            if failed and isinstance(handled, Exception) and not self.seen:
                self._note(handled)  # as Hydra does: print the error, then exit 1

        if _is_multiprocessing_child():  # whose SystemExit is always caught, to end it with
            uncaught()
            self.report()
            return None
        return _IfUncaught(uncaught)


class _IfUncaught:
    """Lives in the traceback of a SystemExit, to learn whether anyone caught it: an exception that
    ends the process is freed by the interpreter, with no Python frame left below."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback

    def __del__(self) -> None:
        if not sys.is_finalizing() and sys._getframe().f_back is None:
            with swallow(Exception):
                self.callback()


def _is_multiprocessing_child() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


def is_program(frame: FrameType) -> bool:
    """Whether this is the frame in which the interpreter runs the script or module."""
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _escaped(error: BaseException, running: FrameType | None) -> bool:
    """Whether this error has ended the program. `running` is the main thread's current frame."""
    while running is not None:
        if is_program(running):
            return False
        running = running.f_back
    trace = error.__traceback__
    if trace is None:
        # In the script itself, which never ran. A console's are in files such as "<input>".
        return isinstance(error, SyntaxError) and not str(error.filename).startswith("<")
    if not is_program(trace.tb_frame):
        return False
    from opcode import opname

    # The program's last instruction has either raised the error, or raised it again.
    code, last = trace.tb_frame.f_code.co_code, trace.tb_frame.f_lasti
    is_bare_raise = opname[code[last]] == "RAISE_VARARGS" and code[last + 1] == 0
    return last == trace.tb_lasti or opname[code[last]] == "RERAISE" or is_bare_raise
