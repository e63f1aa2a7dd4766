"""What a run's events add to its report: stragglers, nodes left out, and where the time went."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.model import records
from launcher.model.ledger import BadNode, Health
from launcher.model.live import Straggler
from launcher.model.report import Exclusion, Report

PHASES = ("queued", "starting", "running", "stalled", "stragglers", "restarting")
Event = dict[str, Any]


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
    excluded = [records.load(Exclusion, e) for e in events if e["event"] == "node_excluded"]
    return dataclasses.replace(
        report,
        stragglers=stragglers(events),
        excluded=tuple(dict.fromkeys(excluded)),
        time={phase: round(spent, 3) for phase, spent in seconds.items()},
    )


def stragglers(events: Iterable[Event]) -> tuple[Straggler, ...]:
    """The worst first. Ranks that were slow at one line several times are listed once."""
    found: dict[object, Straggler] = {}
    for event in events:
        if event["event"] in ("straggler", "straggler_ended"):
            each = records.load(Straggler, event)
            found[each.ranks, each.hosts, each.location] = each
    return tuple(sorted(found.values(), key=lambda each: -each.slowdown))


def current_stragglers(events: Iterable[Event]) -> tuple[Straggler, ...]:
    begun: dict[str, Event] = {}
    for event in events:
        if event["event"] == "straggler":
            begun[str(event["ranks"])] = event
        elif event["event"] == "straggler_ended":
            begun.pop(str(event["ranks"]), None)
        elif event["event"] == "attempt_started":
            begun.clear()
    return stragglers(begun.values())


def timeline(events: Sequence[Event], info: dict[str, Any]) -> list[Span]:
    """In order. There is a gap where the run had ended, and was resumed later."""
    events = [event for event in events if "time" in event]
    if not events:
        return []
    changes: list[tuple[float, str | None]] = []
    for moment, phase in _changes(events, info):  # nodes' clocks may differ
        changes.append((max(moment, changes[-1][0]) if changes else moment, phase))
    changes.append((max(events[-1]["time"], changes[-1][0]), None))
    slow = list(_slow_times(events))
    spans: list[Span] = []
    for (start, phase), (end, _) in itertools.pairwise(changes):
        if phase == "running":
            spans += _with_stragglers(start, end, slow)
        elif phase:
            spans.append(Span(phase, start, end))
    return [span for span in spans if span.end > span.start]


def _changes(events: Sequence[Event], info: dict[str, Any]) -> Iterator[tuple[float, str | None]]:
    """When each phase began. None stands for the time in which the run was over."""
    waiting = "queued" if info.get("queues") else "starting"
    phase: str | None = waiting
    yield info.get("created") or events[0]["time"], phase
    # A program that joins no group is taken to be running as soon as it has been started.
    joining = {event["attempt"] for event in events if event["event"] == "ranks_ready"}
    has_started = False
    for event in events:
        moment, before = event["time"], phase
        match event["event"]:
            case "node_joined" | "attempt_started" if phase in ("queued", None):
                phase = "restarting" if has_started else "starting"
            case "ranks_ready":
                phase = "running"
            case "ranks_started" if event["attempt"] not in joining:
                phase = "running"
            case "stall":
                moment, phase = moment - event.get("seconds", 0), "stalled"
            case "stall_ended":
                phase = "running"
            case "attempt_ended":
                moment = event.get("stopped_at") or moment
                if event.get("stalled_for") and phase != "stalled":
                    phase = "stalled"
                    yield moment - event["stalled_for"], phase
                before, has_started = phase, True
                if event.get("message"):  # which announces the next attempt
                    phase = "restarting"
            case "finished":
                phase = "queued" if event.get("state") == "requeued" else None
            case "resumed":
                phase, has_started = waiting, False
        if phase != before:
            yield moment, phase


def _slow_times(events: Iterable[Event]) -> Iterator[Span]:
    begun: dict[str, Event] = {}
    for event in events:
        if event["event"] == "straggler":
            begun[str(event["ranks"])] = event
        elif event["event"] == "straggler_ended" and str(event["ranks"]) in begun:
            since = begun.pop(str(event["ranks"]))["since"]
            yield Span("running", since, event["time"], 1 - 1 / event["slowdown"])
        elif event["event"] == "attempt_ended":  # under another coordinator
            while begun:
                first = begun.popitem()[1]
                yield Span("running", first["since"], event["time"], 1 - 1 / first["slowdown"])


def _with_stragglers(start: float, end: float, slow: list[Span]) -> Iterator[Span]:
    """Of stragglers that overlap, the job waits for the slowest."""
    during = [span for span in slow if span.start < end and span.end > start]
    cuts = {moment for span in during for moment in (span.start, span.end) if start < moment < end}
    for left, right in itertools.pairwise(sorted({start, end, *cuts})):
        losses = (span.lost for span in during if span.start < right and span.end > left)
        yield Span("running", left, right, max(losses, default=0))


def health(events: Iterable[Event]) -> Health:
    """For a job that has been requeued. Its nodes are known only by their hosts then."""
    left_out: dict[str, BadNode] = {}
    errors = []
    for event in events:
        if event["event"] in ("node_benched", "node_excluded"):
            left_out[event["host"]] = records.load(BadNode, event | {"node": ""})
        elif event["event"] == "node_cleared":
            left_out.pop(event["host"], None)
            errors.append(event["error"])
        elif event["event"] == "resumed":
            left_out, errors = {}, []
    gone = tuple(bad for bad in left_out.values() if not bad.stands_by)
    return Health(None, gone, tuple(errors))
