"""Keep a quick exit from setting off nanobind's leak check.

Extensions that are built with nanobind, such as triton's and JAX's, count their objects once Python
has ended, and print a report if any is left. A quick exit leaves the preloaded modules standing,
with whatever they hold. The report is never silenced, because a cold rank would print a real leak.
Instead, a rank exits quickly only if that leaves nothing to report.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import signal
import sys
from types import BuiltinFunctionType, ModuleType

from ..debug import log, swallow
from ..kernel import memory_file
from .guards import fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_TP_CLEAR = 51  # Py_tp_clear, of Python's stable ABI
_SECONDS_FOR_A_TRIAL = 20


class LeakCheck:
    """Make it in the template, once everything is imported and frozen. Drop it before a thaw, since
    it holds types and functions that nanobind would report."""

    def __init__(self) -> None:
        self.domains = _domains()
        self.functions: list[Any] = []
        """Those that have one of nanobind's objects as a default argument."""
        self.types: list[type] = []
        """Those of which a rank must leave no object behind."""
        self.references: list[int] = []
        self.reports_the_preloaded = False
        if self.domains:
            self._find_out()

    def _find_out(self) -> None:
        """Extensions can turn the check off, as JAX does, and only nanobind knows what is left.
        So ask it, by letting two copies of this process exit."""
        metaclasses = {kind for kind in type.__subclasses__(type) if type(kind) in self.domains}
        types = _classes_of(metaclasses)
        for function in _functions(types):
            if any(type(type(held)) in metaclasses for held in gc.get_referents(function)):
                self.functions.append(function)
        plain, leaking = self._start_trial([]), self._start_trial(types)
        self.reports_the_preloaded = _has_reported(*plain)
        if _has_reported(*leaking):
            self.types = [*types, *metaclasses, *self.domains]

    def in_rank(self) -> None:
        self.references = self._count_references()

    def would_report(self) -> bool:
        """In a rank whose own modules are gone: whether a quick exit might cause a report."""
        if self.reports_the_preloaded or _domains() != self.domains:
            return True
        now = self._count_references()
        return any(count > self.references[index] for index, count in enumerate(now))

    def _count_references(self) -> list[int]:
        """The collector cannot list nanobind's objects, but each has a reference to its type."""
        return list(map(sys.getrefcount, self.types))

    def drop_defaults(self) -> None:
        """Free the functions' default arguments, in the way that the collector does."""
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
            ("PyType_GetSlot", ctypes.pythonapi)
        )
        for function in self.functions:
            if clear := get_slot(type(function), _TP_CLEAR):
                ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(clear)(function)

    def _start_trial(self, types_to_leak: list[type]) -> tuple[int, int]:
        """Returns the process, and the file that gets what it prints."""
        output = memory_file("launch-trial")
        pid = fork()
        if pid == 0:
            with swallow(BaseException):
                os.dup2(output, 1)
                os.dup2(output, 2)
                self._exit_quickly(types_to_leak)
            os._exit(1)
        return pid, output

    def _exit_quickly(self, types_to_leak: list[Any]) -> NoReturn:
        """End Python as a rank would, but without the libraries' exit handlers."""
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must leave no file
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_FOR_A_TRIAL)
        _count_as_started()
        atexit._clear()
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], None, None)  # the last registered is the first to run
        self.drop_defaults()
        kept: list[object] = [dict(sys.modules)]
        for kind in types_to_leak:
            # One with a `__new__` of its own might construct something. nanobind's only allocates.
            if isinstance(kind.__new__, BuiltinFunctionType):
                with swallow(TypeError):
                    kept.append(kind.__new__(kind))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        dropped: dict[str, Any] = dict.fromkeys(sys.modules)
        sys.modules.update(dropped)
        ctypes.pythonapi.Py_Exit(0)
        raise AssertionError("Py_Exit does not return")


def _count_as_started() -> None:
    """Only for a trial, which is thrown away. The template waits inside `site`. From 3.15, Python
    counts as started only after that, and until then it exits without finalising. No function sets
    that flag, so try each place where it may be: just after `core_initialized`, which is 1."""
    is_started = ctypes.pythonapi.Py_IsInitialized
    if is_started():
        return
    words = (ctypes.c_int * 1024).in_dll(ctypes.pythonapi, "_PyRuntime")
    for index in range(1, len(words)):
        if words[index - 1] == 1 and words[index] == 0:
            words[index] = 1
            if is_started():
                return
            words[index] = 0
    raise RuntimeError("this Python cannot be made to finalise")


def _has_reported(pid: int, output: int) -> bool:
    """Wait for a trial. One that did not get to its end has proved nothing, and counts as a yes."""
    with open(output, "rb") as file:
        status = os.waitpid(pid, 0)[1]
        file.seek(0)
        said = file.read()
    if status != 0:
        log(f"a trial exit ended with status {status}, and printed {said[-1000:]!r}")
    return status != 0 or b"nanobind" in said


def _domains() -> set[type]:
    """Each copy of nanobind in the process has one class of metaclasses."""
    kinds: list[type] = type.__subclasses__(type)
    return {kind for kind in kinds if kind.__name__ == "nb_meta" and kind.__module__ == "nanobind"}


def _classes_of(metaclasses: set[type]) -> list[type]:
    """With their subclasses, which may be written in Python."""
    found = {}
    todo = [kind for kind in object.__subclasses__() if type(kind) in metaclasses]
    while todo:
        kind = todo.pop()
        found[id(kind)] = kind
        todo += type.__subclasses__(kind)
    return list(found.values())


def _functions(types: list[type]) -> list[Any]:
    """nanobind's, in these classes and in extension modules. If one that matters is elsewhere, the
    trial shows it."""
    namespaces: list[Any] = [vars(kind) for kind in types]
    for module in sys.modules.values():
        if type(module) is ModuleType and not str(vars(module).get("__file__")).endswith(".py"):
            namespaces.append(vars(module))
    values = (value for namespace in namespaces for value in namespace.values())
    return [value for value in values if type(value).__name__ in ("nb_func", "nb_method")]
