"""Notice folders that the job renames or removes.

Rank 0 often does that to a checkpoint of which other nodes hold parts. A listing would miss a
folder that lives for a moment, so this has the kernel tell of each.
"""

import contextlib
import select
import threading
import time
from collections.abc import Iterable

from inotify_simple import Event, INotify, flags

from launcher.model.files import Move
from launcher.node.files.workspace import Workspace

_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.ONLYDIR
_MOST_FOLDERS = 4000  # the user's limit on watches is shared with the job, and may be 8,192


class Moves:
    def __init__(self, workspace: Workspace) -> None:
        """Raises OSError if the kernel allows no more watchers."""
        self.workspace, self.inotify = workspace, INotify()
        self.folders: dict[int, str] = {}
        self.leaving: dict[int, str] = {}
        """By the cookie that pairs the two halves of a rename."""
        self.emptied: set[str] = set()
        """The folders in which a file has been deleted, or a folder that had some."""
        self.seen: list[Move] = []
        self.lock, self.is_closed = threading.Lock(), False
        threading.Thread(target=self._listen, name="moves", daemon=True).start()

    def watch(self, folders: Iterable[str]) -> None:
        with self.lock:
            self._read()
            known = set(self.folders.values())
            for folder in folders:
                if folder not in known:
                    self._watch(folder)

    def so_far(self) -> list[Move]:
        with self.lock:
            self._read()
            return list(self.seen)

    def forget_until(self, moment: int) -> None:
        with self.lock:
            self.seen = [move for move in self.seen if move.time > moment]

    def close(self) -> None:
        self.is_closed = True

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self.inotify, select.POLLIN)
        while not self.is_closed:
            poller.poll(1000)
            with self.lock:
                self._read()
            time.sleep(0.002)
        with self.lock:
            self.inotify.close()

    def _watch(self, folder: str) -> None:
        if len(self.folders) < _MOST_FOLDERS and not self.inotify.closed:
            with contextlib.suppress(OSError):
                self.folders[self.inotify.add_watch(folder, _EVENTS)] = folder

    def _read(self) -> None:
        if self.inotify.closed:
            return
        for event in self.inotify.read(timeout=0):
            if event.mask & flags.IGNORED:
                self.folders.pop(event.wd, None)
            elif event.mask & flags.ISDIR and event.wd in self.folders:
                self._hear(event, f"{self.folders[event.wd]}/{event.name}")
            elif event.mask & flags.DELETE and event.wd in self.folders:
                self.emptied.add(self.folders[event.wd])

    def _hear(self, event: Event, path: str) -> None:
        if event.mask & flags.CREATE:
            self._watch(path)
        elif event.mask & flags.DELETE:
            # On a shared disk, `rmdir` of a folder that is empty only here would have failed.
            if path in self.emptied:
                self.emptied.remove(path)
                self.emptied.add(self.folders[event.wd])
                self._note(path, None)
        elif event.mask & flags.MOVED_FROM:
            self.leaving[event.cookie] = path
        elif source := self.leaving.pop(event.cookie, None):
            self._note(source, path)
            self.emptied.discard(source)
            for watch, folder in self.folders.items():
                if f"{folder}/".startswith(f"{source}/"):
                    self.folders[watch] = path + folder.removeprefix(source)

    def _note(self, source: str, target: str | None) -> None:
        name = self.workspace.name_of
        if old := name(source):
            self.seen.append(Move(old, target and name(target), time.time_ns()))
