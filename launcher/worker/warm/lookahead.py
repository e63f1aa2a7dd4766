"""Read all of the user's code, to decide whether a late import may be made early.

Such a module reads variables, the path and the logging set-up when it is imported. So it is
preloaded only if nothing that the program runs could have changed those by then.
"""

from __future__ import annotations

import ast
import re

from .modules import MOST_FILES, Modules, Source, Unreadable
from .scope import Scope
from .vouching import Standing

# Any use of these but the ways of reading below counts as a change.
_INPUTS = {"os.environ", "os.environb", "sys.meta_path", "sys.modules", "sys.path"}
_READERS = {"copy", "get", "index", "items", "keys", "values"}
_COPIERS = {"builtins.dict", "builtins.len", "builtins.list", "builtins.print", "builtins.sorted"}
_CHANGERS = (
    r"(os|contextlib)\.f?chdir|os\.(putenv|unsetenv)|site\.addsitedir|tempfile\.tempdir"
    r"|logging\.(config\.\w+Config|setLoggerClass)|.*\.loggerDict"
)
_RUNS_UNSEEN_CODE = re.compile(
    r"builtins\.(exec|__import__)|importlib\.(import_module|util\.module_from_spec)|runpy\.\w+"
)


class _Refusal(Exception):
    pass


class Lookahead:
    def __init__(self, modules: Modules, replayed: set[ast.AST], changers: list[str]) -> None:
        """`replayed` are the statements that the template will have run as well. `changers` are
        patterns for the functions of vouched packages that change variables or the path."""
        self.modules, self.replayed = modules, replayed
        self.changers = re.compile("|".join([_CHANGERS, *changers]))
        self.wanted: list[str] = []
        self.refusal: str | None = None
        self.variables_set: dict[str, str] = {}
        """Where the program sets each. The template checks them against what is really read."""
        self.sources: list[Source] = []

    def read(self, sources: list[Source], patterns: dict[str, str]) -> None:
        """`patterns` has, for each late import, what a program that comes to need it contains."""
        self.sources = list(sources)
        try:
            if patterns:
                for source in self.sources:  # which grows as imports are found
                    self._check(source)
        except (_Refusal, Unreadable) as refusal:
            self.refusal = str(refusal)
        for module, pattern in patterns.items():
            if any(re.search(pattern.encode(), source.text) for source in self.sources):
                self.wanted.append(module)

    def _check(self, source: Source) -> None:
        scope = Scope(source)
        for node in ast.walk(source.tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                scope.bind_import(node)
                self._follow(node, source)
        replayed = {each for node in self.replayed for each in ast.walk(node)}
        harmless: set[ast.AST] = set()
        for node in ast.walk(source.tree):  # which gives a node before its children
            if node in replayed:
                continue
            harmless.update(_read_only(node, scope), self._named_writes(node, scope))
            if isinstance(node, (ast.Name, ast.Attribute)):
                name = scope.dotted(node) or f".{getattr(node, 'attr', '')}"
                if (name in _INPUTS and node not in harmless) or self.changers.fullmatch(name):
                    raise _Refusal(f"{source.place(node)} uses {name}")
                if _RUNS_UNSEEN_CODE.fullmatch(name):
                    raise _Refusal(f"{source.place(node)} runs code that cannot be read ahead")

    def _follow(self, node: ast.Import | ast.ImportFrom, source: Source) -> None:
        for module, names in source.imported(node):
            standing, package = self.modules.standing(module, names)
            if standing is Standing.UNKNOWN:
                raise _Refusal(f"{source.place(node)} imports {package}, which nobody vouches for")
            if standing is Standing.OWN:
                found = self.modules.own_sources(module, names)
                self.sources += [each for each in found if each not in self.sources]
        if len(self.sources) > MOST_FILES:
            raise _Refusal(f"the program has more than {MOST_FILES} files")

    def _named_writes(self, node: ast.AST, scope: Scope) -> list[ast.AST]:
        """Note a change of variables whose names are written out. Returns its `os.environ`."""
        names: list[ast.expr] = []
        if isinstance(node, ast.Subscript) and scope.dotted(node.value) == "os.environ":
            names, environ = [node.slice], node.value
            if isinstance(node.ctx, ast.Load):
                return []
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            environ = node.func.value
            names = [name for name, _ in scope.environment_writes(node) or ()]
            if scope.dotted(node.func) == "os.environ.pop":
                names = node.args[:1]
        constants = [name.value for name in names if isinstance(name, ast.Constant)]
        if not names or len(constants) < len(names):
            return []
        for name in constants:
            self.variables_set.setdefault(str(name), scope.source.place(environ))
        return [environ]


def _read_only(node: ast.AST, scope: Scope) -> list[ast.AST]:
    """The children of `node` that it only reads."""
    if isinstance(node, ast.Attribute) and node.attr in _READERS:
        return [node.value]
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return [node.value]
    if isinstance(node, (ast.Compare, ast.BinOp, ast.FormattedValue)):
        return list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.For, ast.comprehension)):
        return [node.iter]
    if isinstance(node, ast.Dict):
        return [value for key, value in zip(node.keys, node.values) if key is None]
    if isinstance(node, ast.Call) and scope.dotted(node.func) in _COPIERS:
        return list(node.args)
    return []
