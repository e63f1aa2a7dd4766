"""A run's state, as a pure function of what has been heard of it.

A run has ended only if a node has reported that, or if its nodes and its scheduler show between
them that no process of it is left or can still come. Short of proof, it is `unknown`.
"""

import dataclasses
import signal
from collections import defaultdict
from collections.abc import Iterable

from launcher.diagnosis.quiet import circumstance
from launcher.model import protocol as p
from launcher.model.job import Status
from launcher.model.light import dataclass
from launcher.model.report import Report, make_report
from launcher.runs.presence import Life

Condition = p.Vacant | p.Preparing | p.Alive | p.Silent | p.Over
GOING_ON = ("pending", "running", "unknown")
DIED = "the launcher died before it could write a report"


@dataclass(frozen=True)
class State:
    name: str
    """pending, running or unknown; a report's state; or died."""
    detail: str = ""
    report: Report | None = None
    """Given if it has ended. It may be one that no node has written, but follows from the facts."""

    @property
    def has_ended(self) -> bool:
        return self.name not in GOING_ON

    @classmethod
    def ended(cls, report: Report) -> "State":
        return cls(report.state, report.cause.summary if report.cause else "", report)


@dataclass(frozen=True)
class NodeFacts:
    name: str
    """Empty for all the nodes that share the run directory."""
    condition: Condition | None = None
    """None if it cannot be reached."""
    trouble: str = ""
    """Why not."""


@dataclass(frozen=True)
class Facts:
    report: Report | None = None
    """The final one that the run directory has."""
    nodes: tuple[NodeFacts, ...] = ()
    best_ending: p.Over | None = None
    """Of those that nodes have given."""
    scheduler: Status | None = None
    """Given if it is up to a scheduler, and not to a client, to start the nodes."""
    label: str = ""
    has_routes: bool = False
    starter: Life = Life("absent")
    """That of the command which submits it. It leaves when it has handed the job over."""
    is_being_fetched: bool = False
    cancel: p.Cancel | None = None
    """The one that stands."""
    run_id: str = ""
    attempts: int = 0


def better(one: p.Over | None, other: p.Over) -> p.Over | None:
    """The job's report beats a node's own account, and the coordinator's lists the ranks."""

    def weight(ending: p.Over | None) -> tuple[bool, ...]:
        if not (ending and ending.report):
            return ()
        return ending.report.final, not ending.is_its_own, bool(ending.report.ranks)

    return other if weight(other) > weight(one) else one


def is_the_jobs(ending: p.Over | None) -> bool:
    return bool(ending and ending.report and ending.report.final and not ending.is_its_own)


def state_of(facts: Facts) -> State:
    if facts.report:
        return State.ended(facts.report)
    if facts.best_ending and facts.best_ending.report and is_the_jobs(facts.best_ending):
        if facts.is_being_fetched:
            return State("running", f"{facts.label} has ended, and its logs are being fetched")
        return State.ended(facts.best_ending.report)
    scheduler = facts.scheduler
    has_left_its_scheduler = scheduler is not None and scheduler.state == "ended"
    for node in facts.nodes:
        # A sign of life on a shared disk outlasts the node that gave it.
        if isinstance(node.condition, p.Alive):
            if node.condition.seen_at is None or not has_left_its_scheduler:
                return State("running", facts.label)
    if scheduler and scheduler.state == "pending":
        return State("pending", ": ".join(filter(None, [facts.label, scheduler.reason])))
    is_preparing = any(isinstance(node.condition, p.Preparing) for node in facts.nodes)
    if facts.starter.is_at_work or is_preparing:
        return State("pending", f"{facts.label or 'it'} is being started")
    if unreached := [node for node in facts.nodes if node.condition is None]:
        return State("unknown", f"cannot reach {troubles(unreached)}")
    if scheduler and scheduler.state == "running":
        return State("running", facts.label)
    if scheduler and scheduler.state == "unknown":
        return State("unknown", scheduler.reason or f"{facts.label} cannot be asked")
    if not scheduler and any(isinstance(node.condition, p.Silent) for node in facts.nodes):
        return State("unknown", "it ran on another machine, which has gone silent")
    if facts.starter.may_be_at_work:
        return State("unknown", "it was being started on another machine, which has gone silent")
    return _without_the_jobs_report(facts)


def _without_the_jobs_report(facts: Facts) -> State:
    """For a job of which nothing is left."""
    status = facts.scheduler or Status("ended")
    last = facts.best_ending.report if facts.best_ending else None
    if last and last.final and not status.reason:
        return State.ended(last)
    if last and not last.final and last.excluded and status.kind == "start_failed":
        note = "not restarted: the scheduler has too few other nodes"
        return State.ended(dataclasses.replace(last, state="failed", notes=(*last.notes, note)))
    if status.kind == "succeeded":
        notes = filter(None, [status.reason])
        return State.ended(make_report(None, facts.attempts, facts.run_id, notes=notes))
    never_ran = all(isinstance(node.condition, p.Vacant) for node in facts.nodes)
    if facts.cancel and (status.kind == "cancelled" or never_ran):
        return State.ended(cancelled(facts, facts.cancel))
    if facts.starter.state == "dead" and never_ran and not facts.attempts:
        cause = circumstance("start_failed", "`launch` was killed while it started the job", "", 1)
        return State("died", cause.summary, make_report(cause, 0, facts.run_id))
    problems = []
    if facts.has_routes:
        for node in facts.nodes:
            if isinstance(node.condition, p.Vacant):
                problems.append(NodeFacts(node.name, None, "it does not have the job"))
            elif isinstance(node.condition, p.Over) and node.condition.problem:
                problems.append(NodeFacts(node.name, None, node.condition.problem))
    summary = status.reason or troubles(problems) or DIED
    advice = "" if status.kind == "cancelled" else "The logs hold what the ranks had written."
    code = {"cancelled": 143, "timeout": 124}.get(status.kind, 1)
    if status.kind == "start_failed" and facts.has_routes:
        advice, code = "", 2
    cause = circumstance(status.kind, summary, advice, code)
    state = State.ended(make_report(cause, facts.attempts, facts.run_id))
    return state if facts.scheduler else dataclasses.replace(state, name="died")


def cancelled(facts: Facts, cancel: p.Cancel, how: str = "") -> Report:
    number = cancel.signal or signal.SIGTERM
    by = signal.Signals(number).name if cancel.signal else "`launch cancel`"
    cause = circumstance("cancelled", how or f"cancelled by {by}", "", 128 + number)
    return make_report(cause, facts.attempts, facts.run_id)


def troubles(nodes: Iterable[NodeFacts]) -> str:
    """Nodes with the same trouble are named together."""
    names: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        names[node.trouble or "it has not answered"].append(node.name)
    parts = []
    for trouble, each in names.items():
        more = f" and {len(each) - 8} more" if each[8:] else ""
        parts.append(f"{', '.join(each[:8])}{more}: {trouble.rstrip('.')}.")
    return " ".join(parts)
