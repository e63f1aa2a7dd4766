"""Runs inside ranks: answers the observer from torch's flight recorders, or without them."""

from __future__ import annotations

import os

from . import recorder
from .batches import Batches
from .flight import Recorders
from .graphs import Graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from launcher.hookspecs import Observer

    from .collectives import Call
    from .groups import Group, Groups

_PROOF = 2
"""With this many operations counted, one must be on record. The last may still be connecting."""
_GAPS = "some collectives are not recorded, so a wait in one is judged by the ranks' stacks alone"


class Probe:
    def __init__(self, observer: Observer, groups: Groups, history: Any) -> None:
        """`history` is that of `Collectives`."""
        self.observer, self.groups, self.history = observer, groups, history
        self.recorders, self.batches = Recorders(observer), Batches()
        self.graphs = Graphs(observer, groups.counts)
        self.counts: dict[Group, int] | None = None
        """At the last pulse."""
        self.status: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
        """Of the host's recorders and of the devices', when they were last read."""
        self.counts_at_status: dict[Group, int] = {}

    # What the program's own calls tell us, in its threads.

    def after_groups_change(self) -> None:
        for group in self.groups.all().values():
            self.recorders.add(group)

    def after_first_return(self, group: Group) -> None:
        """The group's first collective from Python has returned, so one must be on record."""
        self.recorders.add(group)
        if not group.communicates or self.graphs.capture or self.graphs.captured:
            return
        if group.has_counter:
            has_reached_it = bool(self.groups.counts().get(group)) and not group.has_direct_calls
        else:
            has_reached_it = len(group.backends) == 1
        if has_reached_it and not self.recorders.status(group.is_queued):
            self._none_on_record(group)

    def after_batch(self, group: Group, began: int, works: list[Any]) -> None:
        is_by_the_hook = group.is_queued and group.main_backend not in recorder.WITH_EVENTS
        is_recorded = group.is_queued not in self.recorders.lost and not self.graphs.capture
        if is_by_the_hook and is_recorded:
            with self.observer.swallow(RuntimeError):  # `operations` will find that they are unseen
                self.batches.add(began, works)

    def after_refusal(self, group: Group, began: int) -> None:
        """The hook records a call before the backend has checked it. So one with bad arguments can
        leave an entry that never completes, and a number that other ranks have not spent."""
        for _, trace in self._read(includeCollectives=True, onlyActive=True):
            for entry in (trace.get("entries") or [])[-1:]:
                is_its_own = entry["time_created_ns"] >= began and not entry["retired"]
                if is_its_own and recorder.group_of(entry) == group.name:
                    group.refused.append(entry)

    # Whether the rank gets anywhere.

    def progress(self) -> tuple[object, bool | None]:
        counts, earlier = self.groups.counts(), self.counts
        self.counts = counts
        is_moving = earlier is not None and counts != earlier
        # A recorder's status is read without its lock, so leave it alone while it is growing.
        if not is_moving:
            status = {queued: self.recorders.status(queued) for queued in (False, True)}
            self._check_against(counts, status)
            self.status, self.counts_at_status = status, counts
        in_batches = self.batches.unfinished()
        value = list(counts.values()), self.status, in_batches, self.graphs.replays
        if not is_moving and (in_batches or self._is_behind()):
            return value, True
        # Sends and receives can complete out of order, and a group that is still connecting has
        # no status at all.
        used = [g for g, count in counts.items() if g.is_queued and (count or g.has_direct_calls)]
        is_unsure = len(used) > len(self.status[True]) or any(g.has_direct_calls for g in used)
        return value, None if is_unsure else False

    def _is_behind(self) -> bool:
        if self.counts and any(issued > completed for issued, completed in self.status[False]):
            return True
        if self.batches.latest:  # whose members never count as completed
            return False
        # On a device, both numbers may count either collectives or sends and receives, whichever
        # came last. So it is only a difference that means anything.
        return any(issued != completed for issued, completed in self.status[True])

    def _check_against(
        self, counts: dict[Group, int], status: dict[bool, list[tuple[int, int]]]
    ) -> None:
        """Hold the recorders against the backends' own counts, which also see calls from C++."""
        if self.graphs.capture or self.graphs.captured:
            return  # the user has been told of those
        for queued in {False, True} - self.recorders.lost:
            used = [
                group
                for group, count in counts.items()
                if group.is_queued == queued and group.communicates and count >= _PROOF
                if group.has_counter and not group.has_direct_calls
            ]
            new = [counts[group] - self.counts_at_status.get(group, 0) for group in used]
            has_stopped = max(new, default=0) >= _PROOF and status[queued] == self.status[queued]
            # The counts alone prove nothing: `group.send` adds to them, and may go unrecorded.
            called = [group for group in used if self.groups.calls.get(group.name, [0])[0]]
            if called and not status[queued]:
                self._none_on_record(called[0])
            elif has_stopped or len(used) > len(status[queued]):
                self._note_gaps()

    def _none_on_record(self, group: Group) -> None:
        why = f"collectives are made through {group.main_backend}, and none is on record"
        self.recorders.give_up(group.main_backend, why)

    def _note_gaps(self) -> None:
        if not self.observer.is_blind:
            self.observer.is_blind = True
            self.observer.notice(_GAPS)

    # Where it is.

    def operations(self, dump: bool) -> list[dict[str, Any]]:
        known, counts = self.groups.all(), self.groups.counts()
        found = []
        for backend, trace in self._read(includeCollectives=True):
            try:
                found += self._operations_in(trace, known)
            except Exception as error:
                self.recorders.give_up_reading(backend, error)
            else:
                if dump and trace.get("entries"):
                    self.observer.keep_dump(_file_name(backend), trace)
        return [*self.groups.made, *found, *self._counted(counts, found)]

    def device_entries(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for _, trace in self._read(queued=True, includeCollectives=True):
            found += filter(self._is_current, trace.get("entries") or ())
        return found

    def _read(self, queued: bool | None = None, **options: bool) -> list[tuple[str, Any]]:
        with self.graphs.lock:
            return [] if self.graphs.capture else list(self.recorders.read(queued, **options))

    def _is_current(self, entry: dict[str, Any]) -> bool:
        return entry["time_created_ns"] >= self.groups.since and not self.graphs.was_captured(entry)

    def _operations_in(
        self, trace: dict[str, Any], known: dict[str, Group]
    ) -> list[dict[str, Any]]:
        """This also corrects the trace, so that a dump of it tells `launch analyze` the same."""
        if "entries" not in trace and trace.get("pg_status"):
            raise ValueError("it has no entries")
        entries = [each for each in trace.get("entries") or () if self._is_current(each)]
        self._add_python_calls(entries, known)
        entries = trace["entries"] = list(_without_failed_calls(entries, known))
        if self.batches.correct(entries) or _ends_unfollowed(entries):
            self._note_gaps()
        if entries and recorder.is_gloo(entries[0]):  # which left the ranks out before torch 2.16
            trace["pg_config"] = {
                name: {"name": name, "desc": "", "ranks": str(group.ranks)}
                for name, group in known.items()
            }
        ranks = recorder.ranks_of(trace) | {name: each.ranks for name, each in known.items()}
        groups = {name: (each, self.observer.members(each)) for name, each in ranks.items()}
        return recorder.operations(entries, groups)

    def _counted(
        self, counts: dict[Group, int], recorded: list[dict[str, Any]]
    ) -> Iterator[dict[str, Any]]:
        """A position for each group that has issued collectives, of which none is on record."""
        seen = {(each["group"], each["queued"]) for each in recorded}
        for group, count in counts.items():
            if not count or (group.name, group.is_queued) in seen or not group.communicates:
                continue
            is_spoilt = group.has_counter and group.has_direct_calls  # by sends and receives
            # With a recorder, a device's first collective is missing only while it connects.
            is_connecting = group.is_queued and group.has_counter and count == 1 and not is_spoilt
            # A member that cannot count says so, or the others would take it to be behind.
            if group.is_queued in self.recorders.lost or is_connecting or is_spoilt:
                place = {"group": group.name, "members": group.members, "queued": group.is_queued}
                yield {"name": "", "state": "issued", "seq": 0 if is_spoilt else count, **place}

    def _add_python_calls(self, entries: list[dict[str, Any]], known: dict[str, Group]) -> None:
        """A JSON dump has no frames, and HCCL records no names. The calls from Python have both."""
        calls = _calls_by_entry(entries, self.history.copy())
        batches = {name: group.numbered_batches for name, group in known.items()}
        for entry, call in zip(reversed(entries), reversed(calls)):
            group = recorder.group_of(entry)
            if batches.get(group):  # only the ranks in a batch have spent a number on it
                entry["collective_seq_id"] -= batches[group]
                if call and call.name == "batch_isend_irecv":
                    entry["is_p2p"] = True
                    batches[group] -= 1
            if call:
                peer = None if call.peer < 0 else call.peer
                entry["python"] = {"name": call.name, "size": call.size, "peer": peer}
                entry["python"]["sites"] = call.sites


def _ends_unfollowed(entries: list[dict[str, Any]]) -> bool:
    """Whether nothing can show that the device has got through the last collective."""
    return any(recorder.is_unfollowed(e) and not recorder.is_direct(e) for e in entries[-1:])


def _without_failed_calls(
    entries: list[dict[str, Any]], known: dict[str, Group]
) -> Iterator[dict[str, Any]]:
    """The hook leaves a failed call looking as if the rank still waited in it, though the program
    may have caught the error and gone on."""
    for entry in entries:
        if group := known.get(recorder.group_of(entry)):
            created = entry["time_created_ns"]
            refused = [each for each in group.refused if each["time_created_ns"] <= created]
            if refused and refused[-1]["time_created_ns"] == created:
                continue
            # The hook numbers all of a group's collectives together, whichever backend has them.
            entry["collective_seq_id"] -= sum(not recorder.is_direct(each) for each in refused)
            # A group that is destroyed just after a call may never note that the call has ended.
            is_over = created < group.failed_at or group.is_destroyed
            if not recorder.is_queued(entry) and is_over:
                entry["retired"] = True
        yield entry


def _calls_by_entry(
    entries: list[dict[str, Any]], history: Iterable[tuple[int, Call]]
) -> list[Call | None]:
    """For each entry, the call that made it: the last one in its group to begin before it, unless
    that has made an earlier entry. Otherwise it came from C++."""
    waiting = sorted(history, key=lambda each: each[0], reverse=True)
    outer: dict[str, Call] = {}
    unmatched: dict[str, Call] = {}
    found = []
    for entry in entries:
        while waiting and waiting[-1][0] <= entry["time_created_ns"]:
            call = waiting.pop()[1]
            if not call.is_inner:
                outer[call.group.name] = call
            unmatched[call.group.name] = outer.get(call.group.name, call)
        made_by = unmatched.pop(recorder.group_of(entry), None)
        # Before torch 2.16, gloo does not record sends.
        is_lost = made_by and made_by.count is None and not recorder.is_direct(entry)
        found.append(None if is_lost else made_by)
    return found


def _file_name(backend: str) -> str:
    rank = os.path.basename(os.environ["LAUNCH_LOG_DIR"])
    prefix = "" if backend == "gloo" else "".join(filter(str.isalnum, backend)) + "_"
    return f"{prefix}rank_{rank}.json"
