"""The threads of a rank other than its main one: where they are, and which of them have died."""

from __future__ import annotations

import _thread
import ctypes
import gc
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType

from . import frames
from .debug import swallow
from .ending import is_program
from .standin import StandIn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_ALIVE, _MOST_DEAD = 32, 4


class Threads:
    def __init__(self) -> None:
        self.dead: list[dict[str, Any]] = []

    def install(self) -> None:
        original = _thread._excepthook
        hook = StandIn(_thread, "_excepthook", self._died)
        for name in ("excepthook", "__excepthook__"):
            if getattr(sys.modules.get("threading"), name, None) is original:
                setattr(sys.modules["threading"], name, hook)

    def _died(self, *arguments: Any) -> None:
        with swallow(Exception):
            (death,) = arguments
            if isinstance(death.exc_value, Exception):
                thread = {"name": death.thread.name, "error": frames.error(death.exc_value)}
                self.dead = [*self.dead, thread][-_MOST_DEAD:]

    def describe(self, main: int | None) -> list[dict[str, Any]]:
        """As the fields of a Thread, the oldest first."""
        running = current_frames()
        known = sys.modules["threading"].enumerate() if "threading" in sys.modules else []
        alive = [
            {"name": each.name, "is_daemon": each.daemon, "stack": stack}
            for each in known
            if each.ident != main and (stack := frames.stack(running.get(each.ident)))
        ]
        return [*alive[-_MOST_ALIVE:], *self.dead]


def hide_from_tracers() -> None:
    """Have profilers and debuggers hear nothing of the calling thread, for the rest of its life.

    From Python 3.12, cProfile hears every thread, and takes their calls for one thread's.
    """
    if sys.version_info >= (3, 11):
        python = ctypes.PyDLL(None)  # not `pythonapi`, whose settings the program shares
        with swallow(AttributeError):  # an interpreter that is embedded may not export these
            python.PyThreadState_Get.restype = ctypes.c_void_p
            python.PyThreadState_EnterTracing(ctypes.c_void_p(python.PyThreadState_Get()))


def within(seconds: float, work: Callable[[], Any]) -> Any:
    """Its result, or None if it raises or takes longer."""
    results, done = [], _thread.allocate_lock()

    def run() -> None:
        with swallow(Exception):
            results.append(work())
        done.release()

    done.acquire()
    with swallow(RuntimeError):  # there is no room for a thread, or Python is exiting
        _thread.start_new_thread(run, ())
        done.acquire(timeout=seconds)
    return results[0] if results else None


def current_frames() -> dict[int, FrameType]:
    """Early releases of Python 3.11 can deadlock if they collect garbage during this call."""
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def is_for_saving(function: str) -> bool:
    """As `save`, `_save_checkpoint` and `save_pretrained` are, in any library or script."""
    return function.lstrip("_").partition("_")[0] == "save"


def any_is_saving(main: int | None) -> bool:
    """Another thread counts only in `save` itself, since a `save_worker` may be idle."""
    frame: FrameType | None
    for thread, frame in current_frames().items():
        while frame is not None:
            name = frame.f_code.co_name
            if is_for_saving(name) if thread == main else name == "save":
                return True
            frame = frame.f_back
    return False


def any_runs(files: Sequence[str]) -> bool:
    """Whether some thread has a frame in a file whose path ends in one of these."""
    endings = tuple(os.sep + file for file in files)
    frame: FrameType | None
    for frame in current_frames().values():
        while frame is not None:
            if frame.f_code.co_filename.endswith(endings):
                return True
            frame = frame.f_back
    return False


def holds_up_the_exit(main: int | None) -> bool:
    """Whether the program is over, and the main thread waits for another before Python exits."""
    frame = current_frames().get(main or 0)
    threading = getattr(sys.modules.get("threading"), "__file__", None)
    if frame is None or frame.f_code.co_filename != threading:
        return False
    is_joining = False
    while frame is not None:
        name = frame.f_code.co_name
        if frame.f_code.co_filename == threading:
            if name == "_shutdown":
                return True
            is_joining |= name == "join"
        if is_program(frame):
            return False
        frame = frame.f_back
    return is_joining  # in an exit handler


def position(thread: int | None) -> tuple[int, int] | None:
    """A value that stays the same for as long as the thread is in one instruction."""
    frame = current_frames().get(thread or 0)
    return None if frame is None else (id(frame.f_code), frame.f_lasti)


def wakings() -> int | None:
    """How often the first thread has slept and woken. One that is blocked or spins does neither."""
    with swallow(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"voluntary_ctxt_switches"):
                return int(line.split()[1])
    return None
