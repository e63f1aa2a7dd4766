"""Runs inside ranks: answers the observer from torch's flight recorders, or without them."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from . import recorder
from .graphs import Graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from launcher.hookspecs import Observer

    from .collectives import Call, Collectives

# By backend: the package that has its recorder, and the recorder's name.
_RECORDERS = {"gloo": ("torch", "fr"), "nccl": ("torch", "nccl"), "hccl": ("torch_npu", "hccl")}


class Probe:
    def __init__(self, observer: Observer, collectives: Collectives) -> None:
        self.observer, self.collectives, self.groups = observer, collectives, collectives.groups
        self.graphs = Graphs(observer, self.groups.counts)
        self.is_recorded = True
        self.counts: object = None
        self.status: list[tuple[str, int, int]] = []

    def say_if_unrecorded(self) -> None:
        """After `init_process_group`."""
        backends = self.groups.backends(None)
        main = min(backends - {"gloo"}, default="gloo")
        if main == "fake":  # which communicates with nobody
            return
        if main not in _RECORDERS or _dump_function(main) is None:
            why = f"torch {sys.modules['torch'].__version__} has no flight recorder for {main}"
        elif _buffer_size(main) == "0":
            why = "the flight recorder is off"
        else:
            return
        self.is_recorded, self.observer.is_blind = False, True
        self.observer.notice(
            f"{why}, so a wait is judged by how many collectives each rank has made, and by stacks"
            + ("" if main == "gloo" else ". Stragglers cannot be found")
        )

    def progress(self) -> tuple[object, bool | None]:
        counts, earlier = self.groups.counts(), self.counts
        self.counts = counts
        is_moving = earlier is not None and counts != earlier
        # A recorder's status is read without its lock, so leave it alone while it is growing.
        if not is_moving:
            self.status = [
                (
                    backend,
                    int(each["last_enqueued_collective"]),
                    int(each["last_completed_collective"]),
                )
                for backend, trace in _traces(with_entries=False)
                for each in (trace.get("pg_status") or {}).values()
            ]
        value = counts, self.status, self.graphs.replays
        if not is_moving and any(map(_is_behind, self.status)):
            return value, True
        # Sends and receives can complete out of order, and a group that is still connecting has
        # no status at all.
        used = [
            self.groups.known.get(name)
            for name, (count, queued) in counts.items()
            if count and queued
        ]
        on_devices = sum(backend != "gloo" for backend, _, _ in self.status)
        is_unsure = len(used) > on_devices or any(each and each.has_direct_calls for each in used)
        return value, None if is_unsure else False

    def operations(self, dump: bool) -> list[dict[str, Any]]:
        known, counts = self.groups.all(), self.groups.counts()
        with self.graphs.lock:
            traces = [] if self.graphs.capture else list(_traces(with_entries=True))
        found = []
        for backend, trace in traces:
            entries = [each for each in trace.get("entries") or () if self._is_current(each)]
            if not entries:
                continue
            self._add_python_calls(entries)
            trace["entries"] = entries
            if backend == "gloo":  # which leaves the ranks out
                trace["pg_config"] = {
                    name: {"name": name, "desc": "", "ranks": str(group.ranks)}
                    for name, group in known.items()
                }
            ranks = recorder.ranks_of(trace) | {name: each.ranks for name, each in known.items()}
            groups = {name: (each, self.observer.members(each)) for name, each in ranks.items()}
            found += recorder.operations(entries, groups)
            if dump:
                self.observer.keep_dump(_file_name(backend), trace)
        return [*self.groups.made, *found, *self._counted(counts, found)]

    def device_entries(self) -> list[dict[str, Any]]:
        with self.graphs.lock:
            traces = [] if self.graphs.capture else list(_traces(True, leave_out="gloo"))
        return [e for _, trace in traces for e in trace.get("entries") or () if self._is_current(e)]

    def _is_current(self, entry: dict[str, Any]) -> bool:
        return entry["time_created_ns"] >= self.groups.since and not self.graphs.was_captured(entry)

    def _counted(
        self, counts: dict[str, tuple[int, bool]], recorded: list[dict[str, Any]]
    ) -> Iterator[dict[str, Any]]:
        """A position for each group that has issued collectives, of which none is on record."""
        seen = {each["group"] for each in recorded}
        for name, (count, queued) in counts.items():
            group = self.groups.known.get(name)
            if not group or not count or name in seen or group.has_direct_calls:
                continue  # gloo counts sends and receives too
            # With a recorder, a device's first collective is missing only while it connects.
            if not self.is_recorded or (queued and count == 1):
                place = {"group": name, "members": group.members, "seq": count, "queued": queued}
                yield {"name": "", "state": "issued", **place}

    def _add_python_calls(self, entries: list[dict[str, Any]]) -> None:
        """A JSON dump has no frames, and HCCL records no names. The calls from Python have both."""
        calls = _calls_by_entry(entries, self.collectives.history.copy())
        batches = {name: group.numbered_batches for name, group in self.groups.known.items()}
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
        # gloo does not record sends.
        is_lost = made_by and made_by.count is None and not recorder.is_direct(entry)
        found.append(None if is_lost else made_by)
    return found


def _is_behind(status: tuple[str, int, int]) -> bool:
    """On a device, both numbers count either collectives or sends and receives, whichever came
    last. So it is only a difference that means anything."""
    backend, enqueued, completed = status
    return enqueued > completed if backend == "gloo" else enqueued != completed


def _buffer_size(backend: str) -> str | None:
    old = f"TORCH_{'HCCL' if backend == 'hccl' else 'NCCL'}_TRACE_BUFFER_SIZE"
    return os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get(old))


def _dump_function(backend: str) -> Any:
    package, name = _RECORDERS[backend]
    with contextlib.suppress(KeyError, AttributeError):
        return getattr(sys.modules[package]._C._distributed_c10d, f"_dump_{name}_trace_json")
    return None


def _traces(with_entries: bool, leave_out: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for backend in _RECORDERS:
        if backend != leave_out and (dump := _dump_function(backend)):
            with contextlib.suppress(RuntimeError, ValueError):
                yield backend, json.loads(dump(includeCollectives=with_entries))


def _file_name(backend: str) -> str:
    rank = os.path.basename(os.environ["LAUNCH_RANK_DIR"])
    return f"rank_{rank}.json" if backend == "gloo" else f"{backend}_rank_{rank}.json"
