"""What the statements of one file do, as far as can be told without running them."""

from __future__ import annotations

import ast
import os
import pathlib
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .modules import Source

# Calls and decorators that cannot change what a later import does.
_PURE_CALLS = re.compile(
    r"""
    builtins\.(bool|bytes|classmethod|dict|float|frozenset|getattr|hasattr|int|isinstance|len|list
        |max|min|object|property|range|set|sorted|staticmethod|str|tuple)
    | abc\.abstractmethod | collections\.(OrderedDict|defaultdict|namedtuple)
    | contextlib\.contextmanager | dataclasses\.(dataclass|field) | enum\.(auto|unique)
    | functools\.(cache|cached_property|lru_cache|partial|total_ordering)
    | importlib[._]metadata\.(distribution|metadata|version) | logging\.getLogger
    | os\.(environ\.get|getcwd|getenv) | os\.path\.\w+ | pathlib\.Path(\.cwd|\.home)?
    | re\.compile | torch\.(inference_mode|no_grad) | typing(_extensions)?\.\w+
    """,
    re.VERBOSE,
)
# The same, for methods of the strings, paths and containers that such calls return.
_PURE_METHODS = {
    "absolute", "as_posix", "endswith", "format", "get", "items", "join", "joinpath", "keys",
    "lower", "partition", "removesuffix", "resolve", "setter", "split", "startswith", "strip",
    "upper", "values",
}  # fmt: skip
# What has the same value here as it will have in every rank.
_SAME_EVERYWHERE = re.compile(
    r"builtins\.str|os\.(getcwd|name|pardir|sep)|os\.path\.(abspath|dirname|join|normpath|realpath)"
    r"|pathlib\.Path(\.cwd)?|sys\.(path|platform|version_info(\.\w+)?)"
)
_ONLY_BINDING = (
    ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Assert, ast.ClassDef, ast.Delete, ast.Expr,
    ast.For, ast.If, ast.Pass, ast.Raise, ast.Try,
)  # fmt: skip
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Unknown(Exception):
    """The value of an expression cannot be known before the program runs."""


class Function:
    """A function whose body runs when it is called, and the names that are global to it."""

    def __init__(self, node: ast.FunctionDef, scope: Scope) -> None:
        self.node, self.scope = node, scope

    def local_scope(self) -> Scope:
        """The names as they are when a call begins."""
        local = Scope(self.scope.source)
        local.origins, local.variables = dict(self.scope.origins), set(self.scope.variables)
        local.constants, local.functions = dict(self.scope.constants), dict(self.scope.functions)
        parameters = [each.arg for each in ast.walk(self.node.args) if isinstance(each, ast.arg)]
        assigned = [name for statement in self.node.body for name in _names_set(statement)]
        for name in (*parameters, *assigned):
            local.forget(name)
            local.origins.pop(name, None)
            local.variables.add(name)
        return local


class Scope:
    """The names of one file or one call, as its statements are read from the top."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.may_rename_program = False
        """Whether it is a console script, which takes a Windows suffix off `sys.argv[0]`."""
        self.functions: dict[str, Function] = {}
        """The names that are certain to stand for these functions of the user's."""
        self.origins: dict[str, str] = {}
        """Names that stand for a module or for code, such as `osp` for "os.path"."""
        self.variables = {"__name__", "__file__"}
        self.constants: dict[str, Any] = {"__name__": source.name, "__file__": source.path}

    def bind_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                origin = f"{'.' * node.level}{node.module}.{alias.name}"
            else:
                origin = alias.name if alias.asname else alias.name.partition(".")[0]
            name = alias.asname or alias.name.partition(".")[0]
            self.origins[name] = origin
            self.forget(name)
            if name == "*":
                self.functions.clear()

    def forget(self, name: str) -> None:
        """Take note that a name no longer has the value that we knew."""
        self.constants.pop(name, None)
        self.functions.pop(name, None)

    def bind(self, node: ast.stmt) -> None:
        """Take note of the names that an inert statement sets."""
        if isinstance(node, _DEFINITIONS):
            self.origins[node.name] = f".{node.name}"
            self.forget(node.name)
            if isinstance(node, ast.FunctionDef) and _runs_when_called(node):
                self.functions[node.name] = Function(node, self)
            return
        assigned = {}
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            try:
                assigned[node.targets[0].id] = self.value(node.value)
            except Unknown:
                assigned = {}
        for each in ast.walk(node):
            if isinstance(each, _DEFINITIONS):
                self.origins[each.name] = f".{each.name}"
                self.forget(each.name)
            elif isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
                self.variables.add(each.id)
                self.forget(each.id)
        self.constants.update(assigned)

    def dotted(self, node: ast.AST) -> str | None:
        """The full name of what an expression such as `osp.join` refers to, if it has one."""
        if isinstance(node, ast.Attribute):
            owner = self.dotted(node.value)
            return owner and f"{owner}.{node.attr}"
        if not isinstance(node, ast.Name):
            return None
        if node.id in self.origins:
            return self.origins[node.id]
        return None if node.id in self.variables else f"builtins.{node.id}"

    def is_inert(self, node: ast.AST) -> bool:
        """Whether running this does nothing but bind names."""
        children = list(ast.iter_child_nodes(node))
        for decorator in getattr(node, "decorator_list", ()):
            if not isinstance(decorator, ast.Call) and not self._is_pure(decorator):
                return False
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if node.name == "__init_subclass__":  # which a later `class` would call
                return False
            if node.name == "__getattr__" and node.col_offset == 0:  # or a later import
                return False
            children = [node.args, *node.decorator_list]
        elif isinstance(node, ast.Lambda):
            children = [node.args]
        elif isinstance(node, ast.keyword) and node.arg == "metaclass":
            return self.dotted(node.value) == "abc.ABCMeta"
        elif isinstance(node, ast.Call) and not self._is_pure(node.func):
            return False
        elif isinstance(node, (ast.Attribute, ast.Subscript)):
            is_renaming = self.may_rename_program and self.dotted(node.value) == "sys.argv"
            if not isinstance(node.ctx, ast.Load) and not is_renaming:
                return False
        elif isinstance(node, ast.stmt) and not isinstance(node, _ONLY_BINDING):
            return False
        return all(map(self.is_inert, children))

    def _is_pure(self, function: ast.expr) -> bool:
        name = self.dotted(function) or ""
        if _PURE_CALLS.fullmatch(name):
            return True
        if self.may_rename_program and name == "re.sub":
            return True
        is_of_a_value = not name or name.startswith("builtins.")
        return is_of_a_value and getattr(function, "attr", None) in _PURE_METHODS

    def value(self, node: ast.expr) -> Any:
        """Evaluate an expression that is made of constants, `__file__` and path functions."""
        if (self.dotted(node) or "").endswith(".TYPE_CHECKING"):
            return False
        if not (self.is_inert(node) and self._is_constant(node)):
            raise Unknown
        try:
            names = {name: _resolve(origin) for name, origin in self.origins.items()}
            return eval(compile(ast.Expression(node), "", "eval"), names | self.constants)
        except Exception:
            raise Unknown from None

    def _is_constant(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name) and node.id in self.constants:
            return True
        if name := self.dotted(node):
            return bool(_SAME_EVERYWHERE.fullmatch(name))
        if isinstance(node, (ast.Name, ast.Set)):  # a set's order differs between processes
            return False
        return all(map(self._is_constant, ast.iter_child_nodes(node)))

    def environment_writes(self, node: ast.AST) -> list[tuple[ast.expr, ast.expr]] | None:
        """The names and values that an assignment or a call puts in `os.environ`, if it does."""
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            target = node.targets[0]
            if isinstance(target, ast.Subscript) and self.dotted(target.value) == "os.environ":
                return [(target.slice, node.value)]
        if not isinstance(node, ast.Call):
            return None
        function = self.dotted(node.func)
        if function == "os.environ.setdefault" and len(node.args) == 2:
            return [(node.args[0], node.args[1])]
        if function != "os.environ.update":
            return None
        pairs: list[tuple[Any, ast.expr]] = []
        for argument in node.args:
            if not isinstance(argument, ast.Dict):
                return None
            pairs += zip(argument.keys, argument.values)
        for keyword in node.keywords:
            name = keyword.arg and ast.copy_location(ast.Constant(keyword.arg), node)
            pairs.append((name, keyword.value))
        return pairs if all(name for name, _ in pairs) else None


def _runs_when_called(node: ast.FunctionDef) -> bool:
    """A decorator may put anything in a function's place, and a generator waits to be asked."""
    is_generator = any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in ast.walk(node))
    return not node.decorator_list and not is_generator


def _names_set(statement: ast.stmt) -> list[str]:
    names = []
    for node in ast.walk(statement):
        if isinstance(node, _DEFINITIONS):
            names.append(node.name)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
    return names


def _resolve(origin: str) -> Any:
    top, *attributes = origin.split(".")
    found: Any = {"os": os, "pathlib": pathlib, "sys": sys}.get(top)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found
