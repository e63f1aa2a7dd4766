"""The states of a node, by its tie to a coordinator."""

from dataclasses import dataclass

from launcher.control.effects import Connection, EndedAlone, JobEnded, Moment
from launcher.control.transitions import Table
from launcher.model.ledger import Peer


@dataclass
class Joining:
    connection: Connection
    since: Moment


@dataclass
class Following:
    """The coordinator may be the one inside this node."""

    connection: Connection
    coordinator: Peer
    confirmed: Moment
    """When we sent the last message that we know it to have received."""
    heard: Moment


@dataclass
class CutOff:
    """We have lost the coordinator. Until `free_at`, it may still be counting on our vote."""

    coordinator: Peer | None = None
    """None if it has released us."""
    free_at: float = 0
    surely_current_until: float = 0
    """If it is found dead before this `Moment.real`, it has done nothing behind our back."""


@dataclass
class Ending:
    """The last effect waits for our ranks to end."""

    effect: JobEnded | EndedAlone


@dataclass
class Ended:
    pass


State = Joining | Following | CutOff | Ending | Ended

MAY_FOLLOW: Table = {
    Joining: (Following, CutOff, Ending, Joining),  # a founder joins the coordinator inside it
    Following: (CutOff, Ending),
    CutOff: (Joining, Ending, CutOff),  # it is released early if it finds its coordinator dead
    Ending: (Ended,),
    Ended: (),
}
