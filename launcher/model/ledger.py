"""The part of a job's state that every node holds, so that any of them can coordinate it next."""

import dataclasses

from launcher.model.evidence import Cause
from launcher.model.light import dataclass
from launcher.model.report import Report


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class Peer:
    """A node, as the others need to know it in order to find it."""

    id: str
    host: str
    address: Address
    at_endpoint: bool = False
    """Its address is store.endpoint."""
    seat: str = ""


Roster = tuple[Peer, ...]
"""The nodes that have a vote, in their line of succession. The first is the coordinator."""


@dataclass(frozen=True)
class History:
    """What the decision to restart depends on."""

    failures: int = 0
    """Those that count against restart.max."""
    early_failures: int = 0
    """How many attempts in a row have failed within their first minute."""
    error: str = ""
    repeats: int = 0
    """How many of those in a row failed with that `error`."""
    replaced: int = 0
    """How many lost nodes the backend was to replace."""


@dataclass(frozen=True)
class BadNode:
    node: str
    host: str
    reason: str
    """Follows "because"."""
    error: str = ""
    """What it crashed with, for as long as that may yet turn out to be the program's fault."""
    lasted: float = 0
    """How long it had run by then."""
    stands_by: bool = False
    """It stays in the job, in case there is no other node."""


@dataclass(frozen=True)
class Health:
    suspect: BadNode | None = None
    """The node that alone was blamed for the last crash."""
    left_out: tuple[BadNode, ...] = ()
    errors_of_the_program: tuple[str, ...] = ()
    """Those that have followed a rank to another node."""


@dataclasses.dataclass(frozen=True, order=True)
class Version:
    epoch: int = 0
    """Each coordinator has a higher one than the last."""
    revision: int = 0


@dataclass(frozen=True)
class Ledger:
    version: Version = Version()
    job: str = ""
    """The id of the node that started the job's first attempt."""
    run_id: str = ""
    coordinator: str = ""
    """The node that wrote this version."""
    rosters: tuple[Roster, ...] = ()
    """The one in force, then any that have been proposed. A majority is needed in each."""
    attempts: int = 0
    """How many attempts may have been started. No two have the same number."""
    running: bool = False
    """The last of those has no recorded end."""
    is_resting: bool = False
    """Under job.watch: the program has ended with `last_cause`, and has not been run again."""
    history: History = History()
    health: Health = Health()
    last_cause: Cause | None = None
    notes: tuple[str, ...] = ()
    report: Report | None = None
    """Once there is one, whoever coordinates the job ends it with this."""

    def revised(self, **changes: object) -> "Ledger":
        version = Version(self.version.epoch, self.version.revision + 1)
        return dataclasses.replace(self, version=version, **changes)  # type: ignore[arg-type]

    def committed(self) -> "Ledger":
        """With the latest roster in force."""
        return self.revised(rosters=self.rosters[-1:])
