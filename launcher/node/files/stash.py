"""A disk's copies of versions, out of the job's reach, and what is known about them.

Each fact is a file of its own that is written whole, so an agent and a relay need no lock.
"""

import contextlib
import errno
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from launcher.diagnosis.render import size
from launcher.errors import LaunchError
from launcher.files import contents
from launcher.files.contents import Inbox, Stamp
from launcher.model import records
from launcher.model.files import Move, Part, Round, Version
from launcher.runs.files import names_in, read_json, write_record

T = TypeVar("T")


@dataclass(frozen=True)
class Ledger:
    """The job's files on this disk, as they were at a round."""

    round: str = ""
    time: int = 0
    """In nanoseconds, by the wall clock."""
    files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name: the id that follows from its status here, and its id in the round."""
    is_being_installed: bool = False


@dataclass(frozen=True)
class Ending:
    """What an agent knows of its ranks' files that the files themselves do not show."""

    has_ended: bool = False
    moves: tuple[Move, ...] = ()
    logs: tuple[str, ...] = ()
    torn: tuple[str, ...] = ()
    was_cut_short: bool = False
    rank: int = 0
    host: str = ""


@dataclass(frozen=True)
class _SetAside:
    versions: tuple[Version, ...]


class Stash:
    def __init__(self, folder: Path) -> None:
        self.folder, self.copies = folder, folder / "by-id"
        self.copies.mkdir(parents=True, exist_ok=True)
        self.inbox = Inbox(folder / "incoming")
        self.checksums: dict[str, str] = {}
        self.secret_file = folder / "secret"
        """A keeper has one once its run has been resumed."""
        self.fetched_mark = folder / "fetched"
        """It exists from when a client has all the files until ranks run here again."""

    # Copies.

    def ids(self) -> list[str]:
        return [name for name in names_in(self.copies) if name.isalnum()]

    def path(self, id: str) -> str:
        self.inbox.path(id)  # which refuses what is no id
        return f"{self.copies}/{id}"

    def stamp(self, id: str) -> Stamp | None:
        with contextlib.suppress(OSError):
            return Stamp.of(self.path(id))
        return None

    def check_room(self, count: int, spare: int = 0) -> None:
        """`spare` bytes must stay free for the job."""
        if count and (room := contents.room_in(self.folder)) < count + spare:
            needed = f"{size(room)} are free in {self.folder.parent}, and {size(count + spare)}"
            raise OSError(errno.ENOSPC, f"its disk is full: {needed} are needed")

    def add(self, id: str, stamp: Stamp | None) -> str:
        """Copy a file of this disk. Returns its checksum."""
        if id not in self.checksums or not self.stamp(id):
            self.checksums[id] = contents.copy(stamp, self.path(id))
        return self.checksums[id]

    def take_from_the_inbox(self, id: str, checksum: str) -> None:
        os.rename(self.inbox.path(id), self.path(id))
        self.checksums[id] = checksum

    def arriving(self) -> int:
        with contextlib.suppress(OSError):
            return sum(entry.stat().st_size for entry in os.scandir(self.inbox.folder))
        return 0

    def drop_copies(self, keep: Collection[str] = ()) -> None:
        """Those that a round here, or a node that has ended, refers to stay as well."""
        described = [each for round in self.rounds() for each in round.versions]
        described += [each for part in self.parts() for each in (*part.written, *part.unfinished)]
        self.keep_only({*keep, *(each.id for each in (*described, *self.aside()))})

    def keep_only(self, ids: Collection[str]) -> None:
        for name in names_in(self.copies):
            if name not in ids:
                (self.copies / name).unlink(missing_ok=True)
                self.checksums.pop(name, None)

    def empty_the_inbox(self) -> None:
        for name in os.listdir(self.inbox.folder):
            Path(self.inbox.folder, name).unlink(missing_ok=True)

    # Facts.

    def rounds(self) -> list[Round]:
        return self._all("rounds", Round)

    def ledgers(self) -> list[Ledger]:
        return self._all("ledgers", Ledger)

    def endings(self) -> list[Ending]:
        return self._all("endings", Ending)

    def parts(self) -> list[Part]:
        return self._all("parts", Part)

    def aside(self) -> list[Version]:
        return [each for listed in self._all("aside", _SetAside) for each in listed.versions]

    def store_ledger(self, ledger: Ledger) -> None:
        self._store("ledgers", ledger.round, ledger)

    def store_ending(self, node: str, ending: Ending) -> None:
        self._store("endings", node, ending)

    def hand_in(
        self, rounds: Iterable[Round], parts: Iterable[Part], aside: tuple[Version, ...]
    ) -> None:
        for part in parts:
            self._store("parts", f"{part.disk}x{part.base}", part)
        if aside:
            self._store("aside", aside[0].id, _SetAside(aside))
        for round in rounds:
            self._store("rounds", round.id, round)

    def commit(self, round: Round) -> None:
        """Forget all that came before it, other than the copies."""
        self._store("rounds", round.id, round)
        self.forget("rounds", round.id)
        # A disk that only holds copies now must still know which of its own files are old.
        if (self.folder / "ledgers" / f"{round.id}.json").exists():
            self.forget("ledgers", round.id)
        self.forget("parts", *(f"{disk}x{round.id}" for disk in round.disks))

    def forget(self, kind: str, *other_than: str) -> None:
        for name in names_in(self.folder / kind):
            if name.removesuffix(".json") not in other_than:
                (self.folder / kind / name).unlink(missing_ok=True)

    def _store(self, kind: str, name: str, record: object) -> None:
        if not name.isalnum():
            raise OSError(errno.EINVAL, f"{name!r} is not an id")
        (self.folder / kind).mkdir(exist_ok=True)
        write_record(self.folder / kind / f"{name}.json", record)

    def _all(self, kind: str, record: type[T]) -> list[T]:
        found = []
        for name in names_in(self.folder / kind):
            # One that a power cut has damaged counts as never written.
            with contextlib.suppress(LaunchError, TypeError):
                if data := read_json(self.folder / kind / name):
                    found.append(records.load(record, data))
        return found
