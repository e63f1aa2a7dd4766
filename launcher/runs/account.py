"""What a run's events add to its report: stragglers, findings, nodes left out, and times."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.model import events as ev
from launcher.model.events import Event
from launcher.model.findings import JobFinding
from launcher.model.ledger import BadNode, Health
from launcher.model.live import Straggler
from launcher.model.report import Exclusion, Report

PHASES = ("queued", "starting", "running", "stalled", "stragglers", "restarting")


@dataclass(frozen=True)
class Span:
    """Times are by the wall clock."""

    phase: str
    start: float
    end: float
    lost: float = 0
    """The share of it that went to stragglers."""


def completed(report: Report, events: Sequence[Event], info: dict[str, Any]) -> Report:
    """`info` is the run's run.json."""
    seconds = dict.fromkeys(PHASES, 0.0)
    for span in timeline(events, info):
        seconds[span.phase] += (span.end - span.start) * (1 - span.lost)
        seconds["stragglers"] += (span.end - span.start) * span.lost
    excluded = [Exclusion(e.host, e.reason) for e in events if isinstance(e, ev.NodeExcluded)]
    excluded += report.excluded  # a node that joined later has not heard those events
    step_times = {e.gang: e.step_time for e in events if isinstance(e, ev.StepsTimed)}
    return dataclasses.replace(
        report,
        stragglers=stragglers(events),
        findings=findings(events),
        step_times=tuple(step_times.values()),
        excluded=tuple(dict.fromkeys(excluded)),
        time={phase: round(spent, 3) for phase, spent in seconds.items()},
    )


def findings(events: Iterable[Event]) -> tuple[JobFinding, ...]:
    """Each kind once for each gang, with those that make the training wrong first. A run that has
    been resumed may have other code, so earlier ones do not count."""
    found: dict[object, JobFinding] = {}
    for event in events:
        if isinstance(event, ev.Found):
            found[event.gang, event.finding.kind] = event.finding
        elif isinstance(event, ev.FindingWithdrawn):
            found.pop((event.gang, event.finding.kind), None)
        elif isinstance(event, ev.Resumed | ev.Rerunning):
            found.clear()
    return tuple(sorted(found.values(), key=lambda each: not each.is_wrong))


def stragglers(events: Iterable[Event]) -> tuple[Straggler, ...]:
    """The worst first. Ranks that were slow at one line several times are listed once."""
    found: dict[object, Straggler] = {}
    for event in events:
        if isinstance(event, ev.AboutPace):
            found[event.gang, event.ranks, event.hosts, event.location] = event.straggler
    return tuple(sorted(found.values(), key=lambda each: -each.slowdown))


def current_stragglers(events: Iterable[Event]) -> tuple[Straggler, ...]:
    begun: dict[object, Event] = {}
    for event in events:
        match event:
            case ev.StragglerBegan():
                begun[event.gang, event.ranks] = event
            case ev.StragglerEnded():
                begun.pop((event.gang, event.ranks), None)
            case ev.AttemptStarted() if not event.gang:
                begun.clear()
    return stragglers(begun.values())


def elapsed(events: Sequence[Event], until: float | None) -> float | None:
    """Since the first attempt started, without any time for which the run had ended. `until` is
    given if it has not ended."""
    if not any(isinstance(event, ev.AttemptStarted) for event in events):
        return None
    spans = timeline([*events, Event(time=until)] if until else events, {})
    return sum(span.end - span.start for span in spans) if spans else None


def timeline(events: Sequence[Event], info: dict[str, Any]) -> list[Span]:
    """In order. There is a gap where the run had ended, and was resumed later."""
    events = [event for event in events if event.time]
    if not events:
        return []
    changes: list[tuple[float, str | None]] = []
    latest = 0.0
    for moment, phase in (*_changes(events, info), (events[-1].time, None)):
        latest = max(latest, moment)  # nodes' clocks may differ
        changes.append((latest, phase))
    losses = _losses(events)
    spans: list[Span] = []
    for (start, phase), (end, _) in itertools.pairwise(changes):
        if phase == "running":
            spans += _with_stragglers(start, end, losses)
        elif phase:
            spans.append(Span(phase, start, end))
    return [span for span in spans if span.end > span.start]


def _changes(events: Sequence[Event], info: dict[str, Any]) -> Iterator[tuple[float, str | None]]:
    """When each phase began. None stands for the time in which the run was over."""
    waiting = "queued" if info.get("queues") else "starting"
    phase: str | None = waiting
    yield info.get("created") or events[0].time, phase
    # A program that joins no group is taken to be running as soon as it has been started.
    joining = {event.attempt for event in events if isinstance(event, ev.RanksReady)}
    has_started = False
    for event in events:
        moment, before = event.time, phase
        match event:
            case ev.NodeJoined() | ev.AttemptStarted() if phase in ("queued", None):
                phase = "restarting" if has_started else "starting"
            case ev.RanksReady() | ev.StallEnded():
                phase = "running"
            case ev.RanksStarted() if event.attempt not in joining:
                phase = "running"
            case ev.Stall():
                moment, phase = moment - event.seconds, "stalled"
            case ev.AttemptEnded() if not event.gang:
                moment = event.stopped_at or moment
                if event.stalled_for and phase != "stalled":
                    phase = "stalled"
                    yield moment - event.stalled_for, phase
                before, has_started = phase, True
                if event.message:  # which announces the next attempt
                    phase = "restarting"
            case ev.Finished():
                phase = "queued" if event.state == "requeued" else None
            case ev.Resting():
                phase = None
            case ev.Rerunning():
                phase, has_started = "starting", False
            case ev.Resumed():
                phase, has_started = waiting, False
        if phase != before:
            yield moment, phase


def _slow_times(events: Iterable[Event]) -> Iterator[Span]:
    begun: dict[object, ev.StragglerBegan] = {}
    for event in events:
        match event:
            case ev.StragglerBegan():
                begun[event.gang, event.ranks] = event
            case ev.StragglerEnded() if (event.gang, event.ranks) in begun:
                since = begun.pop((event.gang, event.ranks)).since
                yield Span("running", since, event.time, 1 - 1 / event.slowdown)
            case ev.AttemptEnded() if not event.gang:  # under another coordinator
                for first in begun.values():
                    yield Span("running", first.since, event.time, 1 - 1 / first.slowdown)
                begun.clear()


def _losses(events: Iterable[Event]) -> list[tuple[float, float]]:
    """Each moment at which the share that is lost to stragglers changed, with the new share. Of
    stragglers that overlap, the job waits for the slowest."""
    edges = []
    for span in _slow_times(events):
        if span.end > span.start:
            edges += [(span.start, True, span.lost), (span.end, False, span.lost)]
    current: list[float] = []
    found = {-float("inf"): 0.0}
    for moment, begins, lost in sorted(edges):
        if begins:
            current.append(lost)
        else:
            current.remove(lost)
        found[moment] = max(current, default=0)
    return list(found.items())


def _with_stragglers(start: float, end: float, losses: list[tuple[float, float]]) -> Iterator[Span]:
    index = bisect.bisect_right(losses, start, key=lambda change: change[0])
    while index < len(losses) and losses[index][0] < end:
        yield Span("running", start, losses[index][0], losses[index - 1][1])
        start, index = losses[index][0], index + 1
    yield Span("running", start, end, losses[index - 1][1])


def health(events: Iterable[Event]) -> Health:
    """For a job that has been requeued. Its nodes are known only by their hosts then."""
    left_out: dict[str, BadNode] = {}
    errors = []
    for event in events:
        match event:
            case ev.NodeBenched() | ev.NodeExcluded():
                left_out[event.host] = event.bad_node
            case ev.NodeCleared():
                left_out.pop(event.host, None)
                errors.append(event.error)
            case ev.Resumed():
                left_out, errors = {}, []
    gone = tuple(bad for bad in left_out.values() if not bad.stands_by)
    return Health(None, gone, tuple(errors))


def rest(events: Sequence[ev.Event]) -> str:
    """For a watched job that is between two runs, how it stands. Empty for any other."""
    for event in reversed(events):
        if isinstance(event, ev.Rerunning | ev.AttemptStarted | ev.Finished | ev.Resumed):
            break
        if isinstance(event, ev.Resting):
            ending = f"failed ({event.cause.kind})" if event.cause else "succeeded"
            return f"attempt {event.attempts - 1} {ending}, and it waits for a save"
    return ""
