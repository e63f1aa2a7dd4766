"""Read anyone's flight-recorder dump (gloo, NCCL or HCCL; JSON or pickle) without torch."""

import functools
import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

from launcher.hookspecs import Dump, Frame, Operation, RankEvidence

from . import active, recorder

_NAME = re.compile(r"(?<!\d)(\d{1,6})(\.(json|pkl|pickle|bin|dump))?$")
_MAX_RANK = 1 << 20


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a dump holds only data")


def _salvage(data: bytes) -> dict[str, Any]:
    """The whole entries of a JSON dump that was cut short."""
    text = data.decode(errors="replace")
    entries: list[Any] = []
    start = re.search(r'"entries"\s*:\s*\[', text)
    at, decoder, gap = (
        start.end() if start else len(text),
        json.JSONDecoder(),
        re.compile(r"[\s,]*"),
    )
    while True:
        try:
            entry, at = decoder.raw_decode(text, gap.match(text, at).end())  # type: ignore[union-attr]
        except ValueError:
            return {"entries": entries, "cut": not text[at:].lstrip().startswith("]")}
        entries.append(entry)


def _load(data: bytes) -> Any:
    if data[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        try:
            return json.loads(data)
        except ValueError:
            return _salvage(data)
    return _DataOnly(io.BytesIO(data)).load()


@functools.lru_cache(maxsize=256)
def _as_text(ranks: tuple[int, ...]) -> str:
    if not all(0 <= rank < _MAX_RANK for rank in ranks):
        raise ValueError("a group has impossible ranks")
    if len(ranks) > 1 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks))):
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, sorted(ranks)))


def read(path: Path) -> RankEvidence | None:
    if not (name := _NAME.search(path.name)):
        return None
    data = path.read_bytes()
    try:
        trace = _load(data)
        # With its newest entries gone, a rank would look as if it lagged, and take the blame.
        if trace.get("cut"):
            raise ValueError(f"it is cut short after {len(trace['entries'])} entries")
        if "entries" not in trace and "pg_status" not in trace:
            raise ValueError("it is not a flight-recorder dump")
        return _evidence(int(name[1]), trace)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ValueError(str(error) or type(error).__name__) from None


def _moment(seconds: float) -> float | None:
    """None for a time that is no date of this century."""
    return seconds if 1e9 < seconds < 4e9 else None


def _evidence(rank: int, trace: dict[str, Any]) -> RankEvidence:
    listed = recorder.ranks_of(trace)
    groups = {group: (ranks, _as_text(tuple(ranks))) for group, ranks in listed.items()}
    entries = trace.get("entries") or []
    last_call = entries[-1].get("time_created_ns") if entries else None
    found = []
    if active.lacks_completed(entries) and all(map(recorder.has_events, entries)):
        status = active.status_by_group(trace)
        entries = active.without_finished_batches(entries, status)
        in_use = {recorder.group_of(entry) for entry in entries}
        found += [
            recorder.position(group, groups[group][1], each.completed)
            for group, each in status.items()
            if each.completed > 0 and group not in in_use and groups.get(group, ([], ""))[0]
        ]
    operations = tuple(Operation(**each) for each in found + recorder.operations(entries, groups))
    # The last call is where the rank is only if that call has not returned.
    is_inside = operations and operations[-1].state != "done" and not operations[-1].queued
    frames = recorder.user_frames(entries[-1]) if is_inside else []
    stack = tuple(Frame(str(file), int(line), str(func)) for file, line, func in frames[::-1])
    stamp = trace.get("launch") or {}
    dump = Dump(
        last_call=_moment(int(last_call or 0) / 1e9),
        taken=_moment(float(stamp.get("time", 0))),
        on_request=bool(stamp.get("on_request")),
    )
    return RankEvidence(rank, operations=operations, stack=stack, dump=dump)
