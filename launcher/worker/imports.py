"""Hook into imports: run a callback right after a module is first imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def find_spec(name: str, path: Any = None, target: Any = None, after: Any = None) -> Any:
    """Ask the finders in `sys.meta_path`, or those that come `after` one. Imports nothing."""
    first = 0 if after is None else sys.meta_path.index(after) + 1
    for finder in sys.meta_path[first:]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
            return spec
    return None


def is_gone(name: str) -> bool:
    """Whether a package that has been imported has no such module. Imports nothing."""
    package, *inside = name.split(".")
    folders = getattr(sys.modules[package], "__path__", ())
    paths = [os.path.join(folder, *inside) for folder in folders]
    if name in sys.modules or not paths:
        return False
    return not any(os.path.exists(path) or os.path.exists(f"{path}.py") for path in paths)


class LoaderProxy:
    """Takes the place of a spec's loader. Subclasses override the step that they want."""

    def __init__(self, spec: Any) -> None:
        self.real = spec.loader
        spec.loader = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class ImportWatcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        """The callback runs inside the program's import, so it must not raise."""
        if name in sys.modules:
            callback(sys.modules[name])
            return
        if not self.callbacks:
            sys.meta_path.insert(0, self)
        self.callbacks.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        spec = find_spec(name, path, target, after=self)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            _Notifying(spec, self)
        return spec

    def notify(self, name: str, module: ModuleType) -> None:
        for callback in self.callbacks[name]:
            callback(module)


class _Notifying(LoaderProxy):
    def __init__(self, spec: Any, watcher: ImportWatcher) -> None:
        super().__init__(spec)
        self.watcher = watcher

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.real
        self.real.exec_module(module)
        self.watcher.notify(module.__spec__.name, module)
