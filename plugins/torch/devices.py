"""Runs inside ranks: for how much of each step a device was waiting, by its flight recorder.

A host that runs ahead never waits in a collective, so samples of it cannot tell. If the recorder
times collectives, the rank that they take least time on is the last to arrive, whether its host or
its device is slow. If not, only a host that queues them late can be seen.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from .recorder import Entry

_MOST_HELD = 1000


def are_timed(entries: Sequence[Entry]) -> bool:
    return any(entry.get("duration_ms") is not None for entry in entries)


def _waits(entries: Sequence[Entry], offset: float) -> list[tuple[float, float]]:
    """In order, and without overlaps."""
    spans, is_timed = [], are_timed(entries)
    for entry in entries:
        queued, seen = entry["time_created_ns"] / 1e9, _completed_at(entry)
        if seen and not is_timed:
            spans.append((queued + offset, seen + offset))
        elif seen and entry.get("duration_ms"):
            spans.append((seen + offset - entry["duration_ms"] / 1e3, seen + offset))
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if not merged or start >= merged[-1][1]:
            merged.append((start, end))
        elif is_timed:  # the watchdog looks ten times a second, and sees many complete at once
            merged[-1] = merged[-1][0], merged[-1][1] + end - start
        else:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
    return merged


def _completed_at(entry: Entry) -> float:
    return float(entry.get("time_discovered_completed_ns") or 0) / 1e9


def settle(
    steps: list[dict[str, Any]], entries: Sequence[Entry], offset: float
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The steps that the entries cover, with their `busy`, and those that it is too early for.

    `offset` turns the recorder's wall clock into that of the steps.
    """
    waits = _waits(entries, offset)
    if not waits:
        return [], steps[-_MOST_HELD:]
    first, last = entries[0]["time_created_ns"] / 1e9 + offset, waits[-1][1]
    ends, settled = [end for _, end in waits], []
    for step in (step for step in steps if first <= step["start"] and step["end"] <= last):
        waited = 0.0
        for index in range(bisect.bisect(ends, step["start"]), len(waits)):
            start, end = waits[index]
            if start >= step["end"]:
                break
            waited += min(end, step["end"]) - max(start, step["start"])
        settled.append({**step, "busy": 1 - waited / (step["end"] - step["start"])})
    return settled, [step for step in steps if step["end"] > last][-_MOST_HELD:]
