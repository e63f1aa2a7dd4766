"""Make the job's files on this disk those of a round, in two steps.

Preparing gets the contents and touches none of the job's files, which other nodes may be reading.
Installing only renames. If it is cut short, the next restore does it again.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable

from launcher.files import contents, listing, merge
from launcher.files.stream import Stream, reason
from launcher.model import file_protocol as f
from launcher.model.files import RUN, FilePeer, Version
from launcher.node.files.changes import Present
from launcher.node.files.stash import Ledger, Stash
from launcher.node.files.workspace import Workspace


class Restoring:
    def __init__(self, workspace: Workspace, stash: Stash, order: f.Prepare) -> None:
        self.workspace, self.stash, self.order = workspace, stash, order
        self.ledgers = stash.ledgers()
        self.present = Present(workspace, workspace.listing(), self.ledgers)
        versions = [each for each in order.round.versions if listing.is_safe(each.name)]
        self.wanted = merge.view(versions, order.rank)
        self.changing = [each for each in self.wanted.values() if not self._has(each)]
        self.hold = set(order.hold)
        self.staged: dict[str, str] = {}
        """The file that will get each name."""

    def _has(self, version: Version) -> bool:
        there = self.present.versions.get(version.name)
        return there is not None and there.id == version.id

    # Preparing.

    def prepare(self, dial: Callable[[FilePeer], Stream]) -> None:
        """Raises OSError."""
        have = set(self.stash.ids())
        needed = merge.contents(self.changing)
        held = {
            id: v for id, v in merge.contents(self.order.round.versions).items() if id in self.hold
        }
        for_the_job = sum(each.size for each in needed.values())
        for_copies = sum(each.size for id, each in held.items() if id not in have)
        if for_the_job + 2 * for_copies > contents.room_in(self.stash.folder):
            irreplaceable = merge.ids_of_rivals(self.order.round.versions)
            irreplaceable -= merge.contents(self.wanted.values()).keys()
            self.hold -= (needed.keys() | (held.keys() - have)) - irreplaceable  # the job is first
        self.stash.check_room(sum(each.size for id, each in needed.items() if id not in have))
        lacking = {id: each for id, each in (held | needed).items() if id not in have}
        lacking = {id: each for id, each in lacking.items() if id in needed or id in self.hold}
        for id in lacking.keys() & self.present.stamps.keys():
            self.stash.add(id, self.present.stamps[id])
            del lacking[id]
        self._fetch(lacking, dial)
        self._stage(dial)

    def _fetch(self, lacking: dict[str, Version], dial: Callable[[FilePeer], Stream]) -> None:
        """From the first place that has each, and if that copy is bad, from the next."""
        problem = "no node has a copy that is whole"
        for choice in range(len(self.order.peers)):
            by_peer: dict[int, dict[str, Version]] = {}
            for id, version in lacking.items():
                for place in self.order.places.get(id, ())[choice : choice + 1]:
                    by_peer.setdefault(place, {})[id] = version
            for place, versions in by_peer.items():
                peer = self.order.peers[place]
                try:
                    with contextlib.closing(dial(peer)) as stream:
                        for version, checksum in self.stash.inbox.fetch(stream, versions):
                            self.stash.take_from_the_inbox(version.id, checksum)
                            del lacking[version.id]
                except OSError as error:
                    problem = f"{peer.host}: {reason(error)}"
        if lacking:
            raise OSError(f"cannot get {next(iter(lacking.values())).name}: {problem}")

    def _stage(self, dial: Callable[[FilePeer], Stream]) -> None:
        staging = self.stash.folder / "staged"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        for number, version in enumerate(self.changing):
            if version.kind != "file":
                continue
            path = self.staged[version.name] = f"{staging}/{number}"
            if not self._stage_one(version, path):
                os.unlink(self.stash.path(version.id))
                self._fetch({version.id: version}, dial)
                self._stage_one(version, path)
            contents.set_mode_and_time(path, version)

    def _stage_one(self, version: Version, path: str) -> bool:
        """Returns False if our copy is damaged. The job must never write to a copy that stays."""
        source = self.stash.path(version.id)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        if version.id in self.hold or os.stat(source).st_nlink > 1:
            checksum = contents.copy(self.stash.stamp(version.id), path)
        else:
            os.link(source, path)
            checksum = self.stash.checksums.get(version.id) or contents.checksum(path)
        return version.checksum in ("", checksum)

    # Installing.

    def install(self) -> f.Done:
        round, disk = self.order.round, self.present.disk
        files: dict[str, tuple[str, ...]] = {}
        for name, version in self.wanted.items():
            own = self.present.own_ids[name] if self._has(version) else version.id
            if name in self.staged:
                own = listing.id_of(disk, name, os.lstat(self.staged[name]))
            files[name] = own, version.id
        self.stash.forget("endings")
        self.stash.fetched_mark.unlink(missing_ok=True)
        self.stash.keep_only(self.hold)  # a copy that is about to be the job's must not stay one
        self.stash.store_ledger(Ledger(round.id, 0, files, is_being_installed=True))
        set_aside, cleared = self._clear()
        overruled = tuple(each.name for each in self.changing if self._put(each))
        if missed := {self.workspace.in_the_code(path) for path in cleared}:
            if self.workspace.archive.exists():
                self.workspace.sent.put_back(self.workspace.archive, missed)
        self.stash.store_ledger(Ledger(round.id, time.time_ns(), files))
        self.stash.commit(round)
        self.stash.empty_the_inbox()
        return f.Done(set_aside, overruled)

    def _clear(self) -> tuple[int, list[str]]:
        """Remove what the job has done away with, and move any other stranger aside. Returns how
        many were moved, and the paths in the code that are now free."""
        round = self.order.round
        accounted = {*round.dropped, *(each.id for each in round.versions)}
        for ledger in self.ledgers:
            if ledger.round in round.supersedes:
                accounted.update(ids[1] for ids in ledger.files.values())
        above = {folder for name in self.wanted for folder in merge.folders_above(name)}
        count, cleared = 0, []
        for name, version in sorted(self.present.versions.items(), reverse=True):
            if name in self.wanted and self.wanted[name].id == version.id:
                continue
            path = self.workspace.path_of(name)
            if version.kind == "folder":
                if name not in above:
                    with contextlib.suppress(OSError):  # it may hold a cache
                        os.rmdir(path)
                continue
            if version.id in accounted:
                os.unlink(path)
            else:
                self._set_aside(name, path)
                count += 1
            if not name.startswith(f"{RUN}/") and name not in self.wanted:
                cleared.append(path)
        return count, cleared

    def _set_aside(self, name: str, path: str) -> None:
        target = f"{self.workspace.aside}/before_attempt_{self.order.round.attempt}/{name}"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        while os.path.lexists(target):
            target += "~"
        os.rename(path, target)

    def _put(self, version: Version) -> bool:
        """Returns whether it has replaced a file that was sent."""
        path = self.workspace.path_of(version.name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        was_sent = os.path.lexists(path) and not _is_a_folder(path)
        if _is_a_folder(path) and version.kind != "folder":
            self._set_aside(version.name, path)
        elif was_sent:
            os.unlink(path)
        if version.kind == "folder":
            os.makedirs(path, exist_ok=True)
            os.chmod(path, version.mode & 0o777 | 0o700)
        elif version.kind == "link":
            os.symlink(version.target, path)
        else:
            os.rename(self.staged[version.name], path)
        return was_sent


def _is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
