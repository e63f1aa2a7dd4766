"""The stages of a job under one coordinator."""

from dataclasses import dataclass

from launcher.control.cluster.gathering import Gathering
from launcher.control.cluster.phases import Concluding, Deposed
from launcher.control.gang.attempt import Attempt
from launcher.control.gang.ensemble import Ensemble
from launcher.control.rest import Resting
from launcher.control.transitions import Table

JobsAttempt = Attempt | Ensemble
"""That of its one gang, or that which holds those of its roles."""


@dataclass
class Idle:
    """Its coordinator does not lead it yet."""


@dataclass
class Starting:
    """The nodes are accepting the ledger that gives the attempt its number."""

    gathering: Gathering


@dataclass
class Running:
    attempt: JobsAttempt


@dataclass
class Over:
    """For this coordinator, which goes on to `phase`."""

    phase: Concluding | Deposed


Stage = Idle | Gathering | Starting | Running | Resting | Over

MAY_FOLLOW: Table = {
    Idle: (Gathering, Over),  # an attempt that failed with the last coordinator may be the last
    Gathering: (Starting, Over),
    Starting: (Running, Gathering),  # if a node has come or gone meanwhile
    Running: (Gathering, Resting, Over),
    Resting: (Gathering, Over),
    Over: (),
}
