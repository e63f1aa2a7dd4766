"""How much of its interpreter a forked rank takes apart when it exits.

What the template imported is frozen, so that the collector leaves its pages shared. But whatever a
frozen object refers to is then never collected: one callback registered with a library would keep
the script's globals alive, and its unclosed files unflushed. Thawing puts that right, and takes
longer than the rest of a short job. So we look at what is left first:

- something to finalise, or an open file: thaw, and Python does exactly what it does cold;
- objects that nanobind would report as leaks: thaw too (see leak_check.py);
- sockets or devices whose owners may be alive: Python empties the modules, which releases those;
- nothing: freeing the libraries' memory has no effect that anyone could see, and is skipped.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import socket
import sys
from types import FunctionType, GeneratorType, ModuleType

from ..debug import log, swallow
from ..frames import is_library
from ..kernel import descriptors
from .leak_check import LeakCheck

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..observer import Observer

_NOT_FILES = ("/dev/", "/proc/", "/memfd:")


class Teardown:
    """Make it before preloading, so that its exit handler runs last."""

    def __init__(self, observer: Observer, unproven: frozenset[str]) -> None:
        """Objects of the `unproven` packages may have finalisers that matter."""
        self.observer, self.unproven = observer, unproven
        self.shared: dict[str, Any] = {}
        self.own: list[ModuleType] = []
        self.inherited: dict[str, str] = {}
        self.must_thaw = False
        self.leak_check: LeakCheck | None = None
        atexit.register(self._after_exit_handlers)

    def freeze(self) -> None:
        if self.unproven:  # going through every object takes a sixth of a second
            kinds = _with_finalizers(gc.get_objects())
            packages = {str(kind.__module__).split(".")[0] for kind in kinds}
            self.must_thaw = not packages.isdisjoint(self.unproven)
        main = sys.modules["__main__"]  # multiprocessing gives it a second name
        self.shared = {name: module for name, module in sys.modules.items() if module is not main}
        gc.freeze()
        if not self.must_thaw:
            self.leak_check = LeakCheck()

    def in_rank(self) -> None:
        self.inherited = descriptors()
        if self.leak_check:
            self.leak_check.in_rank()

    def _opened(self) -> list[str]:
        return [target for fd, target in descriptors().items() if self.inherited.get(fd) != target]

    def _after_exit_handlers(self) -> None:
        shared, self.shared = self.shared, {}
        for name, module in shared.items():  # late imports that never came go with the rest
            sys.modules.setdefault(name, module)
        with swallow(Exception):
            made = gc.get_objects()  # which leaves out the frozen ones
            kinds = _with_finalizers(made)
            unfinished = {
                type(each) for each in made if type(each) in kinds and not _is_finished(each)
            }
            files = [p for p in self._opened() if p[0] == "/" and not p.startswith(_NOT_FILES)]
            if not (self.must_thaw or unfinished or files):
                self.shared, self.observer._has_nothing_to_finalise = shared, True
                self.own = [m for name, m in sys.modules.items() if _is_own(name, m, shared)]
                sys.modules[__name__] = _FirstToGo(self._before_modules_go)
                return
            log(f"exiting the slow way, to finalise {[*unfinished, *files][:3]}")
        self.leak_check = None
        gc.unfreeze()

    def _before_modules_go(self) -> None:
        """No other thread can run by now."""
        holders = [self.shared[name] for name in self.observer.holders if name in self.shared]
        for module in holders:
            _drop_defaults(module)
        for module in (*self.own, *holders):
            vars(module).clear()
        gc.collect()
        shared, self.shared = self.shared, {}
        leak_check, self.leak_check = self.leak_check, None
        if leak_check is None or leak_check.would_report():
            log("exiting the slow way, because nanobind would report what is left")
            gc.unfreeze()
            return
        leak_check.drop_defaults()
        if not self._opened() or (self.observer.released() and not self.unproven):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(shared))
            dropped: dict[str, Any] = dict.fromkeys(shared.keys() & sys.modules.keys())
            sys.modules.update(dropped)


class _FirstToGo(ModuleType):
    """Takes this module's place. The interpreter drops modules in the order of their import, so
    it goes before any that were preloaded."""

    def __init__(self, dropped: Callable[[], None]) -> None:
        super().__init__(__name__)
        self._dropped = dropped

    def __del__(self) -> None:
        if sys.is_finalizing():
            with swallow(Exception):
                self._dropped()


def _drop_defaults(module: ModuleType) -> None:
    """A frozen function outlives its module, and so would its default arguments."""
    classes = [value for value in vars(module).values() if type(value) is type]
    for owner in (module, *classes):
        for value in vars(owner).values():
            if type(value) is FunctionType and value.__module__ == module.__name__:
                value.__defaults__ = None


def _is_own(name: str, module: object, shared: dict[str, Any]) -> bool:
    if name in shared or type(module) is not ModuleType:
        return False
    return name == "__main__" or not is_library(vars(module).get("__file__") or "<frozen>")


def _with_finalizers(objects: list[Any]) -> set[type]:
    kinds = set(map(type, objects)) - {socket.socket, io.StringIO, io.BytesIO}
    return {kind for kind in kinds if any("__del__" in vars(base) for base in kind.__mro__)}


def _is_finished(thing: Any) -> bool:
    if type(thing) is GeneratorType:
        return thing.gi_frame is None
    return type(thing).__module__ == "_io" and thing.closed
