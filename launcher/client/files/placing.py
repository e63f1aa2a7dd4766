"""Move fetched files to their places in the run directory, and harm none of the user's."""

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Mapping

from launcher.client.files.home import Home, Placed, stamp
from launcher.files import contents, names
from launcher.files.contents import Inbox
from launcher.model.files import Version
from launcher.model.program import RECORD
from launcher.runs.directory import RunDir

_GONE_ON_WITHOUT = "from_an_earlier_pull"


class Placer:
    def __init__(self, run: RunDir, home: Home, inbox: Inbox) -> None:
        self.run, self.top, self.home, self.inbox = run, str(run.path), home, inbox
        self.real_folders = {""}
        self.displaced: list[tuple[str, str]] = []
        """The paths that were taken, each with the one that was used instead."""
        self.moved_aside: list[str] = []

    def place(self, targets: Mapping[str, Version], checksums: Mapping[str, str]) -> None:
        """The contents of each file must be in the inbox. Raises OSError."""
        uses = Counter(version.id for version in targets.values())
        for target, version in sorted(targets.items()):
            if version.kind == "folder":
                self._make_folder(target, version)
                continue
            path = self._free_path(target, version, checksums.get(version.id, ""))
            if self._would_replace_a_newer(target, path, version):
                self._set_aside(target, path, _GONE_ON_WITHOUT)
            if version.kind == "link":
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{self.top}/{path}")
                os.symlink(version.target, f"{self.top}/{path}")
            else:
                uses[version.id] -= 1
                self._move_in(version, f"{self.top}/{path}", is_last_use=not uses[version.id])
            now = stamp(os.lstat(f"{self.top}/{path}"))
            self.home.placed[target] = Placed(version.id, now, "" if path == target else path)

    def _would_replace_a_newer(self, target: str, path: str, version: Version) -> bool:
        if version.kind != "file" or not self._is_unchanged(target):
            return False
        placed = self.home.placed[target]
        is_there = (placed.path or target) == path and placed.id != version.id
        return is_there and os.lstat(f"{self.top}/{path}").st_mtime_ns > version.modified

    def _set_aside(self, target: str, path: str, why: str) -> None:
        aside = f"{names.SET_ASIDE}/{why}/{target}"
        while os.path.lexists(f"{self.top}/{aside}"):
            aside += "~"
        if not self._has_folder(os.path.dirname(aside)):
            raise NotADirectoryError(20, f"{names.SET_ASIDE} is not a folder")
        os.rename(f"{self.top}/{path}", f"{self.top}/{aside}")
        if why == _GONE_ON_WITHOUT:
            self.moved_aside.append(target)

    def _move_in(self, version: Version, path: str, is_last_use: bool) -> None:
        source = self.inbox.path(version.id)
        if not is_last_use:
            source = shutil.copyfile(source, f"{source}.again")
        contents.set_mode_and_time(source, version)
        os.replace(source, path)

    def _make_folder(self, target: str, version: Version) -> None:
        is_new = not os.path.lexists(f"{self.top}/{target}")
        if self._has_folder(target):
            if is_new:
                os.chmod(f"{self.top}/{target}", version.mode & 0o777 | 0o700)
            self.home.placed[target] = Placed(version.id, "", is_the_users=not is_new)

    def _has_folder(self, folder: str) -> bool:
        """Make it if need be. False if a link or a file is in the way: nothing is written through
        a link, which could lead anywhere."""
        if folder in self.real_folders:
            return True
        if folder == RECORD or not self._has_folder(os.path.dirname(folder)):
            return False
        path = f"{self.top}/{folder}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            self.real_folders.add(folder)
        return folder in self.real_folders

    def _free_path(self, target: str, version: Version, checksum: str) -> str:
        path, earlier = target, self.home.placed.get(target)
        if earlier and earlier.path and self._is_unchanged(target):
            return earlier.path
        if not self._has_folder(os.path.dirname(path)):
            path = f"{names.SET_ASIDE}/no_place/{names.from_host(target, version.host)}"
            if not self._has_folder(os.path.dirname(path)):
                raise NotADirectoryError(20, f"{names.SET_ASIDE} is not a folder")
        while not self._may_replace(path, target, version, checksum):
            path = names.from_host(path, version.host)
        if path != target:
            self.displaced.append((target, path))
        return path

    def _may_replace(self, path: str, target: str, version: Version, checksum: str) -> bool:
        try:
            status = os.lstat(f"{self.top}/{path}")
        except FileNotFoundError:
            return True
        if stat.S_ISDIR(status.st_mode):
            return False
        if path == target and self._is_unchanged(target):
            return True
        if "/" not in path and self.run.is_our_copy(path):
            return True
        # A fetch that was killed may have put it there, and not written that down.
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(f"{self.top}/{path}") == version.target
        is_as_long = version.kind == "file" and status.st_size == version.size
        return is_as_long and contents.checksum(f"{self.top}/{path}") == checksum

    def _is_unchanged(self, target: str) -> bool:
        if placed := self.home.placed.get(target):
            with contextlib.suppress(OSError):
                return stamp(os.lstat(f"{self.top}/{placed.path or target}")) == placed.stamp
        return False

    def remove_all_but(self, targets: Mapping[str, Version], is_the_jobs_doing: bool) -> None:
        """Clear away what the job no longer has. A file that the user has changed stays. One is
        deleted only if we wrote it and the job has removed it, and is otherwise set aside."""
        for target in sorted(self.home.placed.keys() - targets.keys(), reverse=True):
            if target.startswith(f"{names.SET_ASIDE}/"):
                continue
            placed = self.home.placed[target]
            path = f"{self.top}/{placed.path or target}"
            if not placed.stamp:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            elif self._is_unchanged(target) and placed.is_the_users:
                self._set_aside(target, placed.path or target, "removed_by_the_job")
            elif self._is_unchanged(target) and not is_the_jobs_doing:
                self._set_aside(target, placed.path or target, _GONE_ON_WITHOUT)
            elif self._is_unchanged(target):
                os.unlink(path)
            del self.home.placed[target]
        self.real_folders = {""}
