"""The files that a program is made of, and which of them have been saved since it last ran."""

import contextlib
import hashlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from inotify_simple import INotify, flags

from launcher.errors import LaunchError
from launcher.model.schema import Program
from launcher.planning.prepare import own_files

_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
_SAVES = flags.CLOSE_WRITE | flags.MOVED_TO | flags.CREATE | flags.DELETE | flags.MOVED_FROM
_TO_SETTLE = 0.03
"""Editors save in several steps, and a checkout changes many files."""
_BETWEEN_LOOKS = 1
"""inotify does not hear of what another machine writes to a shared disk."""


def modules_of(program: Program) -> set[str]:
    """The script, and the user's modules that it imports by name."""
    return {os.path.realpath(file) for file in own_files(program)[1]}


def named_by(program: Program) -> Iterator[str]:
    """The other files that are known before it runs: those in its command, and Hydra's config."""
    modules, files = own_files(program)
    for word in (*program.command, *map(str, program.args.values())):
        path = os.path.join(program.cwd, word.rpartition("=")[2])
        if path.endswith(_SUFFIXES) and os.path.isfile(path):
            yield path
    if "hydra" in modules:
        for folder in {Path(program.cwd), *(file.parent for file in files)}:
            yield from map(str, folder.glob("conf*.yaml"))
            yield from map(str, folder.glob("conf*/**/*.yaml"))


def _digest(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).digest()
    return None


class Sources:
    """Their folders are watched, since an editor may put a new file in the place of the old."""

    def __init__(self) -> None:
        try:
            self.inotify = INotify()
        except OSError as error:
            raise LaunchError(f"cannot watch files: {error.strerror}. See `man inotify`.") from None
        self.as_run: dict[str, tuple[int, bytes | None]] = {}
        """Each file's time of change, and its digest."""
        self.look_at = 0.0

    def note_a_run(self, paths: Iterable[str]) -> None:
        """The program is about to run, with these and all known files as they are now."""
        self._take_as_they_are({*self.as_run, *map(os.path.realpath, paths)})

    def note_its_end(self, imported: Iterable[str], modules: Collection[str]) -> None:
        """Of the changes while it ran, only those to `modules` count. The job may have made the
        others, and would then be run for ever."""
        self._take_as_they_are({*self.as_run, *map(os.path.realpath, imported)} - set(modules))

    def _take_as_they_are(self, paths: set[str]) -> None:
        for folder in {os.path.dirname(path) for path in paths}:
            with contextlib.suppress(OSError):  # changes are found by looking, then
                self.inotify.add_watch(folder, _SAVES)
        self.as_run |= {path: (_changed_at(path), _digest(path)) for path in paths}

    def saved(self) -> list[str]:
        """Those that exist, and hold something new. It gives none while a save may be under way."""
        now = time.monotonic()
        if self.inotify.read(timeout=0):
            self.look_at = now + _TO_SETTLE
        if now < self.look_at:
            return []
        self.look_at = now + _BETWEEN_LOOKS
        return [path for path in sorted(self.as_run) if self._is_new(path)]

    def _is_new(self, path: str) -> bool:
        changed_at, digest = self.as_run[path]
        return _changed_at(path) != changed_at and _digest(path) not in (digest, None)

    def close(self) -> None:
        self.inotify.close()


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0
