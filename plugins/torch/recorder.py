"""Boil a flight-recorder trace down to its latest operations. Also runs inside ranks."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

WINDOW = 32
# Collectives in which every member has to pass the same amount of data.
_SAME_SIZE = {
    "all_reduce",
    "allreduce",
    "broadcast",
    "reduce",
    "_all_gather_base",
    "_reduce_scatter_base",
    "all_gather",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Byte": "uint8",
}
_LIBRARY = re.compile(r"^<|-packages/|/lib(64)?/python\d|/plugins/torch/")


def ranks_of(trace: Mapping[str, Any]) -> dict[str, list[int]]:
    found = {}
    for name, group in (trace.get("pg_config") or {}).items():
        ranks = group.get("ranks") or []
        found[str(group.get("name") or name)] = (
            json.loads(ranks) if isinstance(ranks, str) else ranks
        )
    return found


def user_frames(entry: Mapping[str, Any]) -> list[tuple[str, int, str]]:
    """Innermost first. Only pickled dumps have any."""
    frames = [(f["filename"], f["line"], f["name"]) for f in entry.get("frames") or ()]
    return [frame for frame in frames if not _LIBRARY.search(frame[0]) and frame[0].endswith(".py")]


def _size(name: str, entry: Mapping[str, Any]) -> str:
    sizes, dtypes = entry.get("input_sizes"), entry.get("input_dtypes")
    if name not in _SAME_SIZE or not sizes or not dtypes:
        return ""
    count = sum(math.prod(map(int, shape[:32])) for shape in sizes)
    return f"{count} x {_DTYPES.get(dtypes[0], str(dtypes[0]).lower())}"


def operations(
    entries: list[Any], groups: Mapping[str, tuple[list[int], str]]
) -> list[dict[str, Any]]:
    """The last few of each group, oldest first. `groups` has their ranks, as a list and as text."""
    kept: list[dict[str, Any]] = []
    counts: dict[str, int] = {}
    passed: set[str] = set()  # groups in which a later collective has completed
    for entry in reversed(entries):
        group = entry["process_group"][0]
        if counts.get(group, 0) >= WINDOW:
            continue
        backend, _, name = (entry.get("profiling_name") or "").rpartition(":")
        name, _, route = name.partition(" ")
        direct = entry.get("is_p2p") or name in ("send", "recv")
        if backend == "gloo":  # which never moves `state` on
            done = entry.get("retired")
        else:
            done = entry.get("state") == "completed" or (group in passed and not direct)
            passed.update([group] if done and not direct else [])
        ranks, members = groups.get(group, ([], ""))
        peer = None
        if direct and done:
            continue
        if direct and (ends := re.findall(r"\d+", route)):
            peer = ranks[int(ends[-1])] if int(ends[-1]) < len(ranks) else int(ends[-1])
        counts[group] = counts.get(group, 0) + 1
        site = user_frames(entry)[:1] if not done or counts[group] <= 2 else None
        kept.append(
            {
                "name": name,
                "group": str(group),
                "members": members,
                "seq": 0 if direct else int(entry.get("collective_seq_id", entry.get("seq_id", 0))),
                "state": "done" if done else "pending",
                "size": _size(name, entry),
                "peer": peer,
                "site": f"{site[0][0]}:{int(site[0][1])}" if site else "",
            }
        )
    return kept[::-1]
