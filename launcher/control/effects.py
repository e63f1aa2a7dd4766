"""What goes into a step, and what comes out."""

from collections.abc import Iterable

from launcher.model.events import Event
from launcher.model.evidence import RankEvidence
from launcher.model.ledger import Address
from launcher.model.light import dataclass
from launcher.model.messages import ForRanks, FromRanks, Message
from launcher.model.report import Report

Connection = int
"""Those that a node dials are numbered upwards from 1, and those that it accepts downwards."""
OWN: Connection = 0
"""Between a node and the coordinator inside it."""


@dataclass(frozen=True)
class Moment:
    awake: float
    """Seconds for which this process has run. Timeouts count these, so that a job that is
    suspended and resumed does not take the gap for silence."""
    real: float
    """The monotonic clock."""
    wall: float


# Inputs.


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class Opened:
    """The other end has proved the job's secret."""

    connection: Connection
    local: str
    remote: Address


@dataclass(frozen=True)
class Received:
    connection: Connection
    message: Message


@dataclass(frozen=True)
class Closed:
    connection: Connection
    nobody_there: bool = False
    """It never opened: the machine answered, and no node of this job listens at that address."""


@dataclass(frozen=True)
class TurnedAway:
    """A node had the wrong secret or version."""

    address: str
    message: str


Input = TimePassed | Opened | Received | Closed | TurnedAway | FromRanks


# Effects.


@dataclass(frozen=True)
class Send:
    """Encoded once, however many it is for."""

    connections: tuple[Connection, ...]
    message: Message


@dataclass(frozen=True)
class Dial:
    """Followed by Opened or Closed."""

    connection: Connection
    address: Address | None
    """None for store.endpoint."""


@dataclass(frozen=True)
class Close:
    connection: Connection


@dataclass(frozen=True)
class Order:
    """For the half of the agent that looks after ranks and files."""

    message: ForRanks


@dataclass(frozen=True)
class Say:
    """On this node's console alone."""

    text: str


@dataclass(frozen=True)
class TellPlugins:
    event: Event


@dataclass(frozen=True)
class EmptyStore:
    port: int | None = None
    """That of a gang's own, which is served from now on."""


@dataclass(frozen=True)
class Advertise:
    """If store.endpoint is a file, have it lead to this node."""


@dataclass(frozen=True)
class KeepEvidence:
    attempt: int
    ranks: list[RankEvidence]
    gang: str = ""


@dataclass(frozen=True)
class Detached:
    """This node has no coordinator for now, so it no longer writes the job-wide files."""


@dataclass(frozen=True)
class JobEnded:
    """This node is done, and has the coordinator's report."""

    report: Report


@dataclass(frozen=True)
class EndedAlone:
    """This node is done, and the report is its own account."""

    report: Report
    job_is_over: bool
    """False if the job may be going on without it."""


Effect = (
    Send | Dial | Close | Order | Say | TellPlugins | EmptyStore | Advertise | KeepEvidence
    | Detached | JobEnded | EndedAlone
)  # fmt: skip


class Effects(list[Effect]):
    """Those of the step that is being taken."""

    def send(self, connection: Connection, message: Message) -> None:
        self.append(Send((connection,), message))

    def send_all(self, connections: Iterable[Connection], message: Message) -> None:
        self.append(Send(tuple(connections), message))

    def take(self) -> list[Effect]:
        taken = list(self)
        self.clear()
        return taken
