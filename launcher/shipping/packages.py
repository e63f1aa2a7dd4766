"""Which imports lead into the project on the client, and must lead to the copy on a node."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher import interpreter
from launcher.model.shipment import Distribution, Imports, Package
from launcher.shipping.selection import Selection

_SCRIPT = str(Path(__file__).parent.parent / "worker" / "editables.py")
_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_PROJECT_NAME = re.compile(r"""^\s*(?:setup\()?name\s*=\s*["']?([\w.-]+)""", re.MULTILINE)


def imports_of(selection: Selection, roots: Sequence[str], modules: frozenset[str]) -> Imports:
    """`modules` are those that the program is known to import."""
    packages: dict[str, str] = {}
    unsent: dict[str, str] = {}
    folders: list[str] = []
    distributions = []
    for answer in installs():
        for name, path in answer["packages"].items():
            if copy := selection.copy_of(path):
                packages.setdefault(name, copy)
            elif name in modules and name != "launcher" and not selection.is_inside(path):
                if _is_importable(Path(path)):
                    unsent.setdefault(name, path)
        folders += filter(None, map(selection.copy_of, answer["folders"]))
        for folder, *facts in answer["distributions"]:
            if selection.copy_of(folder):
                distributions.append(Distribution(*facts))
    likely: dict[str, str] = {}
    for root in map(Path, roots):
        own_name = _project_name(root)
        for path in _packages_by_layout(root):
            if copy := selection.copy_of(str(path)):
                table = packages if path.name.lower() == own_name else likely
                table.setdefault(path.name, copy)
    return Imports(
        _as_packages(packages),
        _as_packages({name: path for name, path in likely.items() if name not in packages}),
        tuple(dict.fromkeys(folders)),
        tuple(dict.fromkeys(distributions)),
        _as_packages({name: path for name, path in unsent.items() if name not in packages}),
    )


def _as_packages(table: dict[str, str]) -> tuple[Package, ...]:
    return tuple(Package(name, path) for name, path in sorted(table.items()))


def _is_importable(path: Path) -> bool:
    """Any other folder can be imported too, but is more likely to hold data."""
    return path.is_file() or (path / "__init__.py").is_file()


@functools.cache
def installs() -> list[dict[str, Any]]:
    """What our own Python says, and that of the active environment: `launch` may be installed
    apart from the project's packages."""
    pythons = [sys.executable]
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        pythons.append(os.path.join(active, "bin", "python"))
    outputs = (interpreter.output_of([python, _SCRIPT], os.environ, ".") for python in pythons)
    return [answer for answer in map(interpreter.last_json, outputs) if answer]


def _project_name(root: Path) -> str | None:
    """As its package would be spelt."""
    for file in (root / name for name in _PROJECT_FILES):
        if os.path.isfile(file) and os.access(file, os.R_OK):
            if found := _PROJECT_NAME.search(file.read_text(errors="replace")):
                return re.sub(r"[.-]", "_", found[1].lower())
    return None


def _packages_by_layout(root: Path) -> Iterator[Path]:
    """What installing the project would probably provide. A laptop need not have it installed."""
    source = root / "src"
    if source.is_dir() and not (source / "__init__.py").exists():
        yield from (file.parent for file in sorted(source.glob("*/__init__.py")))
    if (name := _project_name(root)) and (root / name / "__init__.py").exists():
        yield root / name
