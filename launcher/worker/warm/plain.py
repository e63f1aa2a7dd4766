"""Prove, by reading it, that a small module is safe to import once for all ranks.

Frameworks import optional packages that only say where a library is, as JAX does `libtpu`. Such a
module needs nobody's word. All that it can reach is listed here, and of that only a variable can
differ between ranks, which the template's guards see being read.
"""

from __future__ import annotations

import ast
import builtins
import re

from .modules import Source, Unreadable
from .scope import Scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MODULES = {"__future__", "importlib", "importlib.metadata", "os", "os.path"}
_NAMES = re.compile(
    r"builtins\.(bool|int|str)|importlib\.metadata\.version"
    r"|os\.(getenv|environ\.(get|setdefault)|path\.(dirname|join))"
)


def is_plain(spec: Any) -> bool:
    """Whether the whole file, functions included, only works out paths and variables."""
    try:
        source = Source(str(spec.origin), spec.name, spec.parent)
    except Unreadable:
        return False
    scope = Scope(source)
    for node in ast.walk(source.tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            if not all(_is_allowed(*each) for each in source.imported(node)):
                return False
            scope.bind_import(node)
    for statement in source.tree.body:
        if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.FunctionDef)):
            scope.bind(statement)
    return _uses_only_allowed_names(source.tree, scope)


def _is_allowed(module: str, names: list[str]) -> bool:
    if module == "importlib":
        return names in ([], ["metadata"])
    return module in _MODULES and "*" not in names


def _uses_only_allowed_names(node: ast.AST, scope: Scope) -> bool:
    if isinstance(node, ast.Subscript) and scope.dotted(node.value) == "os.environ":
        return _uses_only_allowed_names(node.slice, scope)
    if isinstance(node, ast.Attribute):
        return bool(_NAMES.fullmatch(scope.dotted(node) or ""))
    if isinstance(node, ast.Name):
        name = scope.dotted(node)
        # Until a name such as `open` is bound, it is the built-in.
        is_its_own = name in (None, f".{node.id}") and not callable(vars(builtins).get(node.id))
        return is_its_own or bool(_NAMES.fullmatch(name or ""))
    return all(_uses_only_allowed_names(child, scope) for child in ast.iter_child_nodes(node))
