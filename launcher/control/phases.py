"""The phases of a coordinator, in the order in which it goes through them."""

from dataclasses import dataclass

from launcher.control.cluster.gathering import Gathering
from launcher.control.gang.attempt import Attempt
from launcher.model.evidence import Cause


@dataclass
class Electing:
    """It does not speak for the job until a majority has accepted its epoch."""


@dataclass
class TakingOver:
    """It is elected, and waits for the other voters, so as to blame none that is only late."""

    awaited: set[str]


@dataclass
class Starting:
    """The nodes are accepting the ledger that gives the attempt its number."""

    gathering: Gathering


@dataclass
class Running:
    attempt: Attempt


@dataclass
class Concluding:
    """The nodes are accepting the ledger that has the report."""

    cause: Cause | None
    requeue: bool = False
    proposed: bool = False


@dataclass
class Closing:
    """The others have the report. Hanging up before they do could reset it away."""

    deadline: float


@dataclass
class Deposed:
    """Its node has to find another coordinator, or to leave."""

    why: str | None


Phase = Electing | TakingOver | Gathering | Starting | Running | Concluding | Closing | Deposed
