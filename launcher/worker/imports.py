"""Run a callback right after a module is first imported, without importing it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ImportWatcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
            return
        if not self.callbacks:
            sys.meta_path.insert(0, self)
        self.callbacks.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = (
                finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            )
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.callbacks[name])
                return spec
        return None


class _Loader:
    def __init__(self, real: Any, callbacks: list[Callable[[ModuleType], None]]) -> None:
        self.real = real
        self.callbacks = callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.real
        self.real.exec_module(module)
        for callback in self.callbacks:
            with contextlib.suppress(Exception):  # observing never fails the job
                callback(module)
