"""What is known of ranks that are running: their pace, and what `launch top` shows."""

from dataclasses import field

from launcher.model.evidence import Location
from launcher.model.findings import StepTime
from launcher.model.light import dataclass


@dataclass(frozen=True)
class Queued:
    """When a rank's host gave a collective to its device."""

    group: str
    seq: int
    time: float


@dataclass(frozen=True)
class Gap:
    """A stretch in which a host queued no collective."""

    before: Queued
    after: Queued
    was_idle: bool
    """By its end, the group's earlier collectives had completed: the host was not running ahead."""


@dataclass(frozen=True)
class Step:
    """One training step of a rank, or several if they are too short to sample."""

    start: float
    end: float
    """Both on the coordinator's monotonic clock."""
    busy: float
    """The share of that time in which it was not waiting for other ranks."""
    count: int = 1
    delay: float = 0
    """The share in which it was ready to run, and its host had no CPU for it."""
    gaps: tuple[Gap, ...] = ()
    """The longest ones, if the rank cannot tell by itself how `busy` it was."""


@dataclass(frozen=True)
class Spot:
    """A line of the user's, and the share of a rank's time that goes there."""

    location: Location
    share: float


@dataclass(frozen=True)
class Pace:
    rank: int
    steps: tuple[Step, ...]
    spots: tuple[Spot, ...] = ()
    """Over its latest steps."""
    groups: tuple[str, ...] = ()
    """The members of each group that it has used of late."""
    runs_ahead: bool = False
    """It counts as waiting whenever it has a collective queued, which may be too often."""


@dataclass(frozen=True)
class Straggler:
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    slowdown: float
    """A step takes this many times as long as it would if they kept up."""
    location: Location | None = None
    """Where they spend the extra time. None if no line stands out, as with a slow device."""
    gang: str = ""


@dataclass(frozen=True)
class RankView:
    """A row of `launch top`. What cannot be known is None."""

    rank: int
    host: str
    state: str
    location: Location | None = None
    waiting: float | None = None
    """The share of its time in which it has lately been waiting for other ranks."""
    collectives_per_second: float | None = None
    steps: int | None = None
    """Of its optimizers."""
    cpu: float | None = None
    """In cores, with the processes that it has started."""
    memory: int | None = None
    """In bytes, as is `device_memory`."""
    device_busy: float | None = None
    device_memory: int | None = None
    last_line: str = ""
    gang: str = ""
    step_time: StepTime | None = None
    """Of late."""


@dataclass(frozen=True)
class Profile:
    rank: int
    host: str
    stacks: dict[str, int] = field(default_factory=dict)
    """How often its main thread was seen in each. A stack has a frame on each line, outermost
    first."""
    problem: str = ""
    """Why there are none."""
