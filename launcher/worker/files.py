"""The files that an error is about, and those that a process has open for writing.

An error from a half-written file seldom names it. So the files are taken from the values that the
failing line has used. None of the program's code is run to get at those.
"""

from __future__ import annotations

import io
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType

from . import frames
from .debug import swallow

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_INNERMOST_FRAMES = 8
_STEPS_BACK = 2
"""As from `loads(text)` to `text = file.read()`, and on to `file = open(path)`."""
_MOST_NAMES, _MOST_PARTS, _MOST_FILES = 200, 8, 16
_LONGEST_PATH = 1024
_WORD = r"""[^\s'"`:,;=()\[\]]+"""


def open_for_writing(pid: int) -> list[tuple[str, int]]:
    """The path and the inode of each. It reads only /proc, so a frozen disk cannot hold it up."""
    found = []
    with swallow(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with swallow(OSError):
                path = os.readlink(link)
                is_a_file = path.startswith("/") and not _is_special(path)
                if is_a_file and os.lstat(link).st_mode & stat.S_IWUSR:
                    found.append((path, _inode(pid, descriptor)))
    return found


def _is_special(path: str) -> bool:
    is_a_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
    return is_a_device or path.startswith("/proc/") or path.endswith(" (deleted)")


def _inode(pid: int, descriptor: str) -> int:
    with open(f"/proc/{pid}/fdinfo/{descriptor}") as info:
        for line in info:
            if line.startswith("ino:"):
                return int(line.split()[1])
    return os.stat(f"/proc/{pid}/fd/{descriptor}").st_ino  # before Linux 5.14


def behind(exception: BaseException) -> list[dict[str, Any]]:
    """As the fields of a File. Those that this process writes, such as logs, are left out."""
    own = {path for path, _ in open_for_writing(os.getpid())}
    found = {}
    for name in itertools.islice(dict.fromkeys(_names(exception)), _MOST_NAMES):
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode) and (path := os.path.realpath(name)) not in own:
            found[path] = status.st_ino
    return [{"path": path, "inode": inode} for path, inode in found.items()][:_MOST_FILES]


def _names(exception: BaseException | None) -> Iterator[str]:
    """What may be paths, the likeliest first."""
    for _ in range(4):
        if exception is None:
            return
        yield from _in_frames(exception.__traceback__)
        words = re.findall(_WORD, frames.message(exception)[:2000])
        yield from (word.rstrip(".") for word in words if "/" in word or "." in word[:-1])
        exception = exception.__cause__ or exception.__context__


def _in_frames(trace: TracebackType | None) -> Iterator[str]:
    """From the innermost frames, as far out as the user's innermost line."""
    places = []
    while trace is not None:
        places.append((trace.tb_frame, _lines(trace)))
        trace = trace.tb_next
    for depth, (frame, lines) in enumerate(reversed(places)):
        is_the_users = frames.is_the_users(frame)
        if is_the_users or depth < _INNERMOST_FRAMES:
            parts = list(dict.fromkeys(filter(None, map(_as_a_path, _values_used(frame, lines)))))
            yield from parts
            pairs = itertools.permutations(parts[:_MOST_PARTS], 2)
            yield from (os.path.join(folder, name.lstrip("/")) for folder, name in pairs)
        if is_the_users:
            return


def _lines(trace: TracebackType) -> set[int]:
    """All those of the failing expression. Before Python 3.11, only its first is known."""
    if sys.version_info >= (3, 11):
        first, last, _, _ = list(trace.tb_frame.f_code.co_positions())[trace.tb_lasti // 2]
        if first and last:
            return set(range(first, last + 1))
    return {trace.tb_lineno or 0}


def _values_used(frame: FrameType, lines: set[int]) -> list[object]:
    """The constants and variables of some lines, and of those that last set the variables."""
    import dis

    starts = dict(dis.findlinestarts(frame.f_code))
    by_line: dict[int, list[dis.Instruction]] = {}
    current = 0
    for instruction in dis.get_instructions(frame.f_code):
        current = starts.get(instruction.offset) or current
        by_line.setdefault(current, []).append(instruction)
    variables = {**frame.f_globals, **frame.f_locals}
    values: list[object] = []
    for _ in range(_STEPS_BACK + 1):
        earlier = set()
        for number in sorted(lines):
            values += _loaded(by_line.get(number, []), variables)
            for name in _variables(by_line.get(number, []), "LOAD"):
                setters = [
                    n for n in by_line if n < number and name in _variables(by_line[n], "STORE")
                ]
                earlier |= set(sorted(setters)[-1:])
        lines = earlier
    return values


def _variables(instructions: list[Any], verb: str) -> list[str]:
    """Those that the instructions LOAD or STORE. From Python 3.13, one may name two."""
    kinds = tuple(f"{verb}_{kind}" for kind in ("FAST", "NAME", "GLOBAL", "DEREF"))
    names: list[str] = []
    for each in instructions:
        if each.opname.startswith(kinds):
            names += each.argval if isinstance(each.argval, tuple) else [each.argval]
    return names


def _loaded(instructions: list[Any], variables: dict[str, object]) -> list[object]:
    import inspect

    values: list[object] = []
    for each in instructions:
        if each.opname != "LOAD_CONST" and each.opname != "LOAD_ATTR":
            values += [variables.get(name) for name in _variables([each], "LOAD")]
        elif values and each.opname == "LOAD_ATTR":
            values.append(inspect.getattr_static(values[-1], each.argval, None))
        elif values and type(values[-1]) is dict and type(each.argval) is str:
            values.append(values[-1].get(each.argval))  # as in `config["cache"]`
        elif each.opname == "LOAD_CONST":
            values.append(each.argval)
    return values


def _as_a_path(value: Any) -> str | None:
    pathlib = sys.modules.get("pathlib")
    if type(value) in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper):
        with swallow(AttributeError, ValueError):  # it has no name, or has been detached
            value = value.name
    if pathlib and type(value) is pathlib.PosixPath:
        value = str(value)
    return value if type(value) is str and len(value) < _LONGEST_PATH else None
