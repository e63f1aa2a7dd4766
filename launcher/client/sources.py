"""The files that a program is made of, and which of them have been saved since it last ran."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from inotify_simple import INotify, flags

from launcher import interpreter
from launcher.errors import LaunchError
from launcher.model.schema import Program
from launcher.planning.prepare import own_files

_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
_SAVES = flags.CLOSE_WRITE | flags.MOVED_TO | flags.CREATE | flags.DELETE | flags.MOVED_FROM
_TO_SETTLE = 0.03
"""Editors save in several steps, and a checkout changes many files."""
_BETWEEN_LOOKS = 1
"""inotify does not hear of what another machine writes to a shared disk."""
_RUNS_IN_A_ROW = 3
"""A module that changes during so many may be one that the job generates."""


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

    def __init__(self, find_modules: Callable[[], set[str]]) -> None:
        """`find_modules` gives the script, and the user's modules that it imports by name."""
        self.find_modules, self.modules = find_modules, set[str]()
        try:
            self.inotify = INotify()
        except OSError as error:
            raise LaunchError(f"cannot watch files: {error.strerror}. See `man inotify`.") from None
        self.as_run: dict[str, tuple[int, bytes | None]] = {}
        """Each file's time of change, and its digest."""
        self.named: set[str] = set()
        self.look_at, self.has_heard = 0.0, False
        self.found: set[str] = set()
        """The modules as of the last change in a folder, which may have made a missing one."""
        self.changed_in_runs: dict[str, int] = {}
        """For the modules that changed during the last run: in how many runs in a row."""

    def note_a_run(self, paths: Iterable[str]) -> None:
        """The program is about to run, with these and all known files as they are now."""
        self.found = self.modules = self.find_modules()
        self.named = {*map(os.path.realpath, paths)}
        self._take_as_they_are({*self.as_run, *self.modules, *self.named})

    @contextlib.contextmanager
    def about_to_run(self, paths: Iterable[str]) -> Iterator[None]:
        """As `note_a_run`, but the files still count as saved if the block raises."""
        earlier = dict(self.as_run), self.modules
        self.note_a_run(paths)
        try:
            yield
        except BaseException:
            self.as_run, self.modules = earlier
            raise

    def note_its_end(self, imported: Iterable[str]) -> list[str]:
        """Of the changes while it ran, only those to its modules count. The job may have made the
        others, and would then be run for ever. Returns the modules that no longer count, because
        they change in every run."""
        made = self.find_modules() - self.modules  # as a job that generates code does
        changed = (path for path in self.modules - self.named if self._is_new(path))
        self.changed_in_runs = {path: self.changed_in_runs.get(path, 0) + 1 for path in changed}
        restless = [path for path, runs in self.changed_in_runs.items() if runs >= _RUNS_IN_A_ROW]
        others = {*self.as_run, *map(os.path.realpath, imported)} - self.modules
        self._take_as_they_are({*others, *made, *restless})
        return sorted(restless)

    def _take_as_they_are(self, paths: set[str]) -> None:
        for folder in {os.path.dirname(path) for path in paths}:
            with contextlib.suppress(OSError):  # changes are found by looking, then
                self.inotify.add_watch(folder, _SAVES)
        for path in paths:
            before, self.as_run[path] = self.as_run.get(path), (_changed_at(path), _digest(path))
            if before and before != self.as_run[path] and path.endswith(".py"):
                interpreter.drop_bytecode(Path(path))

    def saved(self, at_once: bool) -> list[str]:
        """Those that exist, and hold something new. Unless it is to look `at_once`, it gives none
        while a save may be under way, or if it has just looked."""
        now = time.monotonic()
        if self.inotify.read(timeout=0):
            self.look_at, self.has_heard = now + _TO_SETTLE, True
        if now < self.look_at and not at_once:
            return []
        self.look_at = now + _BETWEEN_LOOKS
        if self.has_heard:
            self.has_heard, self.found = False, self.find_modules()
        made = filter(os.path.exists, self.found - self.as_run.keys())
        return sorted({*filter(self._is_new, self.as_run), *made})

    def modules_saved(self) -> list[str]:
        """While it runs: those that will have it run again."""
        trusted = (p for p in self.modules if self.changed_in_runs.get(p, 0) + 1 < _RUNS_IN_A_ROW)
        return sorted(filter(self._is_new, trusted))

    def _is_new(self, path: str) -> bool:
        changed_at, digest = self.as_run[path]
        return _changed_at(path) != changed_at and _digest(path) not in (digest, None)

    def close(self) -> None:
        self.inotify.close()


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0
