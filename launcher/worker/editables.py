"""What a Python imports from source folders, by editable installs or by PYTHONPATH.

Run as a script, it prints that as JSON. So it imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def tables() -> Iterator[dict[str, str]]:
    """An install either adds to sys.path, or has a finder with a table of paths by package."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools
            yield getattr(module, "MAPPING", {})
        elif name == "editables.redirector":  # hatchling and pdm
            yield module.RedirectingFinder._redirections


def is_installed(path: str) -> bool:
    """Whether it belongs to this Python, or was copied into an environment."""
    standard = os.path.dirname(os.__file__)
    if f"{path}/".startswith(f"{standard}/"):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))


def _as_a_source(path: str) -> str:
    """A package's folder, or a module's file. The tables have several ways to write them."""
    if os.path.basename(path) == "__init__.py":
        return os.path.dirname(path)
    return path if os.path.exists(path) else f"{path}.py"


def _found_in(folder: str) -> Iterator[tuple[str, str]]:
    """Only what an import would really take from there."""
    from importlib.machinery import PathFinder

    for entry in os.listdir(folder):
        name, path = entry.removesuffix(".py"), os.path.join(folder, entry)
        spec = PathFinder.find_spec(name) if name.isidentifier() else None
        if spec and path in (spec.origin, *(spec.submodule_search_locations or ())):
            yield name, path


def _distributions() -> Iterator[tuple[str, str, str, str]]:
    import importlib.metadata
    import json
    from urllib.parse import unquote, urlsplit

    for each in importlib.metadata.distributions():
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            folder, entry_points = unquote(urlsplit(origin["url"]).path), "entry_points.txt"
            yield folder, each.metadata["Name"], each.version, each.read_text(entry_points) or ""


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    import json

    folders = [each for each in sys.path if not is_installed(each) and os.path.isdir(each)]
    folders = [each for each in folders if os.access(each, os.R_OK)]
    packages = {name: _as_a_source(path) for table in tables() for name, path in table.items()}
    for folder in folders:
        packages.update(_found_in(folder))
    answer = {"packages": packages, "folders": folders, "distributions": list(_distributions())}
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
