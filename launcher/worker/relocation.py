"""Have a rank import the job's copy of the code, whatever its Python has installed."""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from . import editables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

VARIABLE = "LAUNCH_CODE"


def setting(
    copies: Mapping[str, str],
    packages: Mapping[str, str] = {},
    likely: Mapping[str, str] = {},
    folders: Sequence[str] = (),
) -> str:
    """The value for `VARIABLE`. `copies` gives the folder of the copy for each original. For the
    rest, which are paths in the copy, see `model.shipment.Imports`."""
    return json.dumps(
        {"copies": copies, "packages": packages, "likely": likely, "folders": folders}
    )


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _moved(path: str, copies: dict[str, str]) -> str:
    """The same place in the copy, if it has that."""
    real = os.path.realpath(path)
    kept = (*map(os.path.realpath, copies.values()), os.path.realpath(sys.prefix))
    if not os.path.isabs(path) or any(_is_within(real, each) for each in kept):
        return path
    for original, copy in copies.items():
        original = os.path.realpath(original)
        if _is_within(real, original):
            moved = copy + real[len(original) :]
            is_there = os.path.exists(moved) or os.path.exists(f"{moved}.py")
            return moved if is_there and os.path.realpath(moved) != real else path
    return path


def redirect() -> None:
    if VARIABLE not in os.environ:
        return
    given = json.loads(os.environ[VARIABLE])
    copies, sent = given["copies"], given["likely"] | given["packages"]
    # An editable install may lead to the original's very path.
    sys.path[:] = [_moved(entry, copies) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for folders in getattr(module, "NAMESPACES", {}).values():
                folders[:] = [_moved(folder, copies) for folder in folders]
    for table in editables.tables():
        for package, path in list(table.items()):
            if package in sent:  # or a module that has been deleted would be found there
                del table[package]
            else:
                table[package] = _moved(path, copies)
    sys.path += [folder for folder in given["folders"] if folder not in sys.path]
    if sent:
        sys.meta_path.insert(0, _Finder(given["packages"], given["likely"], [*copies.values()]))


class _Finder:
    """Finds the project's packages in the copy, before any install of them."""

    def __init__(self, packages: dict[str, str], likely: dict[str, str], copies: list[str]) -> None:
        self.places, self.likely = likely | packages, likely
        self.copies = [os.path.realpath(copy) for copy in copies]
        self.namespaces = set()
        """The names above those such as `company.package`."""
        for name in packages:
            while name := name.rpartition(".")[0]:
                self.namespaces.add(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.places and name not in self.namespaces:
            return None
        usual = PathFinder.find_spec(name, path)
        origin = usual.origin if usual else None
        if origin and any(_is_within(os.path.realpath(origin), copy) for copy in self.copies):
            return None  # such as a module beside the script, which comes first on the client too
        place = self.places.get(name, "")
        if name in self.likely:
            if name in sys.builtin_module_names or (origin and editables.is_installed(origin)):
                return None
        file = place if place.endswith(".py") else os.path.join(place, "__init__.py")
        if place and os.path.isfile(file):
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, file)
        if origin:  # a folder with no __init__.py never outranks a real package
            return None
        spec = ModuleSpec(name, None, is_package=True)
        others = usual.submodule_search_locations if usual else None
        spec.submodule_search_locations = list(
            dict.fromkeys(filter(None, [place, *(others or ())]))
        )
        return spec


def missed() -> str | None:
    """A module that has been imported from the original all the same."""
    if VARIABLE not in os.environ:
        return None
    copies = json.loads(os.environ[VARIABLE])["copies"]
    originals = tuple(f"{each}/" for each in copies)
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(path, str) and path.startswith(originals) and not name.startswith("_launch"):
            if name != "sitecustomize" and _moved(path, copies) != path:
                return path
    return None
