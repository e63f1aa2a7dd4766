"""Which of the user's files go to the nodes. There they keep their whole path, under one folder."""

import functools
import gzip
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from launcher import git
from launcher.errors import LaunchError
from launcher.model.schema import Program
from launcher.model.shipment import LeftOut, NamedPath, Shipment
from launcher.shipping import packages, packing, paths, pieces
from launcher.shipping.gathering import gather
from launcher.shipping.rules import holds_home
from launcher.shipping.selection import Selection

_MOST_IN_MEMORY = 16 << 20
_Sources = tuple[tuple[str, ...], tuple[str, ...]]
"""A shipment's `roots` and `listed`."""
_selections: dict[_Sources, Selection] = {}
"""The trials of a sweep all get the files as they were for the first."""


def choose(
    program: Program,
    megabytes: float,
    modules: frozenset[str] = frozenset(),
    others: Sequence[Program] = (),
) -> Shipment:
    """The checkout around job.cwd, the script's folder if that is elsewhere, and job.send. With
    no checkout and no script, it is job.cwd. `modules` are those that the program imports.
    `others` are the programs of further roles, whose files go too.

    Raises LaunchError if they hold more than `megabytes`.
    """
    if megabytes < 0:
        raise LaunchError(
            f"backend.max_code_mb is {megabytes:g}. Give a size, or 0 to send no code."
        )
    if not megabytes:
        return Shipment(sys.executable, tuple(program.command))
    programs = [program, *others]
    roots = _roots([folder for each in programs for folder in _folders(each)])
    wanted = (path for each in programs for path in (_script(each), *_asked_for(each)))
    listed = tuple(dict.fromkeys(filter(None, wanted)))
    selection = _selections.get((roots, listed))
    if selection is None or selection.size > megabytes * 1e6:
        selection = _selections[roots, listed] = gather(roots, listed, megabytes)
    named, outside = _named_paths(programs, selection)
    return Shipment(
        python=sys.executable,
        command=tuple(program.command),
        roots=roots,
        listed=listed,
        files=selection.count,
        size=selection.size,
        left_out=(*selection.left_out, *outside),
        named=named,
        imports=packages.imports_of(selection, roots, modules),
    )


def archive(shipment: Shipment) -> bytes:
    """A gzipped tar file, whose members have their whole paths. It is for nodes that have no
    earlier run, so it is one stream, which is smaller than pieces are."""
    return _as_one_stream(_in_pieces(selection_of(shipment)))


def write_archive(shipment: Shipment, path: Path) -> None:
    """Write the same files as `pieces`, for only their owner to read."""
    packed = _in_pieces(selection_of(shipment))
    packed.seek(0)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        shutil.copyfileobj(packed, file)


def look_afresh() -> None:
    """For a process that starts one job after another, while its user edits the code."""
    _selections.clear()
    _in_pieces.cache_clear()
    _as_one_stream.cache_clear()
    packages.installs.cache_clear()


def selection_of(shipment: Shipment) -> Selection:
    sources = shipment.roots, shipment.listed
    return _selections.get(sources) or gather(*sources, float("inf"))


@functools.cache
def _as_one_stream(packed: IO[bytes]) -> bytes:
    buffer, size = io.BytesIO(), pieces.Index.of(packed).offset
    packed.seek(0)
    with gzip.open(io.BytesIO(packed.read(size))) as tar, gzip.open(buffer, "wb", 1) as stream:
        shutil.copyfileobj(tar, stream)
    return buffer.getvalue()


@functools.cache
def _in_pieces(selection: Selection) -> IO[bytes]:
    packed = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115 (until `look_afresh`)
    try:
        pieces.write(packing.as_tar(selection), packed)
        packed.flush()
    except OSError as error:
        raise LaunchError(
            f"cannot pack the code in the folder for temporary files: {error.strerror}. Set TMPDIR "
            "to one that has room."
        ) from None
    return packed


def _whole_path(word: str, cwd: str) -> str:
    return os.path.abspath(os.path.join(cwd, word))


def _script(program: Program) -> str | None:
    first = program.command[0]
    words = [word for word in program.command if word.endswith((".py", ".sh"))]
    if "/" in first and not os.path.isabs(first):
        words.insert(0, first)
    files = (_whole_path(word, program.cwd) for word in words if "\0" not in word)
    return next(filter(os.path.isfile, files), None)


def _asked_for(program: Program) -> list[str]:
    found = []
    for word in program.send:
        path = _whole_path(os.path.expanduser(word), program.cwd)
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise LaunchError(
                f"job.send has {word}, and there is no such file or folder. Paths start from "
                f"{program.cwd} (job.cwd)."
            )
        if holds_home(path):
            raise LaunchError(
                f"job.send has {word}, which holds your home folder, with its keys. List the files "
                "and folders in it that the job needs."
            )
        found.append(path)
    return found


def _folders(program: Program) -> list[str | None]:
    folders, script = [_checkout(program.cwd)], _script(program)
    if script:  # Python imports from beside the file itself, if the script is a link
        folders += [os.path.dirname(script), os.path.dirname(os.path.realpath(script))]
    else:  # `launcher.run` puts its caller's own folder first
        folders += [program.cwd, (program.env.get("PYTHONPATH") or "").split(os.pathsep)[0]]
    return [*folders, *_asked_for(program)]


def _roots(folders: Sequence[str | None]) -> tuple[str, ...]:
    """None is inside an earlier one, unless that is the home folder, which is not gone through."""
    roots: list[str] = []
    for folder in folders:
        if folder and os.path.isabs(folder) and os.path.isdir(folder) and folder not in roots:
            real = Path(os.path.realpath(folder))
            projects = (os.path.realpath(root) for root in roots if not holds_home(root))
            if not any(map(real.is_relative_to, projects)):
                roots.append(folder)
    return tuple(roots)


def _checkout(folder: str) -> str | None:
    """Not one that ignores the folder, nor a home folder that is kept in git."""
    top = git.top(folder)
    if top is None or holds_home(top) or git.ask(folder, "check-ignore", "-q", ".") is not None:
        return None
    return top


def _named_paths(
    programs: Sequence[Program], selection: Selection
) -> tuple[tuple[NamedPath, ...], tuple[LeftOut, ...]]:
    """The paths of the job's that lead into the project, and those that lead elsewhere on this
    machine. A relative one needs no change, since the ranks run in the copy."""
    named: dict[str, NamedPath] = {}
    outside: dict[str, LeftOut] = {}

    def note(cwd: str, written: str, is_for_code: bool) -> str | None:
        # What follows a placeholder differs from rank to rank, so it names nothing that was sent.
        known, placeholder, _ = written.partition("\0")
        path = os.path.join(cwd, known)
        exists = bool(known) and not placeholder and os.path.lexists(path)
        if not exists and (paths.is_a_list(written) or not os.path.isabs(written)):
            return None
        copy = selection.copy_of(path) if exists else None
        # Old code on a node is worse than a folder of code that lacks a file.
        is_whole = copy is not None and (is_for_code or not selection.lacks_some_of(path))
        if not os.path.isabs(written):
            if not is_whole and selection.is_inside(path) and selection.lacks_some_of(path):
                named[written] = NamedPath(written)
        elif copy and is_whole:
            named[written] = NamedPath(written, copy + "/" * written.endswith("/"))
        elif selection.is_inside(path):
            named.setdefault(written, NamedPath(written))
        elif exists:
            outside[written] = LeftOut(os.path.normpath(path), "outside")
        return written

    for program in programs:
        paths.changed(program, functools.partial(note, program.cwd))
    named.pop(sys.executable, None)  # a node puts its own in its place
    return tuple(named.values()), tuple(outside.values())
