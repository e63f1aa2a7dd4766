"""Which of the user's files go to the nodes. There they keep their whole path, under one folder."""

import functools
import io
import os
import sys
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pathspec

from launcher import git
from launcher.errors import LaunchError
from launcher.model.program import RECORD
from launcher.model.schema import Program
from launcher.model.shipment import Shipment
from launcher.shipping.agent import anonymous

_OWN_RULES = ".launchignore"
_NEVER = (".git", "__pycache__", "node_modules", ".ipynb_checkpoints", RECORD)
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", RECORD)
"""A folder that has one of these is an environment, a cache or a run directory."""
_WHAT_GIT_WOULD_TRACK = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
_MOST_FILES = 100_000

_Rules = tuple[tuple[Path, pathspec.GitIgnoreSpec], ...]


def choose(program: Program, megabytes: float) -> Shipment:
    """The checkout around job.cwd, and the script's folder if that is elsewhere. With neither, it
    is job.cwd. Raises LaunchError if they hold more than `megabytes`."""
    if not megabytes:
        return Shipment(sys.executable, tuple(program.command))
    words = [
        os.path.abspath(os.path.join(program.cwd, w)) for w in program.command if "\0" not in w
    ]
    scripts = [word for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word)]
    if "/" in program.command[0] and not os.path.isabs(program.command[0]):
        scripts = [word for word in words[:1] if os.path.isfile(word)] + scripts
    roots = [*filter(None, [_checkout(program.cwd)])]
    beside = [os.path.dirname(script) for script in scripts[:1]]
    if not scripts:  # `launcher.run` puts its caller's own folder first
        beside = [program.cwd, *(program.env.get("PYTHONPATH") or "").split(os.pathsep)[:1]]
    for folder in filter(os.path.isdir, beside):
        if os.path.isabs(folder) and not any(Path(folder).is_relative_to(root) for root in roots):
            roots.append(folder)
    files, size = _measure(tuple(roots), tuple(scripts[:1]), megabytes)
    return Shipment(
        sys.executable, tuple(program.command), tuple(roots), (*scripts[:1],), len(files), size
    )


@functools.cache
def _measure(
    roots: tuple[str, ...], scripts: tuple[str, ...], megabytes: float
) -> tuple[list[Path], int]:
    files, sizes, total = [], Counter[Path](), 0
    for root, path in _listed(roots, scripts):
        size = path.stat().st_size if path.is_file() else 0
        sizes[root.joinpath(*path.relative_to(root).parts[:1])] += size
        files.append(path)
        total += size
        if total > megabytes * 1e6 or len(files) > _MOST_FILES:
            limit = f"backend.max_code_mb ({megabytes:g} MB)"
            limit = limit if total > megabytes * 1e6 else f"{_MOST_FILES:,} files"
            largest = ", ".join(f"{p} ({n / 1e6:.1f} MB)" for p, n in sizes.most_common(3))
            raise LaunchError(
                f"the code to send to the nodes is more than {limit}. The largest parts so far are "
                f"{largest}. List what is not needed in {root / _OWN_RULES}, or raise the limit."
            )
    return files, total


@functools.cache
def archive(shipment: Shipment) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for _, path in _listed(shipment.roots, shipment.scripts):
            target = (
                Path(os.path.normpath(path.parent / os.readlink(path)))
                if path.is_symlink()
                else path
            )
            is_inside = any(map(target.is_relative_to, shipment.roots))
            try:
                tar.add(
                    path if is_inside or not path.is_file() else path.resolve(),
                    str(path),
                    False,
                    filter=anonymous,
                )
            except OSError as error:
                fix = f"List it in {_OWN_RULES}."
                raise LaunchError(
                    f"cannot send {path} to the nodes: {error.strerror}. {fix}"
                ) from None
    return buffer.getvalue()


def _listed(roots: tuple[str, ...], scripts: tuple[str, ...]) -> Iterator[tuple[Path, Path]]:
    """Each file with its root. The script goes whatever the rules say."""
    unlisted = set(map(Path, scripts))
    for root in map(Path, roots):
        for path in _files(root, ()):
            unlisted.discard(path)
            yield root, path
    yield from ((path.parent, path) for path in unlisted)


def _checkout(folder: str) -> str | None:
    return git.top(folder) if git.ask(folder, "check-ignore", "-q", ".") is None else None


def _with_rules(rules: _Rules, folder: Path, *names: str) -> _Rules:
    for file in (folder / name for name in names):
        if file.is_file():
            lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
            try:
                rules = (*rules, (folder, pathspec.GitIgnoreSpec.from_lines(lines)))
            except ValueError as error:
                raise LaunchError(f"cannot read {file}: {error}. Correct that line.") from None
    return rules


def _is_ignored(path: Path, rules: _Rules, is_folder: bool) -> bool:
    ending = "/" if is_folder else ""
    return any(spec.match_file(f"{path.relative_to(top)}{ending}") for top, spec in rules)


@functools.cache
def _is_no_code(folder: Path) -> bool:
    """An environment, a cache, or one of our own run directories."""
    is_a_run = os.path.exists(folder / "run.json") and os.path.exists(folder / "config.yaml")
    return folder.name in _NEVER or is_a_run or any(os.path.exists(folder / m) for m in _MARKS)


def _files(folder: Path, rules: _Rules) -> Iterator[Path]:
    names = None
    if os.path.exists(folder / ".git"):
        names = git.ask(folder, *_WHAT_GIT_WOULD_TRACK, patience=None)
    if names is None:
        rules = _with_rules(rules, folder, ".gitignore", _OWN_RULES)
        paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []
    else:
        rules = _with_rules(rules, folder, _OWN_RULES)
        listed = {folder / os.fsdecode(name) for name in names.split(b"\0") if name}
        depth = len(folder.parts)
        paths = [p for p in sorted(listed) if not any(map(_is_no_code, p.parents[:-depth]))]
    for path in paths:
        is_folder = path.is_dir() and not path.is_symlink()
        if _is_ignored(path, rules, is_folder):
            continue
        if is_folder and not _is_no_code(path):
            yield from _files(path, rules)
        elif path.is_symlink() or path.is_file():
            yield path
