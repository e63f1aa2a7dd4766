"""One gang of a job with roles, through the job's attempt."""

from dataclasses import dataclass

from launcher.control.gang.attempt import Attempt, CouldNotStart, Failed, Succeeded
from launcher.control.transitions import Table, checked
from launcher.diagnosis import roles
from launcher.model.evidence import Cause
from launcher.model.gangs import Gang, references
from launcher.model.ledger import History
from launcher.model.schema import Role


@dataclass
class Held:
    """Its nodes prepare for its ranks, which wait for the roles that it comes `after`."""

    has_said_so: bool = False


@dataclass
class Started:
    at: float
    """On the job's clock."""


@dataclass
class Ready:
    pass


@dataclass
class Finished:
    """It has succeeded."""


@dataclass
class Down:
    """It has failed, or is restarted with a gang that has."""

    restart_at: float | None = None
    """As `Moment.awake`. None until that has been decided."""


State = Held | Started | Ready | Finished | Down

MAY_FOLLOW: Table = {
    Held: (Started, Down),
    Started: (Ready, Finished, Down),  # one with no `ready` is so only by finishing
    Ready: (Finished, Down),
    Finished: (Down,),  # under restart.scope=role
    Down: (Down, Held),
}


@dataclass(frozen=True, eq=False)
class Failure:
    gang: "GangState"
    attempt: Attempt
    cause: Cause
    noticed_at: float
    """As `Moment.real`, as is `began_at`."""
    began_at: float
    is_an_echo: bool = False

    @classmethod
    def of(cls, gang: "GangState", cause: Cause, now: float) -> "Failure":
        evidence = gang.attempt.evidence or gang.attempt.final_evidence()
        began_at = roles.failed_at(cause, evidence) or now
        return cls(gang, gang.attempt, cause, now, began_at, roles.is_an_echo(cause, evidence))

    @property
    def order(self) -> tuple[bool, float]:
        """The least is the one to blame."""
        return self.is_an_echo, self.began_at


class GangState:
    def __init__(self, gang: Gang, role: Role, attempt: Attempt, is_needed: bool) -> None:
        """`is_needed`: some role comes after it."""
        self.must_get_ready = is_needed and role.ready.has_a_probe
        self.waits_through: list[str] = []
        """While a wait of its ranks is being followed: the gangs that only pass it on."""
        self.gang, self.name, self.role, self.attempt = gang, gang.name, role, attempt
        self.state: State = Held()
        self.history = History()
        self.has_been_ready = False
        self.end_is_told = False
        """That of its latest attempt."""

    def enter(self, state: State) -> None:
        self.state = checked(MAY_FOLLOW, self.state, state)
        self.has_been_ready |= isinstance(state, Ready)

    def begin_again(self, attempt: Attempt) -> None:
        self.enter(Held())
        self.attempt, self.end_is_told = attempt, False

    @property
    def is_up(self) -> bool:
        """Whether it has, or is about to have, ranks that are meant to be running."""
        return not isinstance(self.state, Finished | Down)

    @property
    def is_available(self) -> bool:
        """To the roles that come `after` it."""
        if isinstance(self.state, Finished):
            return self.attempt.is_over  # what it has left in the background may still be writing
        return isinstance(self.state, Ready)

    @property
    def is_coming_up(self) -> bool:
        """Whether it is meant to get ready while it runs, and never has."""
        return (self.role.service or self.role.ready.has_a_probe) and not self.has_been_ready

    def calls(self, other: "GangState") -> bool:
        """Whether it has been given that one's address."""
        targets = (each.partition(":")[2] for each in references(self.role.job))
        return any(target.partition(".")[0] == other.gang.role for target in targets)

    @property
    def has_done_its_part(self) -> bool:
        return not self.is_in_doubt if self.role.service else isinstance(self.state, Finished)

    def trouble(self) -> Cause | None:
        """Why its attempt has not done what it should, once that is known."""
        match self.attempt.outcome:
            case Failed(cause) | CouldNotStart(cause):
                return cause
            case Succeeded() if self.role.service and self.attempt.is_over:
                return roles.left_early(self.name, self.attempt.final_evidence())
            case Succeeded() if self.attempt.is_over and not self._has_done_enough:
                return roles.never_ready(
                    self.name, self.is_ready_when, self.attempt.final_evidence()
                )
        return None

    @property
    def _has_done_enough(self) -> bool:
        return self.attempt.is_ready or not self.must_get_ready

    @property
    def has_succeeded(self) -> bool:
        is_done = isinstance(self.attempt.outcome, Succeeded) and not self.role.service
        return is_done and self._has_done_enough

    @property
    def is_in_doubt(self) -> bool:
        """Whether it is about to have `trouble`."""
        attempt = self.attempt
        if attempt.outcome is None:
            return attempt.has_failed or bool(attempt.losses)
        return self.is_up and self.role.service

    @property
    def is_ready_when(self) -> str:
        """In words."""
        ready, parts = self.role.ready, []
        if ready.port:
            path = (ready.path or "").partition("?")[0]  # the rest may have a key
            what = f"answers a GET of {path}" if path else "takes connections"
            parts.append(f"its port {ready.port} {what}")
        if ready.log:
            parts.append(f"it has printed {ready.log!r}")
        if ready.command:
            parts.append("its ready.command succeeds")
        return " and ".join(parts) or f"it has {'started' if self.role.service else 'finished'}"
