"""Runs inside ranks: follows the works that asynchronous calls return."""

from __future__ import annotations

import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from launcher.hookspecs import Observer

    from .collectives import Call


class Works:
    """They are kept by weak reference. torch.compile would see the frames of a weak dictionary."""

    def __init__(self, observer: Observer, failed: Callable[..., None]) -> None:
        """`failed` is that of `Collectives`."""
        self.observer, self.failed = observer, failed
        self.calls: dict[object, tuple[Call, int, Any]] = {}
        """The call that made each, its number, and its process group."""
        self.unawaited: dict[object, Call] = {}
        """Those that the program has not begun to wait for."""

    def add(self, work: Any, call: Call, seq: int, group: Any) -> None:
        self.calls[ref(work, self.calls.pop)] = call, seq, group
        self.unawaited[ref(work, self.unawaited.pop)] = call

    def watch(self, work_type: Any) -> None:
        self._wrap_wait(work_type)
        self._wrap_is_completed(work_type)
        self.observer._has_unawaited_work = lambda: bool(self.unawaited)

    def _wrap_wait(self, work_type: Any) -> None:
        original, owner, torch = work_type.wait, self, sys.modules["torch"]

        # pybind11 tells a subclass's call to its base by this name and first argument.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = group = slot = None
            if owner.calls and not torch.compiler.is_compiling():
                call, seq, group = owner.calls.get(ref(self)) or (None, 0, None)
                slot = call.begin_again(seq) if call else None
                owner.unawaited.pop(ref(self), None)
            try:
                result = original(self, *args, **kwargs)
            except BaseException as error:
                error.__dict__["_launch_waited"] = True
                owner.failed(call.name if call else "wait", group, error, slot)
                raise
            if slot is not None:
                owner.observer.end(slot)
            return result

        _replace_method(work_type, wait)

    def _wrap_is_completed(self, work_type: Any) -> None:
        original, unawaited = work_type.is_completed, self.unawaited

        def is_completed(self: Any) -> Any:
            # Asking after a collective is waiting for it. A receive may be for a rare message.
            if (call := unawaited.get(ref(self))) and call.count:
                unawaited.pop(ref(self), None)
            return original(self)

        _replace_method(work_type, is_completed)


def _replace_method(owner: Any, function: Callable[..., Any]) -> None:
    """As the kind of method that it was, which torch.compile does not try to trace."""
    name = function.__name__
    function.__doc__ = getattr(owner, name).__doc__
    setattr(owner, name, type(vars(owner)[name])(function))
