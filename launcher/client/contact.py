"""A client's dealings with one node that has a route, across any number of links to it."""

import enum
from dataclasses import dataclass, field

from launcher.client.carriers import Carriers
from launcher.client.memory import NodeMemory
from launcher.client.state import Condition, NodeFacts
from launcher.model import protocol as p
from launcher.model.job import Route
from launcher.transport.link import Link

_SILENT_AFTER = 20
_LONGEST_PAUSE = 10
_ENOUGH_TRIES, _LONG_ENOUGH = 5, 17
"""Before a command goes on without the node. ssh takes 15 s to give a host up."""


class Phase(enum.Enum):
    CLOSED = "there is no link"
    OPENING = "nothing has come over the link yet"
    SETTING_UP = "the node runs its setup lines, which may take any time"
    GREETED = "its relay has been told which run we want"
    STAGING = "it is being given the job, which may take any time"
    READY = "it has the job, and waits to be told to start"
    FOLLOWING = "it sends what happens, and takes requests"
    ENDING = "it has sent everything, and we have yet to write the last of that down"


@dataclass(eq=False)
class Contact:
    route: Route
    memory: NodeMemory
    link: Link | None = None
    phase: Phase = Phase.CLOSED
    condition: Condition | None = None
    """None while it cannot be reached."""
    trouble: str = ""
    failures: int = 0
    """Since it last told us its condition."""
    times_found_empty: int = 0
    is_hopeless: bool = False
    is_missed: bool = False
    """The user has been told that it cannot be reached."""
    retry_at: float = 0
    heard_at: float = 0
    """When its link was opened, or last brought anything."""
    unheard_since: float | None = None
    was_opened_during_the_start: bool = False
    events_heard: int = 0
    """The offset up to which it has sent its events."""
    latest_event: float = 0
    offer: p.Ready = field(default_factory=p.Ready)

    @property
    def facts(self) -> NodeFacts:
        if self.memory.is_collected:
            return NodeFacts(self.route.name, p.Over(problem=self.memory.problem))
        return NodeFacts(self.route.name, self.condition, self.trouble)

    @property
    def holds_nothing(self) -> bool:
        """Whether it is known that it has nothing which we lack."""
        has_never_run = isinstance(self.condition, p.Vacant | p.Preparing)
        return self.memory.is_collected or has_never_run

    def is_out_of_reach(self, now: float) -> bool:
        """Whether it has been tried for long enough. We still keep trying."""
        if self.condition is not None or self.memory.is_collected:
            return False
        is_long = self.unheard_since is not None and now - self.unheard_since > _LONG_ENOUGH
        return self.is_hopeless or self.failures >= _ENOUGH_TRIES or is_long

    def has_gone_silent(self, now: float) -> bool:
        may_be_quiet = self.phase in (Phase.CLOSED, Phase.SETTING_UP, Phase.STAGING, Phase.ENDING)
        return not may_be_quiet and now - self.heard_at > _SILENT_AFTER

    def send(self, message: p.ToNode) -> None:
        if self.link:
            self.link.send(message)

    def connect(self, carriers: Carriers, now: float) -> None:
        try:
            self.link = carriers.connect(self.route)
        except OSError as error:
            return self.failed(f"{self.route.command[0]}: {error.strerror}", now)
        self.phase, self.heard_at = Phase.OPENING, now

    def told(self, condition: Condition) -> None:
        self.condition, self.trouble, self.times_found_empty = condition, "", 0
        self.failures, self.is_hopeless, self.unheard_since = 0, False, None

    def close(self, retry_at: float = 0) -> None:
        if self.link:
            self.link.close()
        self.link, self.phase, self.retry_at = None, Phase.CLOSED, retry_at

    def failed(self, trouble: str, now: float, is_lasting: bool = False) -> None:
        self.condition, self.trouble, self.is_hopeless = None, trouble, is_lasting
        self.failures += 1
        if self.unheard_since is None:
            self.unheard_since = now
        pause = _LONGEST_PAUSE if is_lasting else 0.1 * 2 ** min(self.failures, 10)
        self.close(now + min(pause, _LONGEST_PAUSE))

    def dismiss(self, problem: str) -> None:
        """For a node that was never told to start, and so has nothing."""
        self.close()
        self.memory.is_collected, self.memory.problem = True, problem
