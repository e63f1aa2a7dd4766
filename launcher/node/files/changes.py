"""Compare the job's files on a disk with what they were at a round."""

import dataclasses
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence

from launcher.files import kinds, listing
from launcher.files.contents import Stamp
from launcher.files.listing import Found
from launcher.model.files import Move, Part, Version
from launcher.node.files.stash import Ledger
from launcher.node.files.workspace import Workspace


class Present:
    """The job's files on this disk, as one listing has found them."""

    def __init__(
        self,
        workspace: Workspace,
        found: Mapping[str, Found],
        ledgers: Iterable[Ledger],
        logs: Collection[str] = (),
        host: str = "",
        writer: int = 0,
    ) -> None:
        self.disk, self.writer = workspace.disk(), writer
        in_rounds = {own: id for ledger in ledgers for own, id in ledger.files.values()}
        self.versions: dict[str, Version] = {}
        """A file that was put here by a restore has the id that its round gives it."""
        self.own_ids: dict[str, str] = {}
        self.stamps: dict[str, Stamp] = {}
        """By id."""
        for name, each in found.items():
            try:
                within = workspace.area_of(name) if stat.S_ISLNK(each[2].st_mode) else ""
                version = listing.version_of(self.disk, each, within, host, writer)
            except FileNotFoundError:
                continue
            self.own_ids[name] = version.id
            if version.kind == "file":
                id = in_rounds.get(version.id, version.id)
                is_log = name in logs or kinds.has_a_logs_name(name)
                if is_log or id != version.id:
                    version = dataclasses.replace(version, id=id, is_log=is_log)
                self.stamps[id] = listing.stamp_of(each)
                self.stamps[id].may_grow = is_log
            self.versions[name] = version

    def since(self, ledger: Ledger, moves: Sequence[Move], unfinished: Collection[str]) -> Part:
        """A file that is `unfinished` counts as what it was in the ledger."""
        moves = [move for move in moves if move.time > ledger.time]
        if self.writer != 0:
            # Old checkpoints are removed by rank 0. Any other may only be tidying up after itself.
            moves = [move for move in moves if move.target is not None]
        moved = tuple(f"{move.source}/" for move in moves)
        before = {name: ids[1] for name, ids in ledger.files.items()}
        written = [
            version
            for name, version in self.versions.items()
            if name not in unfinished
            # What is in the place of a folder that was moved must not be moved along with it.
            and (before.get(name) != version.id or f"{name}/".startswith(moved))
        ]
        gone = before.keys() - self.versions.keys()
        return Part(
            self.disk,
            ledger.round,
            tuple(written),
            {name: before[name] for name in (*gone, *(v.name for v in written)) if name in before},
            tuple(
                dataclasses.replace(move, is_vacated=move.source not in self.versions)
                for move in moves
            ),
            tuple(
                self.versions[name]
                for name in sorted(unfinished)
                if name in self.versions and before.get(name) != self.versions[name].id
            ),
        )

    def as_ledger(
        self, round: str, time: int, earlier: Ledger, unfinished: Collection[str]
    ) -> Ledger:
        files: dict[str, tuple[str, ...]] = {
            name: (self.own_ids[name], version.id)
            for name, version in self.versions.items()
            if name not in unfinished
        }
        files |= {name: earlier.files[name] for name in unfinished if name in earlier.files}
        return Ledger(round, time, files)
