"""How a client reaches a node over a byte stream, such as ssh's, when they share no disk.

The node keeps a run directory of its own. The job goes in, and what is written there comes out.
The client says what it already has, so it can go away and attach again, and miss nothing.

    NeedsAgent  ->                 only if the node lacks `launch`; the answer is an archive
    Listening   ->  Attach
    Vacant      ->  Code, Order    only if the node has no job
    Ready       ->  Go
    Chunk, Events, Said, and after the first of them CaughtUp; meanwhile, Request
    Over        ->  Collected
"""

import re
from dataclasses import dataclass, field
from typing import Any

from launcher.model.job import Placement
from launcher.model.records import Codec
from launcher.model.report import Report
from launcher.shipping.order import Order

LINE_LIMIT = 512 << 20  # an order holds the arguments of a function
MIRRORED = re.compile(
    r"attempt_\d+/"
    r"(plan\.json|evidence\.json|versions\.json|filtered_\w+\.log|(dumps|live|\d+)/\w[\w.-]*)",
    re.ASCII,
)
"""The files that come out. A client writes no others, whatever a node sends."""


def is_appended_to(name: str) -> bool:
    return name.endswith((".log", ".jsonl"))


@dataclass(frozen=True)
class NeedsAgent:
    pass


@dataclass(frozen=True)
class Listening:
    pass


@dataclass(frozen=True)
class Attach:
    version: str
    run_dir: str
    """On the node."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files that the client has."""
    resumed: int = 0
    """How often the run has been. A node that knows of fewer times has only an earlier report."""


@dataclass(frozen=True)
class TryAgain:
    """The node has lost the job, and has to be reached afresh to be given it."""


@dataclass(frozen=True)
class Vacant:
    pass


@dataclass(frozen=True)
class Code:
    """The next piece of an archive."""

    data: str


@dataclass(frozen=True)
class Ready:
    """The job can run there. The other nodes could meet it at one of these addresses."""

    addresses: tuple[str, ...] = ()
    port: int = 0


@dataclass(frozen=True)
class Go:
    placement: Placement | None = None


@dataclass(frozen=True)
class Request:
    action: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Chunk:
    name: str
    offset: int
    data: str
    is_last: bool = False
    """Of a file that is replaced as a whole."""


@dataclass(frozen=True)
class Events:
    """They come after all that had been written before them."""

    events: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class Said:
    text: str


@dataclass(frozen=True)
class CaughtUp:
    pass


@dataclass(frozen=True)
class Over:
    """The node has ended, and everything has been sent."""

    report: Report | None = None
    is_its_own: bool = False
    """The report is not the job's: the node left early."""
    problem: str = ""


@dataclass(frozen=True)
class Collected:
    pass


ToNode = Attach | Code | Order | Go | Request | Collected
FromNode = (
    NeedsAgent | Listening | TryAgain | Vacant | Ready | Chunk | Events | Said | CaughtUp | Over
)
TO_NODE: Codec[ToNode] = Codec(ToNode)
FROM_NODE: Codec[FromNode] = Codec(FromNode)
