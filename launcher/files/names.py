"""Where each of a job's files goes in the user's run directory, and how messages call them."""

import os
import zlib
from collections.abc import Collection

from launcher.diagnosis.render import size
from launcher.model.files import ASIDE, CODE, ELSEWHERE, RUN, Version

_FOLDERS = {RUN: "", CODE: "code/", ELSEWHERE: "code-elsewhere/"}
SET_ASIDE = "set-aside"
_LONGEST_NAME = 255


def shown(name: str) -> str:
    """Its path in the run directory, which is also how messages call it."""
    area, _, rest = name.partition("/")
    return _FOLDERS.get(area, f"{SET_ASIDE}/") + rest


def amount(versions: Collection[Version]) -> str:
    count = "1 file" if len(versions) == 1 else f"{len(versions):,} files"
    return f"{count} ({size(sum(each.size for each in versions))})"


def set_aside(name: str, host: str) -> str:
    """For a file that is no part of the job's set. One that a restore has moved has that restore's
    folder in its name."""
    when, inner = "at_the_end", name
    if name.startswith(f"{ASIDE}/"):
        when, _, inner = name.removeprefix(f"{ASIDE}/").partition("/")
    return f"{SET_ASIDE}/{when}/{_as_a_name(host)}/{shown(inner)}"


def from_host(path: str, host: str) -> str:
    """For a file whose own name is taken by other contents."""
    folder, slash, name = path.rpartition("/")
    name = f"{name}.from-{_as_a_name(host)}"
    if len(whole := os.fsencode(name)) > _LONGEST_NAME:
        name = f"{name[:32]}.{zlib.crc32(whole):08x}.from-{_as_a_name(host)[:64]}"
    return folder + slash + name


def _as_a_name(host: str) -> str:
    return "".join(each for each in host if each.isalnum() or each in "-_.@").strip(".") or "node"
