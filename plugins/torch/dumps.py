"""Read anyone's flight-recorder dump (gloo, NCCL or HCCL; JSON or pickle) without torch."""

import functools
import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

from launcher.hookspecs import Frame, Operation, RankEvidence

from . import recorder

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
        listed = recorder.ranks_of(trace)
        groups = {group: (ranks, _as_text(tuple(ranks))) for group, ranks in listed.items()}
        entries = trace.get("entries") or []
        operations = tuple(Operation(**each) for each in recorder.operations(entries, groups))
        # The last call is where the rank is only if that call has not returned.
        inside = operations and operations[-1].state != "done"
        frames = recorder.user_frames(entries[-1]) if inside else []
        stack = tuple(Frame(str(file), int(line), str(func)) for file, line, func in frames[::-1])
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ValueError(str(error) or type(error).__name__) from None
    return RankEvidence(int(name[1]), operations=operations, stack=stack)
