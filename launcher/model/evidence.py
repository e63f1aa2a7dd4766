"""What is known about each rank, and what is concluded from it."""

from dataclasses import field

from launcher.model.light import dataclass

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
    library: str = ""
    """For a frame of native code, the file name of its shared library."""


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
    """pending, done or failed; or issued, if nothing tells whether it has finished."""
    size: str = ""
    """Its data, like "4 x float32", where all members must pass the same."""
    peer: int | None = None
    site: str = ""
    """FILE:LINE of the call, if known."""
    source: str = ""
    """The text of that line."""
    callers: tuple[str, ...] = ()
    """The same for the nearest lines of the user's that led there."""
    called_as: str = ""
    """The Python function that issued it, if that has another name."""
    queued: bool = False
    """It runs on a device, in order, while the call that issued it returns at once."""
    started: bool = False
    """The device is known to have begun it."""
    is_alone: bool = False
    """It is a send or a receive that is in no batch, and that what follows has to wait for."""
    computes: bool = False
    """It is a whole program with collectives in it, which may take any time by itself."""
    inputs: tuple[str, ...] = ()
    """For such a program, the shapes of its arguments. `size` is what its collectives exchange."""
    is_counted_apart: bool = False
    """Its `seq` leaves out the collectives made from C++, which the recorder's numbers include."""


@dataclass(frozen=True)
class File:
    """The inode tells a file on a shared disk from one that another host has under that path."""

    path: str
    inode: int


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
    origin: str = ""
    """Type and message of the error that this one passes on. `frames` end with that one's."""
    is_hardware: bool = False
    python: str = ""
    """The interpreter that raised it."""
    reason: str = ""
    """The line of a long message that says why, if a plugin knows which that is."""
    advice: str = ""
    """From a plugin that knows this error."""
    files: tuple[File, ...] = ()
    """Those that the failing line was working on."""


@dataclass(frozen=True)
class Thread:
    """Another thread of a rank, or the main thread of a process that the rank has started."""

    name: str
    stack: tuple[Frame, ...] = ()
    pid: int | None = None
    """Set for a process."""
    is_daemon: bool = False
    holds_gil: bool = False
    error: Error | None = None
    """What it died of."""


@dataclass(frozen=True)
class Abort:
    """Why a collective library's watchdog ended a rank."""

    message: str
    blame: str = "own"
    """As for an Error."""
    is_hardware: bool = False
    backend: str | None = None
    group: str | None = None
    call: str | None = None


@dataclass(frozen=True)
class Exhaustion:
    """Of a process that the kernel has killed for memory."""

    is_of_a_worker: bool = False
    size: int = 0
    """In bytes, when it was last seen. For a worker, it is that of all the rank's workers."""
    growth: int = 0
    """In bytes a second, before that."""


@dataclass(frozen=True)
class Dump:
    """About a dump file. Times are by the wall clock."""

    last_call: float | None = None
    taken: float | None = None
    """Known only of those that `launch` took."""
    on_request: bool = False
    """It was taken for `launch dump`, from a job that had not stalled."""


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str = ""


@dataclass(frozen=True)
class Writing:
    """A file that a rank has been seen to have open for writing."""

    file: File
    seen_at: float
    lines: tuple[Location, ...] = ()
    """Where its threads were then, the main one first."""
    is_by_a_child: bool = False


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
    exhaustion: Exhaustion | None = None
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
    world_size: int = 0
    """How many ranks its job or its gang has; 0 if that is not known."""
    joined_as: int | None = None
    """The rank that it gave for itself when it last joined a group."""
    left_at: float | None = None
    stopped: bool = False
    responsive: bool = True
    quiet: float = 0
    """Seconds since it last made progress."""
    waited: float = 0
    stderr: str = ""
    """The last few lines."""
    threads: tuple[Thread, ...] = ()
    abort: Abort | None = None
    dump: Dump | None = None
    """Set if this comes from a file."""
    was_waiting: bool = False
    """When it last answered, it had been waiting in a collective."""
    is_blind: bool = False
    """It may wait in collectives that are not recorded."""
    unmoved: float = 0
    """If so, for how many seconds its main thread has been seen in one place."""
    has_finished: bool = False
    """Its program is over, and it waits for the other ranks before it exits."""
    is_exiting: bool = False
    """Its program is over, and Python waits for another thread before it exits."""
    exit_wait: float = 0
    """For how many seconds it has done so, with no collective made."""
    writing: tuple[Writing, ...] = ()
    was_interrupted: bool = False
    """`stack` is from just before it was told to stop."""
    forwards: int = 0
    """How many forward passes have prepared for gradients to be averaged across ranks."""
    backwards: int = 0
    """How many of those were followed by a backward pass."""
    spawned: tuple["RankEvidence", ...] = ()
    """Processes that it started, which are ranks of a group of their own and numbered as such."""
    joined_again: Operation | None = None
    """The call with which a process that it started has joined the job in its name."""
    unseen: str = ""
    """Why its native frames and its child processes could not be read."""
    lacks: str = ""
    """Advice, if it has failed for want of a package, or of a file that was not sent."""
    gang: str = ""
    attempt: int = 0
    """These and the following are set only in a job with roles."""
    waits_for: str = ""
    """A gang to which it is connected, while it waits on a socket."""
    blocked: float = 0
    """For how many seconds it has been doing that."""
    last_lines: str = ""
    unready_because: str = ""

    @property
    def own_trouble(self) -> Error | None:
        """What it is cleaning up after, if that is no other rank's doing."""
        return next((error for error in self.handling if error.blame == "own"), None)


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
    """The exception's type and its message in one line, or why the program could not be started."""
    places: tuple[Group, ...] = ()
    """Which line each rank was at, where one `location` does not tell the story."""
    notes: tuple[str, ...] = ()
    """What could not be seen."""
    role: str | None = None
    replica: int | None = None
    """With roles: the gang that `ranks` are of."""
    logs: str = ""
    """That gang's folder in the run directory."""
    last_lines: str = ""
    """What it has printed, if that may say more than its stack."""
