"""Copy other people's plugins for nodes that may not have them installed.

Only a plugin's own package goes along. If it needs another that a node lacks, it fails to load
there, and the node refuses a job that uses it.
"""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Iterable
from pathlib import Path

_LARGEST = 4 << 20
"""A package that is larger is a library that happens to have a plugin, and has to be installed."""


def copy(entries: Iterable[importlib.metadata.EntryPoint], folder: Path) -> None:
    """Lay them out in `folder` as if they had been installed there."""
    for entry in entries:
        source = _source(entry.module.partition(".")[0])
        if source is None or entry.dist is None:
            continue
        about = folder / f"{entry.dist.name.replace('-', '_')}-{entry.dist.version}.dist-info"
        about.mkdir(parents=True, exist_ok=True)
        (about / "METADATA").write_text(f"Name: {entry.dist.name}\nVersion: {entry.dist.version}\n")
        (about / "entry_points.txt").write_text(entry.dist.read_text("entry_points.txt") or "")
        if source.is_dir():
            ignore = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(source, folder / source.name, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder)


def _source(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.origin or not Path(spec.origin).is_file():
        return None
    source = Path(spec.origin)
    if not spec.submodule_search_locations:
        return source
    files = (path for path in source.parent.rglob("*") if "__pycache__" not in path.parts)
    size = sum(path.stat().st_size for path in files if path.is_file())
    return source.parent if size <= _LARGEST else None
