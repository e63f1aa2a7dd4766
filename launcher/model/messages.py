"""All that nodes say to each other, once they have proved the job's secret.

A message about ranks carries its attempt. No two coordinators give out the same attempt number, so
a late one cannot be charged to another attempt.
"""

import signal
from dataclasses import field
from typing import Any, Literal

from launcher.model.events import Event
from launcher.model.evidence import Cause
from launcher.model.files import FilePeer, Lag
from launcher.model.finding import Finding
from launcher.model.ledger import Address, Ledger, Version
from launcher.model.light import dataclass
from launcher.model.live import Pace, Profile, RankView
from launcher.model.packed import PackedEvidence, PackedLayout
from launcher.model.plan import Node
from launcher.model.report import Report
from launcher.model.samples import Samples, Tensors
from launcher.model.shipment import NewFile


@dataclass(frozen=True, kw_only=True)
class OfAGang:
    gang: str = ""
    """With roles, the job's attempt has one for each gang inside it. Empty for the job's own."""


# Finding the coordinator.


@dataclass(frozen=True)
class Standing:
    """A node's claim to coordinate the job. Of two that meet, the weaker joins the other."""

    node: str
    port: int
    settings: str
    """A digest of the settings that all nodes must share."""
    job: str
    version: Version
    place: int
    """In the line of succession."""
    elected: bool = False
    leading: bool = True
    """False if it still follows another, and only makes known that the job exists."""


@dataclass(frozen=True)
class Inquiry:
    """Answered by a Standing, or by a Referral."""

    standing: Standing


@dataclass(frozen=True)
class Referral:
    """This node does not coordinate the job, or does so no longer."""

    node: str
    to: Address | None = None


@dataclass(frozen=True)
class Hello:
    node: Node
    settings: dict[str, str]
    """Those that all nodes must share."""
    program: str = ""
    """A digest of the command."""
    node_rank: int | None = None
    problem: str | None = None
    """What keeps it from running its ranks."""
    address: str | None = None
    """topology.address"""
    interfaces: dict[str, str] = field(default_factory=dict)
    port: int = 0
    """Where it listens for other nodes, and would serve the store."""
    at_endpoint: bool = False
    directory: str = ""
    """The same for nodes that share a run directory."""
    job: str = ""
    version: Version = Version()
    promised: int = 0
    """The highest epoch that it has accepted."""
    seat: str = ""
    """Its host name, which a node that is started to replace it has too."""
    has_checks: bool = False
    """It can check its health before an attempt."""
    files_port: int = 0
    """Where it serves the job's files, if it shares no disk with the client."""
    is_anonymous: bool = False
    """It has neither a secret nor a run.id, so only its `program` shows which job it is of."""


@dataclass(frozen=True)
class Welcome:
    node: str
    host: str
    ledger: Ledger | None = None
    """Unless the node has this version already, or is about to be sent a newer one."""
    spare: bool = False


@dataclass(frozen=True)
class Refused:
    message: str


# Keeping the ledger.


@dataclass(frozen=True)
class Propose:
    number: int
    epoch: int
    ledger: Ledger | None = None
    """None when a new coordinator only claims its epoch."""


@dataclass(frozen=True)
class Accepted:
    number: int


@dataclass(frozen=True)
class Commit:
    """Every node has accepted the ledger, so its latest roster is in force."""


# Heartbeats. A node gets its next Tick only after its Pulse, which proves that both ways work.


@dataclass(frozen=True)
class Tick:
    clock: float
    """The job's own, which stands still while any node is suspended or in a debugger."""
    now: float
    """The coordinator's monotonic clock, to which all times in evidence are converted."""
    elected: bool = True
    ran_for: float = 0
    """Since the first attempt started."""


@dataclass(frozen=True)
class Pulse:
    pass


# From the coordinator.


@dataclass(frozen=True)
class Check:
    """Answered by Checked."""

    attempt: int


@dataclass(frozen=True)
class Restore:
    """For the coordinator's own node: give these nodes the job's files. Answered by Restored."""

    turn: tuple[int, ...]
    attempt: int
    peers: tuple[FilePeer, ...]


@dataclass(frozen=True)
class Start:
    layout: PackedLayout
    now: float


@dataclass(frozen=True)
class Prepare(OfAGang):
    """Do all that can be done for a gang's attempt short of starting its ranks."""

    attempt: int


@dataclass(frozen=True)
class Release(OfAGang):
    """Start the ranks that were prepared for."""

    attempt: int


@dataclass(frozen=True)
class Collect(OfAGang):
    attempt: int
    question: int
    in_full: bool = True
    inspect: tuple[int, ...] = ()
    """Ranks to look at from outside as well, for their native frames and child processes."""
    on_request: bool = False
    """It is `launch dump` that asks, and the job has not stalled."""


StopScope = Literal["job", "node", "job unless spare"]


@dataclass(frozen=True)
class StopRequest:
    """Someone or something wants the job, or one node, to stop."""

    kind: str
    summary: str
    exit_code: int
    signal: str = "TERM"
    requeue: bool = False
    scope: StopScope = "job"
    may_have_reached_ranks: bool = False
    """Slurm and systemd send TERM to every process at once. A rank that saves and exits with 0
    may then be gone before its agent hears of the signal, and that is no success."""

    def __post_init__(self) -> None:
        if f"SIG{self.signal}" not in signal.Signals.__members__:
            raise ValueError(f"{self.signal} is no signal")


@dataclass(frozen=True)
class Stop(OfAGang):
    attempt: int
    grace: float
    in_full: bool = True
    request: StopRequest | None = None
    """Given if the whole job is ending."""


@dataclass(frozen=True)
class Record:
    """A line for events.jsonl and the console."""

    event: Event


@dataclass(frozen=True)
class KeepFiles:
    """This node is the one to write the job-wide files of its run directory."""


@dataclass(frozen=True)
class Dismissed:
    cause: Cause


@dataclass(frozen=True)
class Finished:
    report: Report


# From a node.


@dataclass(frozen=True)
class Checked:
    attempt: int
    problem: str = ""
    """Follows "because"."""
    verdict: Literal["fit", "doubtful", "unfit", "cannot check"] = "fit"


@dataclass(frozen=True)
class Restored:
    turn: tuple[int, ...]
    problem: str = ""


@dataclass(frozen=True)
class RanksStarted(OfAGang):
    attempt: int
    details: dict[str, Any]
    """The fields of the event."""


@dataclass(frozen=True)
class Reading(OfAGang):
    """Sent when it has changed."""

    attempt: int
    paused: bool = False
    waited: float = 0
    """The longest that a rank has waited for others, or for a thread before it can exit."""
    silent: float = 0
    """For how long no rank has printed or made a collective call."""
    is_idle: bool = False
    """Whether that has been so for timeouts.stall."""
    finished: int = 0
    """How many ranks have come to the end of their program."""


@dataclass(frozen=True)
class RanksReady(OfAGang):
    """All of them have come as far as joining the job."""

    attempt: int


@dataclass(frozen=True)
class GangReady(OfAGang):
    """From its first node: all that its role's `ready` asks for holds."""

    attempt: int


@dataclass(frozen=True)
class RanksPaced(OfAGang):
    attempt: int
    paces: tuple[Pace, ...]


@dataclass(frozen=True)
class RanksSampled(OfAGang):
    attempt: int
    samples: tuple[Samples, ...] = ()
    tensors: tuple[Tensors, ...] = ()


@dataclass(frozen=True)
class RankRehearsed(OfAGang):
    """It has made the steps of job.stop_after_steps."""

    attempt: int
    rank: int


@dataclass(frozen=True)
class RankFailed(OfAGang):
    attempt: int


@dataclass(frozen=True)
class RanksSucceeded(OfAGang):
    attempt: int


@dataclass(frozen=True)
class CannotPlan(OfAGang):
    attempt: int
    message: str


@dataclass(frozen=True)
class Evidence(OfAGang):
    attempt: int
    question: int
    ranks: PackedEvidence


@dataclass(frozen=True)
class RanksEnded(OfAGang):
    attempt: int
    ranks: PackedEvidence
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Debugger(OfAGang):
    attempt: int
    rank: int
    state: str


@dataclass(frozen=True)
class Notice:
    message: str
    in_report: bool = True
    findings: tuple[Finding, ...] = ()
    """In place of a message, for `launch doctor`."""


@dataclass(frozen=True)
class DumpRequest:
    id: str


# Either way.


@dataclass(frozen=True)
class Kill:
    """End the ranks now, without their time to save."""


@dataclass(frozen=True)
class PassOn:
    signal: int


@dataclass(frozen=True)
class Look(OfAGang):
    """A request of `launch top` or `launch profile`, on its way to every node that has ranks."""

    id: str
    asker: str
    """The node that took the request, and gets the answers."""
    seconds: float = 0
    """If given, these `ranks` are profiled for so long."""
    ranks: tuple[int, ...] = ()
    attempt: int = 0
    nodes: int = 0
    """How many will answer. The coordinator fills in these two."""


@dataclass(frozen=True)
class Seen:
    look: Look
    views: tuple[RankView, ...] = ()
    profiles: tuple[Profile, ...] = ()
    lag: Lag | None = None


@dataclass(frozen=True)
class Rerun:
    """See the request of this name. Passed on to the nodes, it has them put its files in place."""

    after: int
    reason: str = ""
    files: tuple[NewFile, ...] = ()


@dataclass(frozen=True)
class EndAttempt:
    """See the request of this name."""

    attempt: int


@dataclass(frozen=True)
class Typed(OfAGang):
    """See the request of this name."""

    rank: int
    text: bytes = b""
    is_the_end: bool = False


@dataclass(frozen=True)
class Imported:
    """Under job.watch: more of the user's files that ranks have used."""

    files: tuple[str, ...]


@dataclass(frozen=True)
class Crashed:
    """The last words of an agent that has hit a bug of ours."""

    error: str


AboutRanks = (
    Reading | RanksReady | RanksPaced | RankFailed | RanksSucceeded | CannotPlan | Evidence
    | RanksEnded | Debugger | GangReady | RanksSampled | RankRehearsed
)  # fmt: skip
FromRanks = (
    AboutRanks | Checked | RanksStarted | Notice | DumpRequest | StopRequest | Kill
    | PassOn | Look | Seen | Restored | Rerun | EndAttempt | Typed | Imported
)  # fmt: skip
"""What the half of an agent that looks after ranks tells the half that talks to other nodes."""
ForRanks = (
    Check | Restore | Start | Collect | Stop | Tick | Record | KeepFiles | Kill | PassOn | Look
    | Seen | Prepare | Release | Rerun | Typed
)  # fmt: skip
Message = (
    FromRanks | ForRanks | Standing | Inquiry | Referral | Hello | Welcome | Refused | Propose
    | Accepted | Commit | Pulse | Dismissed | Finished | Crashed
)  # fmt: skip
