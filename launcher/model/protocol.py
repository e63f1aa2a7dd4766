"""The one protocol between a client and a node. `transport/` has its three carriers.

A node tells what happens to it, and answers requests. Any number of clients may listen, and the
node's work does not depend on any of them. A client that has a route to a node begins like this:

    node                      client
    Preparing                                        while setup lines run
    NeedsAgent           ->   (an archive)           if the node lacks `launch`
    Listening            ->   Attach
    Vacant               ->   Offer                  if it has no job, and the client brings one
    Lacks                ->   Code ..., Order        a small archive comes whole, with no Offer
    Ready or Unfit       ->   Go
    Holding              ->   Follow                 each says what it has
    Events, Chunk ...                                from there on, so nothing is lost or doubled

The rest is the same on every carrier:

    Alive, Said, Moved
    Answer               <-   any `Ask`, sent again until it is answered
    Over                 ->   Collected or Discard   only by a route
"""

import re
import secrets
import signal
from dataclasses import field
from typing import Any

from launcher.model.events import Event
from launcher.model.evidence import Cause
from launcher.model.files import Lag
from launcher.model.job import Placement
from launcher.model.light import dataclass
from launcher.model.live import Profile, RankView
from launcher.model.records import Codec
from launcher.model.report import Report
from launcher.model.shipment import NewFile

PROTOCOL = 5
LINE_LIMIT = 512 << 20  # an order holds the arguments of a function


# Requests. A node acts once on each id, however often the request comes.


@dataclass(frozen=True, kw_only=True)
class Ask:
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-z]{1,32}", self.id):  # it names a file
            raise ValueError("a request's id is letters and digits")
        if (number := getattr(self, "signal", None)) is not None:
            signal.Signals(number)


@dataclass(frozen=True, kw_only=True)
class Cancel(Ask):
    """End the whole job. It stands until the job has ended, and every node obeys it."""

    id: str = "cancel"
    signal: int | None = None
    """The one that the client has got, if this is not `launch cancel`."""


@dataclass(frozen=True, kw_only=True)
class Kill(Ask):
    """As `Cancel`, but the ranks get no time to save."""

    id: str = "kill"


@dataclass(frozen=True, kw_only=True)
class PassOn(Ask):
    """Send a signal to all the job's ranks."""

    signal: int


@dataclass(frozen=True, kw_only=True)
class Signalled(Ask):
    """This node's own `launch` or guard has got a signal. The agent acts as if it had got that."""

    signal: int


@dataclass(frozen=True, kw_only=True)
class Dump(Ask):
    """Answered with a `cause`, which says what the ranks are doing."""


@dataclass(frozen=True, kw_only=True)
class Look(Ask):
    """Answered with `views`, or with the `profiles` of some ranks over so many seconds."""

    seconds: float = 0
    ranks: tuple[int, ...] = ()
    gang: str = ""


@dataclass(frozen=True, kw_only=True)
class Rerun(Ask):
    """For a job that is resting `after` so many attempts. Any other ignores it."""

    after: int
    reason: str = ""
    files: tuple[NewFile, ...] = ()
    """All that have changed since the code was sent."""


@dataclass(frozen=True, kw_only=True)
class EndAttempt(Ask):
    """For a job that is watched, which then rests. A later attempt is left alone."""

    attempt: int


@dataclass(frozen=True, kw_only=True)
class Typed(Ask):
    """For the debugger in a rank. With no text, it only says that someone is at the terminal."""

    rank: int
    gang: str = ""
    text: bytes = b""
    is_the_end: bool = False


@dataclass(frozen=True)
class Answer:
    id: str
    problem: str = ""
    """Why the request could not be met."""
    attempt: int = 0
    cause: Cause | None = None
    views: tuple[RankView, ...] = ()
    profiles: tuple[Profile, ...] = ()
    lag: Lag | None = None
    """Given with `views`, if the job's files are being copied between its nodes."""
    others: tuple[Cause, ...] = ()
    """See `events.Dumped`."""


def is_standing(ask: Ask) -> bool:
    return isinstance(ask, Cancel | Kill)


# How a node is.


@dataclass(frozen=True)
class Vacant:
    """No agent has ever run this start of the run there."""


@dataclass(frozen=True)
class Preparing:
    """Its agent is about to be started."""


@dataclass(frozen=True)
class Alive:
    """Its agent is at work. All that it had written before has been sent."""

    seen_at: float | None = None
    """If that is known only from a recent sign of life on a shared disk: when that was given."""


@dataclass(frozen=True)
class Silent:
    """On a shared disk: it has given no sign of life for long, and may or may not be dead."""

    seen_at: float


@dataclass(frozen=True)
class Held:
    """What is known of one of a run's files."""

    size: int
    checksum: int = 0
    """Only of a file that may be replaced by another of the same size."""


@dataclass(frozen=True)
class Over:
    """Its agent has ended, and everything has been sent."""

    report: Report | None = None
    is_its_own: bool = False
    """The report is only this node's account. The job may have gone on without it."""
    problem: str = ""
    files: dict[str, Held] = field(default_factory=dict)
    """For the client to check its copies by."""
    has_the_jobs_files: bool = False
    """If not, there is no need to ask it for any."""


@dataclass(frozen=True)
class Said:
    """A line for the console that is no event of the job."""

    text: str


@dataclass(frozen=True)
class Moved:
    """The run directory has another path now."""

    path: str


@dataclass(frozen=True)
class Events:
    """They come after all the output that had been written before them."""

    events: tuple[Event, ...]
    end: int = 0
    """Events are numbered by their offset in the node's file. This is the next one's."""


# Only by a route.


@dataclass(frozen=True)
class NeedsAgent:
    pass


@dataclass(frozen=True)
class Listening:
    protocol: int = 0
    version: str = ""


@dataclass(frozen=True)
class Attach:
    run_dir: str
    """On the node."""
    start: int
    """How often the run has been resumed."""
    brings_the_job: bool = False


@dataclass(frozen=True)
class Offer:
    """What the archive of the job's code is made of. See shipping/pieces.py."""

    index: bytes


@dataclass(frozen=True)
class Lacks:
    """The spans of that archive which the node has not found. It may also answer an `Order`, once,
    if the archive has turned out wrong."""

    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Code:
    """The next bytes of those spans, or of the whole archive if there was no `Offer`."""

    data: bytes


@dataclass(frozen=True)
class Order:
    job: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)
    """By their path in the run directory's record."""
    environ: dict[str, str] = field(default_factory=dict)
    """Variables for the agent and its ranks to inherit. The node writes them to no file."""


@dataclass(frozen=True)
class Ready:
    """The job can run there. The other nodes could meet it at one of these addresses."""

    addresses: tuple[str, ...] = ()
    port: int = 0


@dataclass(frozen=True)
class Unfit:
    problem: str


@dataclass(frozen=True)
class Go:
    placement: Placement | None = None


@dataclass(frozen=True)
class Holding:
    token: str
    """Tells this directory from any other, so that an offset in its events means one thing."""
    files: dict[str, Held] = field(default_factory=dict)


@dataclass(frozen=True)
class Follow:
    events: int = 0
    files: dict[str, Held] = field(default_factory=dict)
    """The client's copies of those that the node holds."""


@dataclass(frozen=True)
class Chunk:
    name: str
    offset: int
    data: bytes
    is_last: bool = False
    """Of a file that is replaced as a whole."""


@dataclass(frozen=True)
class Collected:
    """The client has checked that it has everything, so the node need not wait for it."""


@dataclass(frozen=True)
class Discard:
    """Remove all that the node has of the run."""

    with_files: bool = False
    """The job's own have been fetched, or given up. If not, a node that has any keeps all."""


@dataclass(frozen=True)
class OpenFiles:
    """In place of `Attach`. From here on, the link speaks model/file_protocol.py."""

    run_dir: str


@dataclass(frozen=True)
class Discarded:
    problem: str = ""
    """Why it was kept."""


Request = Cancel | Kill | PassOn | Signalled | Dump | Look | Rerun | EndAttempt | Typed
ToNode = Request | Attach | Offer | Code | Order | Go | Follow | Collected | Discard | OpenFiles
FromNode = (
    Answer | Vacant | Preparing | Alive | Silent | Over | Said | Moved | Events | NeedsAgent
    | Listening | Lacks | Ready | Unfit | Holding | Chunk | Discarded
)  # fmt: skip
TO_NODE: Codec[ToNode] = Codec(ToNode)
FROM_NODE: Codec[FromNode] = Codec(FromNode)
