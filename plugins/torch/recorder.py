"""Boil a flight-recorder trace down to the operations that place a rank. Also runs inside ranks."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

WINDOW = 32
"""How many of a group's newest finished operations are kept, and of its oldest unfinished ones."""

# Collectives in which every member has to pass the same amount of data.
_SAME_SIZE = {
    "all_reduce", "allreduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base",
    "all_gather",
}  # fmt: skip
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Byte": "uint8"}
_STATES = {"completed": "done", "issued": "issued"}
_LIBRARY = re.compile(r"^<|-packages/|/lib(64)?/python\d|/plugins/torch/")
_HCCL_PREFIX = "group_name_"
ON_THE_HOST = frozenset(["gloo", "mpi"])
"""Backends whose calls wait. The others queue work on a device, and return."""
WITH_EVENTS = ("nccl", "hccl", "xccl")
"""Backends that have a recorder of their own, which asks the device how far it has come."""

Entry = Mapping[str, Any]


def group_of(entry: Entry) -> str:
    return str(entry["process_group"][0]).removeprefix(_HCCL_PREFIX)


def ranks_of(trace: Mapping[str, Any]) -> dict[str, list[int]]:
    found = {}
    for key, group in (trace.get("pg_config") or {}).items():
        name, ranks = str(group.get("name") or key), group.get("ranks") or []
        found[name.removeprefix(_HCCL_PREFIX)] = (
            json.loads(ranks) if isinstance(ranks, str) else ranks
        )
    return found


def user_frames(entry: Entry) -> list[tuple[str, int, str]]:
    """Innermost first. Only pickled dumps have any."""
    frames = [(f["filename"], f["line"], f["name"]) for f in entry.get("frames") or ()]
    return [frame for frame in frames if not _LIBRARY.search(frame[0]) and frame[0].endswith(".py")]


@functools.lru_cache(maxsize=1024)
def _title(text: str) -> tuple[str, str, str]:
    """The library, the call and the route in a text such as "nccl:send 0->1"."""
    library, _, call = text.rpartition(":")
    name, _, route = call.partition(" ")
    return library, name, route


def _library(entry: Entry) -> str:
    """Empty for HCCL."""
    return _title(entry.get("profiling_name") or "")[0]


def is_gloo(entry: Entry) -> bool:
    return _library(entry) == "gloo"


def is_queued(entry: Entry) -> bool:
    return _library(entry) not in ON_THE_HOST


def has_events(entry: Entry) -> bool:
    return _library(entry) in ("", *WITH_EVENTS)


def is_by_the_hook(entry: Entry) -> bool:
    """Whether torch's FlightRecorderHook wrote it, for a backend other than gloo, such as nccl2."""
    return not (has_events(entry) or is_gloo(entry))


def is_unfollowed(entry: Entry) -> bool:
    """The hook retires an entry at once if the backend will never tell it of the end."""
    return is_by_the_hook(entry) and bool(entry.get("retired")) and entry["state"] != "completed"


def collective_number(entry: Entry) -> int:
    return int(entry.get("collective_seq_id", entry.get("seq_id", 0)))


def numbers(entry: Entry) -> tuple[int, int]:
    """The members of a batch have these in common with the entry that closes it."""
    return collective_number(entry), int(entry.get("p2p_seq_id", 0))


def is_direct(entry: Entry) -> bool:
    name = _title(entry.get("profiling_name") or "")[1]
    return bool(entry.get("is_p2p")) or name in ("send", "recv", "recvAnySource")


def closes_a_batch(entry: Entry) -> bool:
    is_coalesced = str(entry.get("profiling_name")).endswith("coalesced")
    return is_coalesced and not entry.get("input_sizes") and not is_by_the_hook(entry)


class _Step:
    """An entry, with the state that it really has."""

    __slots__ = ("entry", "index", "is_direct", "state")

    def __init__(self, index: int, entry: Entry, state: str) -> None:
        self.index, self.entry, self.state, self.is_direct = index, entry, state, is_direct(entry)


def _steps(entries: list[Entry]) -> dict[str, list[_Step]]:
    """By group. The members of a batch stay `scheduled` for ever: an entry that follows them has
    their state, and is no collective of its own if they are sends and receives."""
    # Before torch 2.16, gloo only ever retires an entry.
    notes_completion = any(entry.get("state") == "completed" for entry in entries)
    found: dict[str, list[_Step]] = {}
    for index, entry in enumerate(entries):
        steps, state = found.setdefault(group_of(entry), []), entry.get("state", "")
        if is_unfollowed(entry):
            # Counting settles a collective. Of a send or a receive, nothing more can be known.
            state = "completed" if is_direct(entry) else "issued"
        elif entry.get("retired") and (not notes_completion or is_gloo(entry)):
            state = "completed"
        step = _Step(index, entry, state)
        if not closes_a_batch(entry):
            steps.append(step)
            continue
        members: list[_Step] = []
        while (
            steps and steps[-1].state == "scheduled" and numbers(steps[-1].entry) == numbers(entry)
        ):
            members.insert(0, steps.pop())
        if members and all(member.is_direct for member in members):
            steps += [_Step(member.index, member.entry, state) for member in members]
        else:
            # HCCL leaves out the members. A batch that took no new number was no collective.
            is_new = steps and collective_number(entry) > collective_number(steps[-1].entry)
            step.is_direct = not (members or is_new) and numbers(entry)[1] > 0
            steps.append(step)
    return found


def _worth_keeping(steps: list[_Step]) -> list[_Step]:
    """A host may have queued hundreds of operations behind the one that its device is in."""
    collectives = [step for step in steps if not step.is_direct]
    if collectives and is_queued(collectives[0].entry):  # a device takes them in order
        last = max((step.index for step in collectives if step.state == "completed"), default=-1)
        for step in collectives:
            if step.index < last:
                step.state = "completed"
    finished = [step for step in collectives if step.state in ("completed", "issued")]
    unfinished = [step for step in collectives if step.state not in ("completed", "issued")]
    direct = [step for step in steps if step.is_direct and step.state != "completed"]
    return [*finished[-WINDOW:], *unfinished[:WINDOW], *unfinished[WINDOW:][-1:], *direct[:WINDOW]]


def _size(name: str, entry: Entry) -> str:
    """HCCL records no names, so there it is left to the diagnosis whether sizes have to agree."""
    sizes, dtypes = entry.get("input_sizes"), entry.get("input_dtypes")
    if name == "all_gather" and is_by_the_hook(entry):  # whose parts may differ in size
        sizes = entry.get("output_sizes")
    if (name and name not in _SAME_SIZE) or not sizes or not dtypes:
        return ""
    count = sum(math.prod(map(int, shape[:32])) for shape in sizes)
    return f"{count} x {_DTYPES.get(dtypes[0], str(dtypes[0]).lower())}"


def _operation(step: _Step, group: str, ranks: list[int], members: str) -> dict[str, Any]:
    entry, python = step.entry, step.entry.get("python") or {}
    _, name, route = _title(entry.get("profiling_name") or "")
    size, called_as = _size(name, entry), str(python.get("name", ""))
    if called_as and not name:
        name, size = called_as, str(python["size"])
    peer = None if python.get("peer") is None else int(python["peer"])
    if peer is None and "?" not in route and (ends := re.findall(r"\d+", route)):
        peer = ranks[int(ends[-1])] if int(ends[-1]) < len(ranks) else int(ends[-1])
    sites = python.get("sites") or [f"{file}:{int(line)}" for file, line, _ in user_frames(entry)]
    return {
        "name": name,
        "group": group,
        "members": members,
        "seq": 0 if step.is_direct else collective_number(entry),
        "state": _STATES.get(step.state, "pending"),
        "size": size,
        "peer": peer,
        "site": str(sites[0]) if sites else "",
        "callers": tuple(map(str, sites[1:4])),
        "called_as": "" if called_as == name else called_as,
        "queued": is_queued(entry),
        "is_alone": called_as.startswith(("send", "recv")),
        "started": step.state == "started",
    }


def operations(
    entries: list[Entry], groups: Mapping[str, tuple[list[int], str]]
) -> list[dict[str, Any]]:
    """As fields of Operation, oldest first. `groups` has their ranks, as a list and as text."""
    found = {}
    for group, steps in _steps(entries).items():
        ranks, members = groups.get(group, ([], ""))
        kept = _worth_keeping(steps)
        for step in kept:
            found[step.index] = _operation(step, group, ranks, members)
        first = steps[0]
        if all(step.is_direct for step in kept) and (reached := collective_number(first.entry)):
            # Only sends and receives are left in the ring, but they tell how far it had come.
            found[-1 - first.index] = position(group, members, reached, is_queued(first.entry))
    return [found[index] for index in sorted(found)]


def position(group: str, members: str, completed: int, queued: bool = True) -> dict[str, Any]:
    """Stands for the last collective that a rank has completed, where no more is known of it."""
    return {"name": "", "group": group, "members": members, "seq": completed, "queued": queued}
