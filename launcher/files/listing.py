"""List the files in a folder as versions."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator

from launcher.files.contents import Stamp
from launcher.model.files import FOLDER, Version

Found = tuple[str, str, os.stat_result]
"""A name, its path and its status."""


def walk(
    folder: str,
    name: str,
    is_skipped: Callable[[str, str], bool],
    unreadable: list[str] | None = None,
) -> Iterator[Found]:
    """Each file, link and folder below `folder`, which is called `name`. No link is followed, and
    what vanishes meanwhile is left out. `is_skipped` is given each name and path. If there is an
    `unreadable`, it gets the paths that we may not read, and those are left out too."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        inner = f"{name}/{entry.name}"
        if is_skipped(inner, entry.path):
            continue
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        if unreadable is not None and _is_closed_to_us(entry.path, status):
            unreadable.append(entry.path)
        elif stat.S_ISDIR(status.st_mode):
            yield inner, entry.path, status
            yield from walk(entry.path, inner, is_skipped, unreadable)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield inner, entry.path, status


def _is_closed_to_us(path: str, status: os.stat_result) -> bool:
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        return False
    needed = os.R_OK | os.X_OK if stat.S_ISDIR(status.st_mode) else os.R_OK
    if status.st_uid == os.geteuid() and (status.st_mode >> 6) & needed == needed:
        return False
    return not os.access(path, needed, effective_ids=True) and os.path.lexists(path)


def id_of(disk: str, name: str, status: os.stat_result) -> str:
    """It changes whenever the file is written or replaced, and needs no reading."""
    text = f"{disk} {status.st_ino} {status.st_size} {status.st_mtime_ns} {name}"
    return hashlib.blake2b(os.fsencode(text), digest_size=10).hexdigest()


def version_of(disk: str, found: Found, within: str, host: str = "", writer: int = 0) -> Version:
    """A link by a whole path to something `within` becomes a relative one, so that it works
    wherever that folder is copied to."""
    name, path, status = found
    mode, modified = status.st_mode & 0o777, status.st_mtime_ns
    if stat.S_ISREG(status.st_mode):
        id = id_of(disk, name, status)
        return Version(name, id, "file", status.st_size, mode, modified, writer=writer, host=host)
    if stat.S_ISDIR(status.st_mode):
        return Version(name, FOLDER, "folder", 0, mode, modified, writer=writer, host=host)
    target = os.readlink(path)
    if f"{target}/".startswith(f"{within}/"):
        target = os.path.relpath(target, os.path.dirname(path))
    id = hashlib.blake2b(os.fsencode(target), digest_size=10).hexdigest()
    return Version(name, id, "link", 0, mode, modified, target, writer=writer, host=host)


def stamp_of(found: Found) -> Stamp:
    _, path, status = found
    return Stamp(path, status.st_ino, status.st_size, status.st_mtime_ns)


def is_safe(name: str) -> bool:
    """Whether a name that has come from elsewhere stays inside its area."""
    parts = name.split("/")
    return len(parts) > 1 and "\0" not in name and {"", ".", ".."}.isdisjoint(parts)
