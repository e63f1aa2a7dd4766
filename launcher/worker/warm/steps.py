"""Take the steps that the scan found, as if the program took them, and tidy up after them."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Steps:
    def __init__(self) -> None:
        self.main = vars(sys.modules["__main__"])
        self.program = sys.argv[0]
        self.added_paths: list[str] = []
        self.set_variables: dict[str, str] = {}
        self.earlier_values: dict[str, str | None] = {}

    def run_import(self, step: dict[str, Any]) -> None:
        """Run it under the file, line and module name that it has in the program.

        Warnings and stacks then point where they would, and the same warnings are shown.
        """
        if step["main_file"]:
            self.main["__file__"] = step["main_file"]
            if self.program == "-m":
                sys.argv[0] = step["main_file"]
        source = "\n" * (step["line"] - 1) + step["code"]
        code = compile(source, step["file"], "exec", dont_inherit=True)
        exec(code, {"__name__": step["module"], "__file__": step["file"]})

    def run_setting(self, step: dict[str, Any], varying: set[str]) -> None:
        """Change `os.environ` or `sys.path` as the program does, until `undo`."""
        if step["action"] == "path":
            sys.path.insert(step["index"], step["entry"])
            self.added_paths.append(step["entry"])
            return
        for name, value in step["variables"].items():
            if step["action"] == "default" and (name in os.environ or name in varying):
                continue
            self.earlier_values.setdefault(name, os.environ.get(name))
            os.environ[name] = self.set_variables[name] = value

    def overwritten(self) -> str | None:
        """A variable that the program set and an import then changed. The program, coming after
        the import this time, would change it back."""
        changed = (name for name, value in self.set_variables.items() if os.getenv(name) != value)
        return next(changed, None)

    def give_variables(self, variables: dict[str, str]) -> None:
        """Set a rank's own variables, underneath any that the program has set."""
        for name, value in variables.items():
            if name in self.earlier_values:
                self.earlier_values[name] = value
            else:
                os.environ[name] = value

    def undo(self) -> None:
        """Leave only the imports behind, since the program is about to take every step itself."""
        self.main.pop("__file__", None)
        sys.argv[0] = self.program
        for entry in self.added_paths:
            sys.path[:] = [other for other in sys.path if other is not entry]
        for name, value in self.earlier_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class FailedImport:
    """A finder that raises an import's error again when the program comes to that import.

    Running the modules a second time would often give another error than the real one.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.modules: set[str] = set()
        first = trace = error.__traceback__
        while trace is not None:
            frame = trace.tb_frame
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__"):
                first = first if self.modules else trace
                self.modules.add(frame.f_globals["__spec__"].name)
            trace = trace.tb_next
        error.__traceback__ = first

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self.modules:
            sys.meta_path.remove(self)
            raise self.error
