"""Which of our files come home from a node that shares no disk, and how two copies compare.

The job's own files go another way; see client/files.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from launcher.model import gangs
from launcher.model.plan import attempt_folder
from launcher.model.protocol import Held
from launcher.runs.directory import RunDir
from launcher.runs.files import names_in
from launcher.runs.log import OLDER

_OF_AN_ATTEMPT = r"(plan|evidence|versions)\.json|filtered_\w+\.log|dumps/\w[\w.-]*"
_OF_A_RANK = r"\d+/(std(out|err)\.log|c10d\.jsonl|error\.json|result\.pkl)"
_OURS = re.compile(rf"attempt_\d+/({gangs.NAME}/)?({_OF_AN_ATTEMPT}|{_OF_A_RANK})", re.ASCII)
_ON_EVERY_NODE = ("plan.json", "versions.json")
_FIRST_RANKS = 128


def may_be_sent(name: str) -> bool:
    """A client writes no other file, whatever a node sends."""
    return bool(_OURS.fullmatch(name))


def is_appended_to(name: str) -> bool:
    """Any other file is replaced as a whole."""
    return name.endswith((".log", ".jsonl")) and bool(_OURS.fullmatch(name))


def is_written_by_us(name: str) -> bool:
    older = OLDER.fullmatch(name)
    return bool(_OURS.fullmatch(older[1] if older else name)) or name.endswith(".tty")


def speaks_of_all_ranks(run: RunDir, attempt: int) -> bool:
    """Whether this node sends what lists every rank, such as the plan. Only the first few do, since
    a copy from each node would grow with the square of the job."""
    return _has_a_first_rank(run.attempt(attempt)) or bool(_gangs_in(run.attempt(attempt)))


def _has_a_first_rank(folder: Path) -> bool:
    return any(name.isdecimal() and int(name) < _FIRST_RANKS for name in names_in(folder))


def _gangs_in(folder: Path) -> list[str]:
    named = (
        name for name in names_in(folder) if name != "dumps" and re.fullmatch(gangs.NAME, name)
    )
    return [name for name in named if (folder / name).is_dir()]


def names(run: RunDir, attempt: int) -> Iterator[str]:
    """Those of one attempt that a node sends."""
    for gang in ("", *_gangs_in(run.attempt(attempt))):
        folder, path = run.attempt(attempt, gang), attempt_folder(attempt, gang)
        for entry in names_in(folder):
            if entry == "plan.json" and not _has_a_first_rank(folder):
                continue
            is_gone_into = entry == "dumps" or entry.isdecimal()
            below = [f"{entry}/{name}" for name in names_in(folder / entry)] if is_gone_into else []
            for name in (f"{path}/{each}" for each in below or [entry]):
                if _OURS.fullmatch(name) and os.path.isfile(run.path / name):
                    yield name


def held(run: RunDir, name: str, stored_as: str | None = None) -> Held | None:
    """None if there is no such file. Two copies that are equal give the same."""
    path = run.path / (stored_as or name)
    with contextlib.suppress(OSError):
        if is_appended_to(name):
            size = run.open_log(stored_as or name).stat()[0]
            return Held(size) if size or path.exists() else None
        if path.name in _ON_EVERY_NODE:  # they differ in their paths, and any one will do
            return Held(0) if path.exists() else None
        checksum, size = 0, 0
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                checksum, size = zlib.crc32(piece, checksum), size + len(piece)
        return Held(size, checksum)
    return None


def covers(name: str, copy: Held | None, original: Held) -> bool:
    """Whether a copy has all that the original has."""
    if copy and is_appended_to(name):
        return copy.size >= original.size
    return copy == original
