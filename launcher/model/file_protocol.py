"""What is asked of a disk that has a job's files, on a connection that carries nothing else.

Each request gets one reply, which is `Failed` if it could not be met. The contents of files follow
`Get` and `Put` as raw bytes; see files/stream.py.
"""

from dataclasses import field

from launcher.model.files import Activity, FilePeer, Holdings, Lag, Part, Round, Version
from launcher.model.light import dataclass
from launcher.model.records import Codec

Turn = tuple[int, ...]
"""Orders restores. A node obeys only the latest that it has heard of, so a coordinator that has
been replaced can change nothing."""


# For anyone.


@dataclass(frozen=True)
class Greeting:
    protocol: int
    nonce: str = ""
    proof: str = ""


@dataclass(frozen=True)
class Tell:
    """Answered with `Holdings`."""

    turn: Turn = ()
    """Given by a coordinator."""


@dataclass(frozen=True)
class Get:
    """Answered with the contents of each."""

    ids: tuple[str, ...]
    offsets: dict[str, int] = field(default_factory=dict)
    """How much the asker has already. The checksum is always of the whole."""
    only_checksums: bool = False


@dataclass(frozen=True)
class Put:
    """Answered with `Wanted`. The contents of those follow, and are answered with `Done`."""

    versions: tuple[Version, ...]


@dataclass(frozen=True)
class Wanted:
    ids: tuple[str, ...]
    offsets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class HandIn:
    """Keep this description of files, whose contents have been put there."""

    rounds: tuple[Round, ...] = ()
    parts: tuple[Part, ...] = ()
    aside: tuple[Version, ...] = ()
    job_is_over: bool = False
    secret: str = ""
    """That of a resumed job, for a keeper that was started with the earlier one's."""


@dataclass(frozen=True)
class Tidy:
    """The job has ended and its files are at home, so drop the copies."""


# From the coordinator.


@dataclass(frozen=True)
class Spread:
    """Put these on another node."""

    turn: Turn
    peer: FilePeer
    versions: tuple[Version, ...]


@dataclass(frozen=True)
class Prepare:
    """Get all that `Install` will need, and change none of the job's files yet."""

    turn: Turn
    round: Round
    rank: int
    hold: tuple[str, ...]
    """The ids of which to keep a copy."""
    peers: tuple[FilePeer, ...]
    places: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each id that it lacks, which of the peers have it."""


@dataclass(frozen=True)
class Install:
    """Make the job's files those of the round that was prepared."""

    turn: Turn


@dataclass(frozen=True)
class Survey:
    """Answered with `Activity`."""

    turn: Turn
    finished_ago: float
    """Seconds since a file was last finished on any node."""
    lag: Lag


@dataclass(frozen=True)
class Keep:
    """If the files are still in that `state`, copy what has changed. Answered with a `Part`."""

    turn: Turn
    state: str
    round: str
    """The id that the round will have."""


@dataclass(frozen=True)
class Commit:
    """Every version of the round has its copies."""

    turn: Turn
    round: Round


@dataclass(frozen=True)
class Done:
    set_aside: int = 0
    """How many files an `Install` has."""
    overruled: tuple[str, ...] = ()
    """The files of the code over which it has put the job's own."""


@dataclass(frozen=True)
class Failed:
    problem: str
    is_passing: bool = False
    """The files have changed meanwhile, which is nobody's fault."""


FileMessage = (
    Greeting | Tell | Get | Put | Wanted | HandIn | Tidy | Spread | Prepare | Install | Survey
    | Keep | Commit | Done | Failed | Holdings | Activity | Part
)  # fmt: skip
FILE_CODEC: Codec[FileMessage] = Codec(FileMessage)
