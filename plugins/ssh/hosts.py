"""Lists of hosts as people write them: names, ranges, and the hostfiles of DeepSpeed and MPI."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launcher.hookspecs import LaunchError

_MOST_HOSTS = 4096
_HOST = re.compile(r"([\w.][\w.@+-]*@)?[\w:][\w.:%-]*", re.ASCII)
_COMMA_OUTSIDE_BRACKETS = re.compile(r"[,\s]+(?![^\[\]]*\])")


@dataclass(frozen=True)
class Host:
    name: str
    """As ssh takes it."""
    slots: int | None = None

    def __str__(self) -> str:
        return f"{self.name} slots={self.slots}" if self.slots else self.name


def read(entries: Iterable[str]) -> list[Host]:
    """Each entry is the path of a hostfile, or what a line of one may be."""
    hosts: list[Host] = []
    for entry in entries:
        path = os.path.expanduser(entry)
        if "/" in entry or os.path.isfile(path):
            hosts += _file(path)
        else:
            hosts += in_line(entry)
    return hosts


def _file(path: str) -> list[Host]:
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise LaunchError(f"cannot read the hostfile {path}: {error.strerror}.") from None
    except UnicodeError:
        raise LaunchError(f"the hostfile {path} is not UTF-8. Save it as that.") from None
    found: dict[str, int | None] = {}
    for number, line in enumerate(lines, 1):
        for host in in_line(line.partition("#")[0], f"{path}:{number}"):
            # To MPI, a host that is listed again has another slot.
            again = host.name in found
            found[host.name] = (found[host.name] or 1) + (host.slots or 1) if again else host.slots
    if not found:
        raise LaunchError(f"the hostfile {path} names no host. Give one on each line.")
    return [Host(name, slots) for name, slots in found.items()]


def in_line(line: str, where: str = "backend.hosts") -> list[Host]:
    text = re.sub(r"\s*=\s*", "=", line.strip())
    if text.startswith("[") and text.endswith("]"):  # a list that has ranges in it
        text = text[1:-1]
    names: list[str] = []
    slots = None
    for word in filter(None, _COMMA_OUTSIDE_BRACKETS.split(text)):
        key, equals, value = word.partition("=")
        if equals and key in ("slots", "cpu", "count") and names:
            if not value.isdecimal() or not int(value):
                raise LaunchError(f"{where}: {word} is not a number of slots. Write slots=8.")
            slots = int(value)
        elif not (equals and key in ("max_slots", "max-slots") and names):
            names.append(word)
    hosts = []
    for word in names:
        counted = re.fullmatch(r"([^:]+):(\d{1,3})", word)  # as MPICH has it
        for name in _expand(counted[1] if counted else word, where):
            if not _HOST.fullmatch(name):
                raise LaunchError(
                    f"{where}: {word!r} is not a host. Write NAME, USER@NAME or NAME[1-8], and "
                    "then slots=N if you like."
                )
            hosts.append(Host(name, int(counted[2]) if counted else slots))
    return hosts


def _expand(pattern: str, where: str) -> list[str]:
    """`gpu[08-10,12]` keeps its zeros."""
    pieces = re.split(r"\[([\d,\s-]+)\]", pattern)
    choices = [_numbers(p, where) if index % 2 else [p] for index, p in enumerate(pieces)]
    names = [
        "".join(each) for each in itertools.islice(itertools.product(*choices), _MOST_HOSTS + 1)
    ]
    if len(names) > _MOST_HOSTS:
        raise LaunchError(f"{where}: {pattern} is more than the limit of {_MOST_HOSTS} hosts.")
    return names


def _numbers(ranges: str, where: str) -> list[str]:
    found = []
    for part in ranges.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise LaunchError(f"{where}: [{ranges}] is not a range. Write it like [1-4,7].")
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1)[: _MOST_HOSTS + 1]
        found += [str(number).zfill(len(span[1])) for number in numbers]
    return found
