"""Runs inside ranks: how a rank on a device has spent each step, by its flight recorder.

A host that runs ahead never waits in a collective, so samples of it cannot tell. If the recorder
times collectives, the rank that they take least time on is the last to arrive, whether its host or
its device is slow. If not, only a host that queues them late can be seen:

- Older NCCL notes within a tenth of a second that a collective has completed. So a rank counts as
  waiting from when it queues one until then.
- nccl2 notes that only when the next is queued, or after up to a second. So the rank tells when it
  queued some of them, and diagnosis/arrivals.py compares that with its peers.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from . import recorder
from .recorder import Entry

_GAPS_A_STEP = 3
_TO_NOTICE = 0.02
"""The seconds that nccl2 may take, when it is given a collective, to note that others are over."""

Steps = list[dict[str, Any]]


def are_timed(entries: Sequence[Entry]) -> bool:
    return any(entry.get("duration_ms") is not None for entry in entries)


def settle(steps: Steps, entries: Sequence[Entry], offset: float) -> tuple[Steps, Steps]:
    """The steps that the entries cover, with their `busy` or their `gaps`, and those that it is too
    early for. `offset` turns the recorder's wall clock into that of the steps."""
    completed = [_completed_at(entry) for entry in entries if _completed_at(entry)]
    if not completed:
        return [], [
            step for step in steps if not entries or step["end"] > _at(entries[-1]) + offset
        ]
    first, last = _at(entries[0]) + offset, max(completed) + offset
    covered = [step for step in steps if first <= step["start"] and step["end"] <= last]
    if recorder.is_by_the_hook(entries[0]) and not are_timed(entries):
        settled = _with_gaps(covered, entries, offset)
    else:
        settled = _with_busy(covered, _waits(entries, offset))
    return settled, [step for step in steps if step["end"] > last]


def why_of_no_use(entries: Sequence[Entry]) -> str | None:
    """For entries that have settled no step, time after time."""
    backend = str(entries[0].get("profiling_name")).partition(":")[0]
    followed = [entry for entry in entries if not recorder.is_unfollowed(entry)]
    if recorder.is_by_the_hook(entries[0]) and all(map(recorder.is_direct, entries[-8:])):
        return f"the ranks only send and receive, and {backend} does not record how long they wait"
    if not followed:
        return f"{backend} does not record when a collective has completed"
    if entries[0]["record_id"] > 0:
        return (
            f"a step makes more collectives than the {len(entries)} that the flight recorder "
            "holds. Raise flight_recorder.size"
        )
    return None


def _at(entry: Entry) -> float:
    return float(entry["time_created_ns"]) / 1e9


def _completed_at(entry: Entry) -> float:
    return float(entry.get("time_discovered_completed_ns") or 0) / 1e9


def _waits(entries: Sequence[Entry], offset: float) -> list[tuple[float, float]]:
    """In order, and without overlaps."""
    spans, is_timed = [], are_timed(entries)
    for entry in entries:
        queued, seen = _at(entry), _completed_at(entry)
        if seen and not is_timed:
            spans.append((queued + offset, seen + offset))
        elif seen and entry.get("duration_ms"):
            # The hook may hear of the end a second late, so its time places the wait worse.
            began = queued if recorder.is_by_the_hook(entry) else seen - entry["duration_ms"] / 1e3
            spans.append((began + offset, began + offset + entry["duration_ms"] / 1e3))
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if not merged or start >= merged[-1][1]:
            merged.append((start, end))
        elif is_timed:  # the watchdog sees many complete at once, which ran one after another
            merged[-1] = merged[-1][0], merged[-1][1] + end - start
        else:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
    return merged


def _with_busy(steps: Steps, waits: list[tuple[float, float]]) -> Steps:
    ends, settled = [end for _, end in waits], []
    for step in steps:
        waited = 0.0
        for index in range(bisect.bisect(ends, step["start"]), len(waits)):
            start, end = waits[index]
            if start >= step["end"]:
                break
            waited += min(end, step["end"]) - max(start, step["start"])
        settled.append({**step, "busy": 1 - waited / (step["end"] - step["start"])})
    return settled


def _with_gaps(steps: Steps, entries: Sequence[Entry], offset: float) -> Steps:
    """Each step's longest gaps between two collectives, as the fields of a Gap."""
    collectives = [entry for entry in entries if not recorder.is_direct(entry)]
    times = [_at(entry) + offset for entry in collectives]
    was_idle = []
    latest: dict[str, Entry] = {}
    for entry in collectives:
        earlier = latest.get(recorder.group_of(entry), {})
        was_idle.append(0 < _completed_at(earlier) <= _at(entry) + _TO_NOTICE)
        latest[recorder.group_of(entry)] = entry

    def queued(index: int) -> dict[str, Any]:
        entry = collectives[index]
        group, seq = recorder.group_of(entry), recorder.collective_number(entry)
        return {"group": group, "seq": seq, "time": times[index]}

    settled = []
    for step in steps:
        first, end = (bisect.bisect(times, step[edge]) for edge in ("start", "end"))
        longest = sorted(range(max(first, 1), end), key=lambda at: times[at - 1] - times[at])
        gaps = [
            {"before": queued(at - 1), "after": queued(at), "was_idle": was_idle[at]}
            for at in sorted(longest[:_GAPS_A_STEP])
        ]
        if gaps:
            settled.append({**step, "gaps": gaps})
    return settled
