"""Dumps that were taken with `onlyActive`, and so lack every entry that had completed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import recorder
from .recorder import Entry


class Status(NamedTuple):
    """Each number counts collectives, or sends and receives, whichever the group saw last."""

    enqueued: int
    completed: int


def lacks_completed(entries: list[Entry]) -> bool:
    if any(entry.get("state") == "completed" or entry.get("retired") for entry in entries):
        return False
    ids = [entry.get("record_id") for entry in entries]
    return not entries or (None not in ids and ids != list(range(len(ids))))


def status_by_group(trace: Mapping[str, Any]) -> dict[str, Status]:
    """`pg_status` goes by ids that only entries connect with a name. But ids and names both count
    up as groups are made, so the rest can be paired in order if their numbers agree."""
    status = {int(key): each for key, each in (trace.get("pg_status") or {}).items()}
    entries = trace.get("entries") or ()
    names = {int(each["pg_id"]): recorder.group_of(each) for each in entries if "pg_id" in each}
    listed = list(recorder.ranks_of(trace))
    if len(listed) == len(status) and (len(listed) == 1 or all(map(str.isdecimal, listed))):
        in_order = sorted(listed, key=lambda name: (len(name), name))
        paired = dict(zip(sorted(status), in_order, strict=True))
        if names.items() <= paired.items():
            names = paired
    return {
        name: Status(
            int(status[key]["last_enqueued_collective"]),
            int(status[key]["last_completed_collective"]),
        )
        for key, name in names.items()
        if key in status
    }


def without_finished_batches(entries: list[Entry], status: Mapping[str, Status]) -> list[Entry]:
    """A finished batch leaves its members behind, looking like calls that are still waiting."""

    def batch(entry: Entry) -> object:
        return recorder.group_of(entry), recorder.numbers(entry)

    still_open = {batch(entry) for entry in entries if recorder.closes_a_batch(entry)}
    sizes = Counter(map(batch, entries))
    present = {entry["record_id"] for entry in entries}

    def has_finished(entry: Entry) -> bool:
        if batch(entry) in still_open:
            return False
        if sizes[batch(entry)] > 1:
            return True
        group = status.get(recorder.group_of(entry))
        if group is None or entry["record_id"] + 1 in present:  # no closing entry is missing
            return False
        collective, direct = recorder.numbers(entry)
        if not recorder.is_direct(entry):
            return not direct and collective <= group.completed
        is_the_latest = direct == group.enqueued != group.completed
        return group.enqueued == group.completed or (
            direct <= group.completed and not is_the_latest
        )

    return [entry for entry in entries if not has_finished(entry)]
