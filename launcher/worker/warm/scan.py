"""Read a program, without running it, for the steps that the template may take on its behalf.

This runs in a short-lived process of the ranks' own Python, so that it finds what they will find.
"""

from __future__ import annotations

import ast
import json
import os
import sys
import warnings
from collections.abc import Callable

from ..debug import swallow
from ..frames import is_standard
from . import lookahead, reliance
from .modules import Modules, Source, Unreadable
from .scope import Function, Scope, Unknown
from .vouching import Standing, Vouching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


class _Stop(Exception):
    """Nothing from here on can be done ahead of the program, for the reason given."""


class _Missing(_Stop):
    """An import fails here."""


def answer(question: str, run_sitecustomize: Callable[[], None]) -> NoReturn:
    """Print the scan of the program that `question` describes as a line of JSON, and exit."""
    with swallow(Exception):
        warnings.simplefilter("ignore")  # each rank compiles the program, and warns, itself
        print(f"\n{json.dumps(Scan(json.loads(question)).run(run_sitecustomize))}", flush=True)
        os._exit(0)
    os._exit(1)


class Scan:
    def __init__(self, question: dict[str, Any]) -> None:
        self.question = question
        self.modules = Modules(Vouching(question))
        self.steps: list[dict[str, Any]] = []
        self.replayed: set[ast.AST] = set()
        """The statements that have become steps, imports apart."""
        self.packages: dict[str, None] = {}
        self.scopes: dict[str, Scope] = {}
        """By module, for the files that have been read or are being read."""
        self.calls: list[Function] = []
        """The calls that are being read, outermost first."""
        self.is_caught = False
        """Whether the program would go on after an error in what is being read."""
        self.may_skip: str | None = None
        """The place of a statement whose error would be caught, and skip what is read next."""
        self.main: Source | None = None
        self.folder = ""

    def run(self, run_sitecustomize: Callable[[], None]) -> dict[str, Any]:
        stopped, own_path = None, list(sys.path)
        found = self.modules.specs("sitecustomize")
        # A distribution's own sitecustomize is part of its standard library.
        is_standard_site = bool(found) and is_standard(found[0].origin or "")
        if is_standard_site:
            run_sitecustomize()
        try:
            self._start_up(with_site=not is_standard_site)
            self._program()
        except (_Stop, Unreadable) as stop:
            stopped = str(stop)
        late = lookahead.Lookahead(self.modules, self.replayed, self.question["changers"])
        if self.packages:
            late.read([*self.modules.sources.values()], self.question["late"])
        missing = [name for name in self.question["preload"] if not self.modules.specs(name)]
        frameworks = self.question["frameworks"]
        imported = reliance.packages_imported(self.modules) if frameworks else set()
        sys.path[:] = own_path  # so that what we import from here on is none of the user's
        return {
            "steps": self.steps,
            "stopped": stopped,
            "packages": [*self.packages],
            "folder": self.folder,
            "standard_site": is_standard_site,
            "late": late.wanted,
            "late_refused": late.refusal,
            "variables_set": late.variables_set,
            "frameworks_used": reliance.frameworks_used(self.modules, imported, frameworks),
            "needs_rehearsal": reliance.is_hidden(self.modules, [*self.packages], frameworks),
            "not_installed": missing,
            "files": [source.path for source in self.modules.sources.values()],
        }

    def _start_up(self, with_site: bool) -> None:
        """What Python runs, and adds to the path, between our hook and the program."""
        target = self.question["target"]
        is_module = self.question["is_module"]
        self.folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        if with_site:
            self._own_module("sitecustomize", [])
        if sys.modules["site"].ENABLE_USER_SITE:
            self._own_module("usercustomize", [])
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, self.folder)
            self.steps.append({"action": "path", "index": 0, "entry": self.folder})

    def _program(self) -> None:
        target = self.question["target"]
        if not self.question["is_module"]:
            main = Source(os.path.join(os.getcwd(), target), "__main__", "")
            if self.question["is_command"]:
                self._claim_entry_point(main)
        else:
            standing, package = self.modules.standing(target, [])
            if standing is None:
                raise _Stop(f"there is no module {package}")
            self.modules.program_packages.add(target.partition(".")[0])
            sources = self.modules.own_sources(target, ["__main__"])
            if not sources:
                raise _Stop(f"{target} cannot be read as Python source")
            for parent in sources[:-1]:
                if standing is Standing.VOUCHED:
                    self._add_import(f"import {parent.name}", package, parent, 1)
                else:
                    self._file(parent)
            main = Source(sources[-1].path, "__main__", sources[-1].package)
        self.main = self.modules.sources["__main__"] = main
        self._file(main)

    def _claim_entry_point(self, script: Source) -> None:
        """A console script is a few lines that call the real program, in an installed package."""
        for node in script.tree.body:
            if isinstance(node, ast.ImportFrom) and node.module:
                self.modules.program_packages.add(node.module.partition(".")[0])
                return

    def _own_module(self, module: str, names: list[str]) -> None:
        for source in self.modules.own_sources(module, names):
            self._file(source)

    def _file(self, source: Source) -> None:
        if source.name not in self.scopes:
            scope = self.scopes[source.name] = Scope(source)
            scope.may_rename_program = source is self.main and self.question["is_command"]
            self._block(source.tree.body, scope)

    def _block(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            if self.may_skip and not scope.is_inert(node):
                raise _Stop(f"{self.may_skip} may raise, and so skip what follows")
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._import(node, scope.source)
                scope.bind_import(node)
                self._bind_functions(node, scope)
            elif scope.is_inert(node):
                scope.bind(node)
                if self.is_caught:
                    self.may_skip = self.may_skip or scope.source.place(node)
            elif isinstance(node, ast.Try):
                self._try(node, scope)
            elif function := _function_called(node, scope):
                self._call(function, node, scope)
            else:
                try:
                    self._evaluate(node, scope)
                except Unknown:
                    raise self._stop_at(node, scope) from None

    def _stop_at(self, node: ast.stmt, scope: Scope) -> _Stop:
        """The reason names the function that is called, if that is in an installed package."""
        call = _main_call(node, scope)
        name = (scope.dotted(call.func) if call else None) or ""
        place = scope.source.place(node)
        if self.modules.is_installed(name.partition(".")[0]):
            return _Stop(f"{place} calls {name}, which could affect later imports")
        return _Stop(f"{place} could affect later imports")

    def _bind_functions(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        """Take note of the functions that `from ... import` takes from a file that we have read."""
        if isinstance(node, ast.ImportFrom):
            theirs = self.scopes.get(scope.source.imported(node)[0][0])
            for alias in node.names:
                if theirs and alias.name in theirs.functions:
                    scope.functions[alias.asname or alias.name] = theirs.functions[alias.name]

    def _call(self, function: Function, node: ast.stmt, scope: Scope) -> None:
        """Read a function's body in the place of the statement that calls it."""
        if function in self.calls:
            raise self._stop_at(node, scope)
        body = list(function.node.body)
        last = body[-1]
        if isinstance(last, ast.Return):  # any other `return` stops the scan
            value = last.value or ast.Constant(None)
            body[-1] = ast.copy_location(ast.Expr(value), last)
        self.calls.append(function)
        try:
            self._block(body, function.local_scope())
        finally:
            self.calls.pop()
        if _is_exit(node, scope):
            raise _Stop(f"{scope.source.place(node)} ends the program")
        scope.bind(node)

    def _evaluate(self, node: ast.stmt, scope: Scope) -> None:
        """Follow an `if`, or repeat a change to the environment or the path, given constants."""
        if isinstance(node, ast.If):
            return self._block(node.body if scope.value(node.test) else node.orelse, scope)
        action = node.value if isinstance(node, ast.Expr) else node
        function = scope.dotted(action.func) if isinstance(action, ast.Call) else None
        if writes := scope.environment_writes(action):
            pairs = [(scope.value(name), scope.value(value)) for name, value in writes]
            if not all(type(text) is str for pair in pairs for text in pair):
                raise Unknown
            if any("\0" in name + value or "=" in name or not name for name, value in pairs):
                raise Unknown  # it raises
            how = "default" if function == "os.environ.setdefault" else "set"
            self.steps.append({"action": how, "variables": dict(pairs)})
        elif isinstance(action, ast.Call) and function in ("sys.path.append", "sys.path.insert"):
            arguments = [scope.value(argument) for argument in action.args]
            if function == "sys.path.append":
                arguments.insert(0, sys.maxsize)
            if [type(argument) for argument in arguments] != [int, str]:
                raise Unknown
            sys.path.insert(*arguments)
            self.steps.append({"action": "path", "index": arguments[0], "entry": arguments[1]})
        else:
            raise Unknown
        if not self.calls:  # a function may be called again, where we do not see it
            self.replayed.add(node)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        # The template finds out whether an import fails. Of anything else, we cannot know.
        if not all(isinstance(each, (ast.Import, ast.ImportFrom)) for each in node.body):
            if not all(map(scope.is_inert, node.handlers)):
                raise _Stop(f"{scope.source.place(node)} could affect later imports")
        was_caught = self.is_caught
        try:
            self.is_caught = was_caught or bool(node.handlers)
            self._block(node.body, scope)
        except _Missing:
            self.is_caught = was_caught
            handler = next(filter(_catches_import_errors, node.handlers), None)
            if handler is None:
                raise
            self._block(handler.body, scope)
        else:
            self.is_caught = was_caught
            self._block(node.orelse, scope)
        if not was_caught:
            self.may_skip = None
        self._block(node.finalbody, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, source: Source) -> None:
        for module, names in source.imported(node):
            if module.startswith("_launch_worker"):  # in a script that we wrote, for launcher.run
                continue
            standing, package = self.modules.standing(module, names)
            where = f"{source.place(node)} imports {package}"
            if standing is Standing.OWN and self.modules.specs(module)[-1].name != module:
                raise _Missing(f"{source.place(node)} imports {module}, which does not exist")
            if standing is None:
                raise _Missing(f"{where}, which is not installed")
            if standing is Standing.UNKNOWN:
                raise _Stop(f"{where}, which nobody vouches for (see job.preload)")
            if standing is Standing.OWN:
                self._own_module(module, names)
            elif standing is Standing.VOUCHED and module != "__future__":
                code = f"from {module} import {', '.join(names)}" if names else f"import {module}"
                self._add_import(code, package, source, node.lineno)

    def _add_import(self, code: str, package: str, source: Source, line: int) -> None:
        if self.modules.is_installed(package):
            self.packages[package] = None
        if not any(step.get("code") == code for step in self.steps):
            place = {"file": source.path, "line": line, "module": source.name}
            main_file = self.main.path if self.main else None
            what = {"action": "import", "code": code, "package": package}
            self.steps.append({**what, "main_file": main_file, **place})


def _is_exit(node: ast.stmt, scope: Scope) -> bool:
    """Whether this is `sys.exit(...)` or `raise SystemExit(...)`."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return scope.dotted(node.value.func) == "sys.exit"
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return scope.dotted(node.exc.func) == "builtins.SystemExit"
    return False


def _main_call(node: ast.stmt, scope: Scope) -> ast.Call | None:
    """The call in `f()`, `name = f()`, `sys.exit(f())` or `raise SystemExit(f())`."""
    if isinstance(node, ast.Assign) and not all(map(scope.is_inert, node.targets)):
        return None
    value: ast.expr | None = None
    if isinstance(node, (ast.Expr, ast.Assign)):
        value = node.value
    elif isinstance(node, ast.Raise) and _is_exit(node, scope):
        value = node.exc
    if isinstance(value, ast.Call) and _is_exit(node, scope):
        value = value.args[0] if value.args else None
    return value if isinstance(value, ast.Call) else None


def _function_called(node: ast.stmt, scope: Scope) -> Function | None:
    """The user's function whose body is the first thing of any effect that a statement runs."""
    call = _main_call(node, scope)
    if call is None or not isinstance(call.func, ast.Name):
        return None
    if not all(map(scope.is_inert, [*call.args, *call.keywords])):
        return None
    return scope.functions.get(call.func.id)


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    if handler.type is None:
        return True
    return any(getattr(node, "id", None) in _CATCH_IMPORT_ERRORS for node in ast.walk(handler.type))
