"""The phases of a coordinator."""

from dataclasses import dataclass

from launcher.control.transitions import Table
from launcher.model.evidence import Cause


@dataclass
class Electing:
    """It does not speak for the job until a majority has accepted its epoch."""


@dataclass
class TakingOver:
    """It is elected, and waits for the other voters, so as to blame none that is only late."""

    awaited: set[str]


@dataclass
class Leading:
    """The job goes through its own stages, until it has ended or needs another coordinator."""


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


Phase = Electing | TakingOver | Leading | Concluding | Closing | Deposed

# A coordinator is deposed as soon as it has lost its majority, unless the report is out already.
MAY_FOLLOW: Table = {
    Electing: (Leading, TakingOver),  # as it founds the job, or finds one
    TakingOver: (Leading, Concluding, Deposed),  # the ledger may have a report
    Leading: (Concluding, Deposed),
    Concluding: (Closing, Deposed),
    Closing: (),
    Deposed: (),
}
