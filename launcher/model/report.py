"""report.json: how a run ended."""

import signal
from collections.abc import Iterable
from dataclasses import field

from launcher.model.evidence import Cause, RankEvidence
from launcher.model.findings import JobFinding, StepTime
from launcher.model.gangs import role_and_replica
from launcher.model.light import dataclass
from launcher.model.live import Straggler
from launcher.model.plan import attempt_folder


@dataclass(frozen=True)
class RankResult:
    rank: int
    host: str = ""
    pid: int | None = None
    exit_code: int | None = None
    """As `subprocess` gives it: negative for a signal. None if it never ran, or was lost."""
    signal: str | None = None
    role: str | None = None
    replica: int | None = None
    logs: str = ""
    """With roles: its gang's folder in the run directory."""


@dataclass(frozen=True)
class Exclusion:
    """A node that the job has left out."""

    host: str
    reason: str

    def __str__(self) -> str:
        return f"{self.host}, because {self.reason}"


@dataclass(frozen=True)
class Report:
    state: str
    """succeeded, failed or cancelled; or requeued, which a later report replaces."""
    exit_code: int
    attempts: int = 0
    ranks: tuple[RankResult, ...] = ()
    cause: Cause | None = None
    notes: tuple[str, ...] = ()
    run_id: str = ""
    stragglers: tuple[Straggler, ...] = ()
    """The worst first."""
    excluded: tuple[Exclusion, ...] = ()
    time: dict[str, float] = field(default_factory=dict, hash=False)
    """The run's seconds, by what they went to: queued, starting, running, stalled, stragglers and
    restarting."""
    findings: tuple[JobFinding, ...] = ()
    step_times: tuple[StepTime, ...] = ()
    """Of each gang's last attempt that made steps."""

    @property
    def final(self) -> bool:
        return self.state != "requeued"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _result(rank: RankEvidence) -> RankResult:
    code = rank.exit_code
    name = signal_name(-code) if code and code < 0 else None
    if not rank.gang:
        return RankResult(rank.rank, rank.host, rank.pid, code, name)
    folder = attempt_folder(rank.attempt, rank.gang)
    return RankResult(
        rank.rank, rank.host, rank.pid, code, name, *role_and_replica(rank.gang), folder
    )


def make_report(
    cause: Cause | None,
    attempts: int,
    run_id: str,
    evidence: Iterable[RankEvidence] = (),
    notes: Iterable[str] = (),
) -> Report:
    """`evidence` is in the order of the ranks."""
    ranks = tuple(map(_result, evidence))
    state = "succeeded" if cause is None else "cancelled" if cause.kind == "cancelled" else "failed"
    code = cause.exit_code if cause else 0
    return Report(state, code, attempts, ranks, cause, tuple(notes), run_id)
