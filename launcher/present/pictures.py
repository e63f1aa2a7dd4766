"""The report page's pictures of each group's last collectives."""

import dataclasses
from typing import Any

from launcher.diagnosis import numbering, positions
from launcher.model.evidence import Operation, RankEvidence
from launcher.worker.ranges import named

_COLUMNS = 24


def _in_place_of_a_recording(
    rank: RankEvidence, on_devices: set[tuple[str, str]]
) -> list[Operation]:
    """Those of its calls from Python that are numbered as its peers' collectives are."""
    found = []
    for call in rank.calls:
        if call.is_counted_apart:
            continue
        if (
            call.group,
            call.members,
        ) in on_devices:  # where a call that has returned is only queued
            state = "unknown" if call.state == "done" else call.state
            call = dataclasses.replace(call, queued=True, state=state)
        found.append(call)
    return found


def draw(ranks: list[RankEvidence]) -> list[dict[str, Any]]:
    """For each process group, its last collectives across and its ranks down. Ranks with the same
    row share it, which is what keeps a thousand ranks readable."""
    groups: dict[positions.GroupKey, dict[int, dict[int, Operation]]] = {}
    on_devices = {(e.group, e.members) for r in ranks for e in positions.recorded(r) if e.queued}
    for rank in numbering.marked(ranks):
        for each in positions.recorded(rank) or _in_place_of_a_recording(rank, on_devices):
            if each.seq:
                seen = groups.setdefault(positions.key(each), {})
                seen.setdefault(rank.rank, {})[each.seq] = each
    pictures = []
    for (group, members, _), by_rank in groups.items():
        every = [each for made in by_rank.values() for each in made.values()]
        last = max(each.seq for each in every)
        # A host may have queued far more than fits, behind the one that matters.
        unfinished = [each for each in every if each.state not in ("done", "unknown")]
        last = min([last, *(each.seq + _COLUMNS // 2 for each in unfinished)])
        columns = range(max(1, last - _COLUMNS + 1), last + 1)
        rows: dict[tuple[tuple[str, str], ...], list[int]] = {}
        for number in sorted(positions.members(members) or by_rank):
            made = by_rank.get(number, {})
            blank = "unknown" if not made else "absent"
            cells = tuple(
                (made[seq].state, f"{made[seq].name} {made[seq].size}".strip())
                if seq in made
                else ("unknown" if made and seq < max(made) else blank, "")
                for seq in columns
            )
            rows.setdefault(cells, []).append(number)
        drawn = [{"label": named(who), "ranks": who, "cells": cells} for cells, who in rows.items()]
        title = f"Group {group}" if group else "Compiled programs"
        title += f" (ranks {members})" if members else ""
        pictures.append({"title": title, "columns": [*columns], "rows": drawn})
    return sorted(pictures, key=lambda picture: -len(picture["rows"]))
