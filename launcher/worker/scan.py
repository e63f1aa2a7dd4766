"""Read a script, without running it, for the imports that the template may do on its behalf."""

from __future__ import annotations

import ast
import importlib.machinery
import os
import sys

from .frames import is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Calls and decorators that cannot change what a later import does.
_PURE = {
    "getLogger", "dataclass", "field", "TypeVar", "namedtuple", "property", "staticmethod",
    "classmethod", "contextmanager", "lru_cache", "cache", "no_grad", "inference_mode", "Path",
    "int", "float", "str", "bool", "len", "getenv", "get", "join", "dirname", "abspath",
}  # fmt: skip


class _Stop(Exception):
    pass


class Scan:
    def __init__(self, target: str, is_module: bool) -> None:
        self.statements: list[str] = []
        self.sources: dict[str, bytes] = {}
        self.stopped: str | None = None
        self._seen: set[str] = set()
        try:
            if is_module:
                spec = self._find(target)
                main = f"{target}.__main__" if spec and spec.submodule_search_locations else target
                self._own_module(main)
            else:
                self._file(target, "")
        except _Stop as stop:
            self.stopped = str(stop)

    def changed(self) -> bool:
        return any(_read(path) != source for path, source in self.sources.items())

    def _find(self, name: str) -> Any:
        """Like importlib.util.find_spec, which would import the parents."""
        top, *rest = name.split(".")
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
        for part in rest:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        return spec

    def _is_users(self, top: str) -> bool:
        spec = self._find(top)
        if spec is None:
            return False
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        return any(not is_library(place) for place in places)

    def _own_module(self, name: str) -> None:
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            module = ".".join(parts[:count])
            spec = None if module in self._seen else self._find(module)
            self._seen.add(module)
            if spec is not None and spec.has_location:
                package = (
                    module if spec.submodule_search_locations else ".".join(parts[: count - 1])
                )
                self._file(spec.origin, package)

    def _file(self, path: str, package: str) -> None:
        self.sources[path] = _read(path)
        try:
            tree = ast.parse(self.sources[path])
        except (SyntaxError, ValueError, RecursionError):
            raise _Stop(f"{os.path.basename(path)} cannot be read as Python source") from None
        self._block(tree.body, path, package, optional=False)

    def _block(self, body: list[ast.stmt], path: str, package: str, optional: bool) -> None:
        for node in body:
            where = f"{os.path.basename(path)}:{node.lineno}"
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                if not self._import(node, package):
                    if optional:
                        return
                    raise _Stop(f"{where} imports a module that is not installed")
            elif isinstance(node, ast.Try) and all(_inert(h) for h in node.handlers):
                self._block(node.body, path, package, optional=True)
                if not all(map(_inert, node.orelse + node.finalbody)):
                    raise _Stop(f"{where} could affect later imports")
            elif not (_inert(node) or _never_runs(node, package, path, self)):
                raise _Stop(f"{where} could affect later imports")

    def _import(self, node: ast.Import | ast.ImportFrom, package: str) -> bool:
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.Import):
            return all(self._want(name, f"import {name}", []) for name in names)
        module = node.module or ""
        if node.level:
            parents = package.split(".")[: len(package.split(".")) - node.level + 1]
            module = ".".join(filter(None, [*parents, module]))
        statement = f"from {module} import {', '.join(names)}"
        return module == "__future__" or bool(module and self._want(module, statement, names))

    def _want(self, module: str, statement: str, names: list[str]) -> bool:
        top = module.partition(".")[0]
        if top in self._seen or (top not in sys.modules and self._is_users(top)):
            for name in [module, *(f"{module}.{name}" for name in names)]:
                self._own_module(name)
        elif top not in sys.modules and self._find(top) is None:
            return False
        elif statement not in self.statements:
            self.statements.append(statement)
        return True


def _read(path: str) -> bytes:
    try:
        if not os.path.isfile(path):
            return b""  # reading a pipe would take the script away from the ranks
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _never_runs(node: ast.stmt, package: str, path: str, scan: Scan) -> bool:
    """`if TYPE_CHECKING:`, or the `if __name__ == "__main__":` of a module that is imported."""
    if not isinstance(node, ast.If) or node.orelse:
        return False
    imported = path != next(iter(scan.sources)) and not package
    is_main_guard = ast.unparse(node.test) == "__name__ == '__main__'"
    return _name(node.test) == "TYPE_CHECKING" or (imported and is_main_guard)


def _inert(node: ast.AST) -> bool:
    """Whether running this only binds names."""
    children = list(ast.iter_child_nodes(node))
    if any(_name(each) not in _PURE for each in getattr(node, "decorator_list", ())):
        return False
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        children = [node.args, *node.decorator_list]
    elif isinstance(node, ast.Lambda):
        children = [node.args]
    elif isinstance(node, ast.Call):
        if _name(node) not in _PURE:
            return False
    elif isinstance(node, (ast.Attribute, ast.Subscript)):
        if not isinstance(node.ctx, ast.Load):
            return False
    elif isinstance(node, ast.stmt):
        if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass, ast.ClassDef)):
            return False
    return all(map(_inert, children))
