"""Import a module ahead of its time, and keep it out of sight until the program imports it.

The template records what each module imported and read. A rank starts without those modules in
`sys.modules`. When it imports one, that module and the ones that it imported appear, and what
they read is compared with what they would read now.
"""

from __future__ import annotations

import _thread
import builtins
import importlib
import importlib.machinery
import itertools
import os
import sys
from collections import defaultdict
from types import ModuleType

from .. import imports
from ..debug import swallow
from .guards import importing, modules_running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..observer import Observer


class LateImport:
    def __init__(self, name: str, observer: Observer) -> None:
        self.name, self.observer = name, observer
        self.needs: dict[str, set[str]] = defaultdict(set)
        """By module, the modules that it imported."""
        self.reads: dict[str, dict[str, str | None]] = defaultdict(dict)
        """By module, the variables that it read."""
        self.hidden: dict[str, Any] = {}
        self.known_path: set[str] = set()
        self.recording = False
        self.lock = _thread.RLock()
        self.before = _Surroundings(name)
        self.after = self.before

    # In the template.

    def load(self) -> None:
        real_import = builtins.__import__

        def recording_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = real_import(name, globals, locals, fromlist, level)
            if self.recording:
                full_name = module.__name__ if level else name
                needed = self._needs_of_running_module()
                needed.add(full_name)
                needed.update(f"{full_name}.{item}" for item in fromlist or ())
            return module

        self.recording, builtins.__import__ = True, recording_import
        sys.meta_path.insert(0, self)
        try:
            importlib.import_module(self.name)
        finally:
            self.recording, builtins.__import__ = False, real_import
            sys.meta_path.remove(self)

    def _needs_of_running_module(self) -> set[str]:
        name = importing()
        if name not in self.needs and name not in self.before.modules:
            # No finder was asked for it: another module runs it by hand, as triton does its
            # backends. It must still appear when that module does.
            outer = next(itertools.islice(modules_running(), 1, None), None)
            if outer is not None:
                self.needs[outer].add(name)
        return self.needs[name]

    def note_effects(self) -> None:
        self.after = _Surroundings(self.name)

    def note_read(self, variable: str) -> None:
        self.reads[importing()].setdefault(variable, self.before.variables.get(variable))

    # In a rank.

    def hide(self) -> None:
        for name in list(sys.modules):
            # Aliases and generated modules stay, because no finder would be asked for them.
            if name in self.needs and name not in self.before.modules:
                self.hidden[name] = sys.modules.pop(name)
        for name, module in self.hidden.items():
            parent, _, child = name.rpartition(".")
            if parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
                del vars(sys.modules[parent])[child]
        self.before.restore(self.after)
        self.known_path = {*self.before.path, *sys.path}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.recording and name not in self.hidden:
            return None
        spec = imports.find_spec(name, path, target, after=self)
        if spec is not None and self.recording:
            self._needs_of_running_module().add(name)
            self.needs[name].add(name.rpartition(".")[0])
        elif spec is not None:
            preloaded = getattr(self.hidden.get(name), "__spec__", None)
            if spec.origin == getattr(preloaded, "origin", spec.origin):
                _Revealing(spec, self)
        return spec

    def reveal(self, name: str) -> Any:
        """Make a module appear as if it had just been imported, and return it."""
        with self.lock:
            needed, todo = set(), [name]
            while todo:
                if (each := todo.pop()) in self.hidden and each not in needed:
                    needed.add(each)
                    todo += self.needs[each]
            # In their own order, which is the order in which Python takes modules apart at exit.
            revealed = {each: self.hidden.pop(each) for each in list(self.hidden) if each in needed}
            sys.modules.pop(name, None)  # the empty one that `_Revealing` has had made
            for each, module in revealed.items():
                sys.modules.setdefault(each, module)
            for each in revealed:
                parent, _, child = each.rpartition(".")
                if parent in sys.modules:
                    vars(sys.modules[parent]).setdefault(child, sys.modules[each])
            with swallow(Exception):
                self._catch_up(revealed)
            return sys.modules[name]

    def _catch_up(self, revealed: dict[str, Any]) -> None:
        if changed := self._changed_inputs(revealed):
            self.observer.notice(
                f"{self.name} was preloaded, and so did not see a later change of "
                f"{', '.join(changed)}. If that matters, set job.warm_start=false."
            )
        if self.name in revealed:
            self.after.restore(self.before)
        for logger in self.after.loggers - self.before.loggers:
            if logger.name in revealed or self.name in revealed:
                logger.disabled = False  # `dictConfig` disables those that exist at the time
        for name, callback in self.observer.on_late_import.items():
            if name in revealed:
                callback(revealed[name])

    def _changed_inputs(self, revealed: dict[str, Any]) -> list[str]:
        changed = set()
        for name in revealed:
            for variable, value in self.reads.get(name, {}).items():
                if os.getenv(variable) not in (value, self.after.variables.get(variable)):
                    changed.add(variable)
        new_entries = [entry for entry in sys.path if entry not in self.known_path]
        if new_entries:
            for name in revealed:
                if "." not in name and importlib.machinery.PathFinder.find_spec(name, new_entries):
                    changed.add("sys.path")
        if self.name in revealed and os.getcwd() != self.before.cwd:
            changed.add("the working directory")
        return sorted(changed)


class _Revealing(imports.LoaderProxy):
    def __init__(self, spec: Any, late: LateImport) -> None:
        super().__init__(spec)
        self.late = late

    def create_module(self, spec: Any) -> None:
        return None  # an empty one, which `exec_module` replaces

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(vars(self.late.reveal(module.__name__)))


class _Surroundings:
    """What a late import reads or changes outside its own modules, at one moment."""

    def __init__(self, late_import: str) -> None:
        self.modules = set(sys.modules)
        self.variables = dict(os.environ)
        self.path, self.cwd = list(sys.path), os.getcwd()
        self.temporary_folder = getattr(sys.modules.get("tempfile"), "tempdir", None)
        logging = sys.modules.get("logging")
        loggers = logging.root.manager.loggerDict.values() if logging else ()
        self.loggers = {logger for logger in loggers if hasattr(logger, "disabled")}
        self.package = vars(sys.modules[late_import.partition(".")[0]])
        # torch._dynamo, for one, replaces torch.manual_seed with a function that imports it.
        self.functions = {name: value for name, value in self.package.items() if callable(value)}

    def restore(self, other: _Surroundings) -> None:
        """Put back our values, wherever the ones of `other` are still in place."""
        for name in self.variables.keys() | other.variables.keys():
            if os.getenv(name) == other.variables.get(name) != self.variables.get(name):
                if name in self.variables:
                    os.environ[name] = self.variables[name]
                else:
                    del os.environ[name]
        for name in self.functions.keys() & other.functions.keys():
            if self.package.get(name) is other.functions[name]:
                self.package[name] = self.functions[name]
        tempfile: Any = sys.modules.get("tempfile")
        if tempfile and tempfile.tempdir == other.temporary_folder:
            tempfile.tempdir = self.temporary_folder
