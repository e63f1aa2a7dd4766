"""A job's own files, as nodes and clients describe them to each other. See docs/files.md.

A file's name starts with its area, so it means the same on every node and at home.
"""

from dataclasses import field
from typing import Literal

from launcher.model.light import dataclass

RUN, CODE, ELSEWHERE, ASIDE = "run", "code", "elsewhere", "aside"
"""The areas: $LAUNCH_RUN_DIR; the project's copy; what lies beside that copy, by its whole path;
and what a restore has moved out of the way."""
FOLDER = "folder"
"""The id of every folder."""
LONG_AGO = 1e9
"""Seconds. It stands for never, since JSON has no infinity."""


@dataclass(frozen=True)
class Version:
    """One state of one path."""

    name: str
    id: str
    """Two versions with one id have the same contents."""
    kind: Literal["file", "link", "folder"] = "file"
    size: int = 0
    mode: int = 0o644
    modified: int = 0
    """In nanoseconds, by the writer's wall clock."""
    target: str = ""
    """Of a link."""
    checksum: str = ""
    """Known once it has been read."""
    is_log: bool = False
    """It only grows, so its first `size` bytes are a true state of it."""
    writer: int = 0
    """The node rank of the node that wrote it."""
    host: str = ""
    generation: int = 0
    """That of the first round that had it."""


@dataclass(frozen=True)
class Round:
    """The files of a whole job, as they were at one moment."""

    id: str = ""
    start: int = 0
    generation: int = 0
    attempt: int = -1
    """The one that went on from here."""
    versions: tuple[Version, ...] = ()
    """A name has several if nodes wrote different contents under it."""
    disks: tuple[str, ...] = ()
    """Those on which ranks went on from here."""
    is_protected: bool = False
    """Further rounds were being made, so falling back on this one loses little."""
    supersedes: tuple[str, ...] = ()
    """The rounds that it follows from. What they have and it lacks, the job has done away with."""
    dropped: tuple[str, ...] = ()
    """The ids of further versions that the job has done away with."""
    setbacks: int = 0
    """How many restores so far have had to do without files that the job had not removed."""

    @property
    def order(self) -> tuple[int, int]:
        return self.start, self.generation


@dataclass(frozen=True)
class Move:
    """A node has renamed or removed a folder, in which other nodes may have files too."""

    source: str
    target: str | None
    time: int
    """As `Version.modified`."""
    is_vacated: bool = True
    """The node has no folder of that name now."""


@dataclass(frozen=True)
class Part:
    """What has happened on one disk since a round."""

    disk: str
    base: str
    """That round's id."""
    written: tuple[Version, ...] = ()
    replaced: dict[str, str] = field(default_factory=dict)
    """The id that each name had there, for those that have been rewritten or removed."""
    moves: tuple[Move, ...] = ()
    unfinished: tuple[Version, ...] = ()
    """Files that are being written, or were when their writer died."""
    was_cut_short: bool = False
    """The ranks were ended in the middle of saving."""
    is_live: bool = False
    """Ranks are still running."""


@dataclass(frozen=True)
class Holdings:
    """All that one disk has of a job's files."""

    disk: str
    host: str
    rounds: tuple[Round, ...] = ()
    parts: tuple[Part, ...] = ()
    """Its own, and any that ending nodes have handed in."""
    aside: tuple[Version, ...] = ()
    copies: tuple[str, ...] = ()
    """The ids of which it has a copy that the job cannot touch."""
    live: tuple[str, ...] = ()
    """The ids that are among the job's files there."""
    folder: str = ""
    """Where, for messages."""
    arriving: int = 0
    """The bytes that it has of copies which are not whole yet."""
    unreadable: tuple[str, ...] = ()
    """The names of the job's files and folders that it has no permission to read."""


@dataclass(frozen=True)
class Activity:
    """One look at a node's files while its ranks run."""

    state: str = ""
    """It changes whenever a file other than a log does. Empty if no ranks are running."""
    has_changed: bool = False
    """Since the last round."""
    have_logs_grown: bool = False
    quiet_for: float = 0
    """Seconds since the last such change."""
    finished_ago: float = LONG_AGO
    """Seconds since a file was last finished here."""
    busy: str = ""
    """Why a save seems to be under way."""
    took: float = 0


@dataclass(frozen=True)
class Lag:
    """How far the copies are behind the job."""

    seconds: float = 0
    """For how long there have been files that no round has."""
    files: int = 0
    size: int = 0
    """Of the last round."""
    why: str = ""


@dataclass(frozen=True)
class FilePeer:
    """A node, or the keeper, as others reach its files."""

    host: str
    address: str
    port: int
    rank: int | None = None
    """Its node rank in the coming attempt. None if it only holds copies."""
