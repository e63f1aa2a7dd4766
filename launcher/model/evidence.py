"""What is known about each rank, and what is concluded from it."""

from dataclasses import dataclass, field

OUR_BUG = "This is a fault of launch, not of the job or the machine. Please report it."
"""The advice for a cause of the kind internal_error."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str = ""
    user: bool = True
    """Whether it is the user's own code rather than a library's."""
    source: str = ""


@dataclass(frozen=True)
class Operation:
    """One collective, or one point-to-point call."""

    name: str
    group: str
    members: str
    """The group's global ranks, like "0-3, 8"; empty if unknown."""
    seq: int
    """Counts the group's collectives from 1. It is 0 for point-to-point."""
    state: str = "done"
    """pending, done or failed."""
    size: str = ""
    """Its data, like "4 x float32", where all members must pass the same."""
    peer: int | None = None
    site: str = ""
    """FILE:LINE of the call, if known."""


@dataclass(frozen=True)
class Error:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    traceback: str = ""
    causes: tuple[str, ...] = ()
    time: float = 0
    blame: str = "own"
    """own; or what another rank did to this one: peer, timeout or mismatch."""


@dataclass(frozen=True)
class RankEvidence:
    """Times are on the coordinator's monotonic clock. Stacks have their innermost frame last."""

    rank: int
    host: str = ""
    pid: int | None = None
    exit_code: int | None = None
    """Negative for a signal; None while it runs."""
    ended_at: float | None = None
    out_of_memory: bool = False
    start_error: str | None = None
    error: Error | None = None
    """The one that ended it."""
    handling: tuple[Error, ...] = ()
    """Those that it is cleaning up after, and may yet raise again; the latest first."""
    last_failure: Error | None = None
    """From its last distributed call, if that failed, whether or not it was caught."""
    stack: tuple[Frame, ...] = ()
    exit_stack: tuple[Frame, ...] = ()
    operations: tuple[Operation, ...] = ()
    """From the framework's own recorder, which also sees calls made from C++."""
    calls: tuple[Operation, ...] = ()
    """Those made from Python, which are known even if it cannot answer."""
    joined: bool = False
    left_at: float | None = None
    stopped: bool = False
    responsive: bool = True
    quiet: float = 0
    """Seconds since it last made progress."""
    waited: float = 0
    stderr: str = ""
    """The last few lines."""

    @property
    def own_trouble(self) -> Error | None:
        """What it is cleaning up after, if that is no other rank's doing."""
        return next((error for error in self.handling if error.blame == "own"), None)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str = ""


@dataclass(frozen=True)
class Group:
    """Ranks that have something in common."""

    ranks: tuple[int, ...]
    text: str


@dataclass(frozen=True)
class Cause:
    kind: str
    ranks: tuple[int, ...]
    summary: str
    location: Location | None = None
    source: str = ""
    hosts: tuple[str, ...] = ()
    advice: str = ""
    waiting: tuple[Group, ...] = ()
    stacks: tuple[Group, ...] = ()
    """Distinct tracebacks and stacks, the culprits' first."""
    exit_code: int = 1
    certain: bool = field(default=True, compare=False)
    """False if only victims have been seen so far, or the evidence is thin."""
    error: str = ""
    """The exception's type and first line, or why the program could not be started."""
