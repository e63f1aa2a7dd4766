"""Find and parse the modules that a program imports, without running any."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import os

from .. import imports
from ..frames import is_standard
from .vouching import Standing, Vouching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_FILES = 400
"""Of the program's own, for those who read it whole."""


class Unreadable(Exception):
    """The message names a file that is not Python source."""


class Source:
    """A file of the user's own."""

    def __init__(self, path: str, name: str, package: str) -> None:
        self.path, self.name, self.package = path, name, package
        try:
            if not os.path.isfile(path):  # reading a pipe would take the script from the ranks
                raise OSError
            with open(path, "rb") as file:
                self.text = file.read()
            self.tree = ast.parse(self.text)
        except (OSError, SyntaxError, ValueError, RecursionError):
            raise Unreadable(f"{os.path.basename(path)} cannot be read as Python source") from None

    def place(self, node: ast.stmt | ast.expr) -> str:
        """FILE:LINE, for messages. A file in a package is shown from that package's name on."""
        parts = self.path.split(os.sep)
        depth = len(self.package.split(".")) + 1 if self.package else 1
        if parts[-1].startswith("__"):
            depth = max(depth, 2)
        for folder in {"site-packages", "dist-packages"}.intersection(parts):
            depth = parts[::-1].index(folder)
        return f"{os.sep.join(parts[-depth:])}:{node.lineno}"

    def imported(self, node: ast.Import | ast.ImportFrom) -> list[tuple[str, list[str]]]:
        """Each module that a statement names, with what it takes from that module."""
        if isinstance(node, ast.Import):
            return [(alias.name, []) for alias in node.names]
        try:
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), self.package
            )
        except ImportError:
            module = "."
        return [(module, [alias.name for alias in node.names])]


class Modules:
    def __init__(self, vouching: Vouching) -> None:
        self.vouching = vouching
        self.program_packages: set[str] = set()
        """Packages that count as the user's own even if they are installed."""
        self.sources: dict[str, Source] = {}

    def specs(self, module: str) -> list[Any]:
        """The specs of `a`, `a.b` and `a.b.c`, as far as they exist."""
        found: list[Any] = []
        for part in module.split("."):
            if not found:
                spec = imports.find_spec(part) if part else None
            else:
                folders = list(found[-1].submodule_search_locations or ())
                spec = _find_inside(found[-1].name, part, folders)
            if spec is None:
                break
            found.append(spec)
        return found

    def standing(self, module: str, names: list[str]) -> tuple[Standing | None, str]:
        """What kind of package an import reaches, or None if it is missing; and its name."""
        for spec in self.specs(module):
            standing = self.vouching.standing(spec)
            in_program = spec.name.partition(".")[0] in self.program_packages
            if standing is Standing.UNKNOWN and in_program:
                return Standing.OWN, spec.name
            if standing is not Standing.NAMESPACE:
                return standing, spec.name
            if spec.name == module:
                inner = [self.standing(f"{module}.{name}", []) for name in names]
                doubtful = (each for each in inner if each[0] is not Standing.VOUCHED)
                return next(doubtful, (Standing.VOUCHED, module))
        return None, module

    def is_installed(self, package: str) -> bool:
        """Whether it has a file of its own, outside the standard library."""
        specs = self.specs(package)
        if not specs or not specs[-1].has_location:
            return False
        return not is_standard(specs[-1].origin)

    def own_sources(self, module: str, names: list[str]) -> list[Source]:
        """The files that importing one of the user's modules runs, in order."""
        wanted = [module, *(f"{module}.{name}" for name in names)]
        specs = {spec.name: spec for name in wanted for spec in self.specs(name)}
        return [self._source(spec) for spec in specs.values() if spec.has_location]

    def _source(self, spec: Any) -> Source:
        if spec.name not in self.sources:
            self.sources[spec.name] = Source(spec.origin, spec.name, spec.parent)
        return self.sources[spec.name]


def _find_inside(parent: str, name: str, folders: list[str]) -> Any:
    # By its last name alone, because a namespace package would look for its parent in sys.modules.
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None:
        return None
    spec.name = f"{parent}.{name}"
    if spec.origin is None:
        inside = (os.path.join(folder, name) for folder in folders)
        spec.submodule_search_locations = list(filter(os.path.isdir, inside))
    return spec
