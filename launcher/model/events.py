"""What happens in a run. Each event is a line of events.jsonl; see docs/run-directory.md."""

import re
from collections.abc import Iterator
from dataclasses import field
from typing import Any, ClassVar

from launcher.model import records
from launcher.model.evidence import Cause, Location
from launcher.model.finding import Finding
from launcher.model.findings import JobFinding, StepTime
from launcher.model.ledger import BadNode
from launcher.model.light import dataclass
from launcher.model.live import Straggler
from launcher.model.plan import Layout

_KINDS: dict[str, type["Event"]] = {}


@dataclass(frozen=True, kw_only=True)
class Event(records.Tagged):
    """An instance of this class itself stands for an event that a later release has added."""

    kind: ClassVar[str] = "other"
    """The line's `event`: the class's name, as `attempt_started` is `AttemptStarted`."""
    time: float = 0
    run_id: str = ""
    message: str | None = None
    """What the console shows."""
    gang: str = ""
    """Set if it is about one gang of a job with roles, and not about the whole job."""

    def __init_subclass__(cls, kind: str = "") -> None:
        cls.kind = kind or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        _KINDS[cls.kind] = cls

    def to_json(self) -> dict[str, Any]:
        fields = {name: records.dump(value) for name, value in vars(self).items()}
        if not self.gang:
            del fields["gang"]
        return {"time": self.time, "event": self.kind, **fields}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Event":
        if not isinstance(data.get("event"), str):
            raise TypeError("an event has no kind")
        return records.load_fields(_KINDS.get(data["event"], Event), data)


# Nodes.


@dataclass(frozen=True, kw_only=True)
class NodeJoined(Event):
    host: str
    node_rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class NodeLeft(Event):
    host: str
    how: str = ""


@dataclass(frozen=True, kw_only=True)
class Coordinator(Event):
    """Another node has taken over."""

    host: str


@dataclass(frozen=True, kw_only=True)
class Examined(Event):
    """Only in a job of `launch doctor`."""

    host: str
    findings: tuple[Finding, ...]


class Waiting(Event):
    """There are too few nodes for an attempt, or a gang waits for another to be ready."""


class Refused(Event):
    """A node was not let in."""


@dataclass(frozen=True, kw_only=True)
class AboutHealth(Event):
    """Its fields are those of a `BadNode`."""

    host: str
    reason: str = ""
    node: str = ""
    error: str = ""
    lasted: float = 0
    stands_by: bool = False

    @property
    def bad_node(self) -> BadNode:
        """Without its id, which means nothing to the nodes of a job that has been requeued."""
        return BadNode("", self.host, self.reason, self.error, self.lasted, self.stands_by)


class NodeBenched(AboutHealth):
    """It is left out on trial."""


class NodeCleared(AboutHealth):
    pass


class NodeExcluded(AboutHealth):
    pass


# Attempts.


@dataclass(frozen=True)
class Participant:
    id: str
    host: str
    processes: int


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(Event):
    attempt: int
    nodes: tuple[Participant, ...]
    """By node rank."""

    @classmethod
    def of(cls, layout: Layout, message: str | None = None) -> "AttemptStarted":
        nodes = tuple(Participant(node.id, node.host, node.processes) for node in layout.nodes)
        return cls(attempt=layout.attempt, nodes=nodes, message=message)

    @property
    def world_size(self) -> int:
        return sum(node.processes for node in self.nodes)

    def ranks(self) -> Iterator[tuple[int, int, int, Participant]]:
        """Each rank, with its local rank, its node rank and its node."""
        rank = 0
        for node_rank, node in enumerate(self.nodes):
            for local_rank in range(node.processes):
                yield rank, local_rank, node_rank, node
                rank += 1


@dataclass(frozen=True, kw_only=True)
class RanksStarted(Event):
    attempt: int
    host: str = ""
    pids: dict[str, int] = field(default_factory=dict)
    warm: bool = False
    preloaded: tuple[str, ...] = ()
    stopped: str | None = None
    """Why no more was preloaded."""
    late: str | None = None
    """Why the framework's late imports were not."""


@dataclass(frozen=True, kw_only=True)
class RanksReady(Event):
    attempt: int


@dataclass(frozen=True, kw_only=True)
class GangReady(Event):
    """Those that come `after` it may start."""

    attempt: int


@dataclass(frozen=True, kw_only=True)
class GangFailed(Event):
    """It will be restarted, and the rest of the job goes on."""

    attempt: int
    cause: Cause


@dataclass(frozen=True, kw_only=True)
class AttemptEnded(Event):
    """It has a message only if another attempt follows."""

    attempt: int
    cause: Cause | None = None
    stopped_at: float | None = None
    """When it stopped being of use."""
    stalled_for: float = 0


# Ranks.


@dataclass(frozen=True, kw_only=True)
class Stall(Event):
    cause: Cause | None = None
    seconds: float = 0


class StallEnded(Event):
    pass


@dataclass(frozen=True, kw_only=True)
class AboutPace(Event):
    """Its fields are those of a `Straggler`."""

    attempt: int
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    slowdown: float
    location: Location | None = None

    @property
    def straggler(self) -> Straggler:
        return Straggler(self.ranks, self.hosts, self.slowdown, self.location, self.gang)


@dataclass(frozen=True, kw_only=True)
class StragglerBegan(AboutPace, kind="straggler"):
    since: float


class StragglerEnded(AboutPace):
    pass


@dataclass(frozen=True, kw_only=True)
class Found(Event, kind="finding"):
    attempt: int
    finding: JobFinding


@dataclass(frozen=True, kw_only=True)
class FindingWithdrawn(Event):
    """What the job did later has disproved it."""

    attempt: int
    finding: JobFinding


@dataclass(frozen=True, kw_only=True)
class StepsTimed(Event):
    """At the end of an attempt that has made steps."""

    attempt: int
    step_time: StepTime


@dataclass(frozen=True, kw_only=True)
class Dumped(Event):
    id: str
    """That of the request."""
    attempt: int
    cause: Cause
    others: tuple[Cause, ...] = ()
    """With roles, `cause` is about the first gang, and these are about the rest."""


@dataclass(frozen=True, kw_only=True)
class Debugger(Event):
    rank: int
    state: str


# The run.


@dataclass(frozen=True, kw_only=True)
class Notice(Event):
    host: str | None = None


@dataclass(frozen=True, kw_only=True)
class Resting(Event):
    """Under job.watch, the program has ended, and the nodes are kept."""

    attempts: int
    cause: Cause | None = None
    sources: tuple[str, ...] = ()
    """The user's files that ranks have imported."""


class Rerunning(Event):
    pass


@dataclass(frozen=True, kw_only=True)
class Stopping(Event):
    reason: str = ""


class Resumed(Event):
    pass


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    state: str
    exit_code: int
    cause: Cause | None = None
    run_dir: str = ""
