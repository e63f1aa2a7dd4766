"""A report as one self-contained web page."""

import json
import os
from pathlib import Path
from typing import Any

from launcher.diagnosis import waits
from launcher.model import records
from launcher.model.evidence import Operation, RankEvidence
from launcher.model.report import Report
from launcher.runs.directory import STREAMS, RunDir, read_json
from launcher.runs.redact import Redactor
from launcher.worker.debug import swallow
from launcher.worker.ranges import named

_COLUMNS = 24


def _tail(path: Path, size: int) -> str:
    with swallow(OSError), path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        text = file.read(size).decode(errors="replace")
        return text.partition("\n")[2] or text if start else text
    return ""


def _pictures(ranks: list[RankEvidence]) -> list[dict[str, Any]]:
    """For each process group, its last collectives across and its ranks down. Ranks with the same
    row share it, which is what keeps a thousand ranks readable."""
    groups: dict[tuple[str, str], dict[int, dict[int, Operation]]] = {}
    for rank in ranks:
        for each in rank.operations or rank.calls:
            if each.seq:
                seen = groups.setdefault((each.group, each.members), {})
                seen.setdefault(rank.rank, {})[each.seq] = each
    pictures = []
    for (group, members), by_rank in groups.items():
        last = max(max(made) for made in by_rank.values())
        columns = range(max(1, last - _COLUMNS + 1), last + 1)
        rows: dict[tuple[tuple[str, str], ...], list[int]] = {}
        for number in sorted(waits.members(members) or by_rank):
            made = by_rank.get(number, {})
            blank = "unknown" if not made else "absent"
            cells = tuple(
                (made[seq].state, f"{made[seq].name} {made[seq].size}".strip())
                if seq in made
                else ("unknown" if made and seq < min(made) else blank, "")
                for seq in columns
            )
            rows.setdefault(cells, []).append(number)
        drawn = [{"label": named(who), "ranks": who, "cells": cells} for cells, who in rows.items()]
        pictures.append(
            {"title": f"Group {group} (ranks {members})", "columns": [*columns], "rows": drawn}
        )
    return sorted(pictures, key=lambda picture: -len(picture["rows"]))


def build(run: RunDir, report: Report) -> str:
    attempt = max(report.attempts - 1, 0)
    stored = read_json(run.attempt(attempt) / "evidence.json") or {"ranks": []}
    culprits = set(report.cause.ranks[:16] if report.cause else ())
    usual = max(256, min(8192, 2_000_000 // (len(report.ranks) or 1)))
    logs = {
        rank.rank: {
            name: _tail(
                run.log(attempt, rank.rank, stream), 16384 if rank.rank in culprits else usual
            )
            for stream, name in STREAMS.items()
        }
        for rank in report.ranks
    }
    data = records.dump(report) | {
        "pictures": _pictures([records.load(RankEvidence, rank) for rank in stored["ranks"]]),
        "logs": Redactor()(logs),
    }
    for group in (*data["cause"]["waiting"], *data["cause"]["stacks"]) if report.cause else ():
        group["label"] = named(group["ranks"])
    # With every < escaped, no text can end the script element that holds it.
    payload = json.dumps(data).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text().replace("/*DATA*/", payload, 1)
