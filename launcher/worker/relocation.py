"""Have a rank import a copy of a checkout, where an editable install leads to the original."""

from __future__ import annotations

import json
import os
import sys

VARIABLE = "LAUNCH_CODE"
"""JSON that gives the folder of the copy for each original."""


def _moved(path: str) -> str:
    real = os.path.realpath(path)
    copies: dict[str, str] = json.loads(os.environ[VARIABLE])
    kept = (*map(os.path.realpath, copies.values()), os.path.realpath(sys.prefix))
    if not os.path.isabs(path) or any(f"{real}/".startswith(f"{each}/") for each in kept):
        return path
    for original, copy in copies.items():
        original = os.path.realpath(original)
        if f"{real}/".startswith(f"{original}/"):
            moved = copy + real[len(original) :]
            is_there = os.path.exists(moved) or os.path.exists(f"{moved}.py")
            return moved if is_there and os.path.realpath(moved) != real else path
    return path


def redirect() -> None:
    """An install either adds to sys.path, or has a finder with a table of packages."""
    if VARIABLE not in os.environ:
        return
    sys.path[:] = [_moved(entry) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools
            _redirect_table(getattr(module, "MAPPING", {}))
            for folders in getattr(module, "NAMESPACES", {}).values():
                folders[:] = map(_moved, folders)
        elif name == "editables.redirector":  # hatchling and pdm
            _redirect_table(module.RedirectingFinder._redirections)


def _redirect_table(table: dict[str, str]) -> None:
    table.update({package: _moved(path) for package, path in table.items()})


def missed() -> str | None:
    """A module that has been imported from the original all the same."""
    if VARIABLE not in os.environ:
        return None
    originals = tuple(f"{each}/" for each in json.loads(os.environ[VARIABLE]))
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(path, str) and path.startswith(originals) and not name.startswith("_launch"):
            if name != "sitecustomize" and _moved(path) != path:
                return path
    return None
