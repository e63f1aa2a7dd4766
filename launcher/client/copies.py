"""Write what nodes send into the client's run directory, as their agents would on a shared disk."""

import json
import os
import time
from collections.abc import Collection, Iterable
from typing import Any

from launcher.errors import LaunchError
from launcher.runs.directory import RunDir
from launcher.runs.log import OLDER, Log
from launcher.shipping.order import as_bytes
from launcher.transport import stream

_CALL_FOR_SPARES = ("attempt_started", "node_excluded")
_FOR_THE_OTHER_NODES = 5
"""To send what came before an attempt's end."""


class Copies:
    def __init__(self, run: RunDir, is_of_one_node: bool) -> None:
        self.run, self.is_of_one_node = run, is_of_one_node
        events = run.read_events()[0]
        self.written = set(map(_identity, events))
        since_resumed = events[len(run.before_resumption()[0]) :]
        self.wants_spares = any(event["event"] in _CALL_FOR_SPARES for event in since_resumed)
        self.waiting: dict[str, tuple[dict[str, Any], float]] = {}

    def sizes(self) -> dict[str, int]:
        return {
            name: self.run.open_log(name).stat()[0]
            for path in (*self.run.path.glob("attempt_*/*"), *self.run.path.glob("attempt_*/*/*"))
            if stream.MIRRORED.fullmatch(name := str(path.relative_to(self.run.path)))
            and not path.name.startswith("filtered_")
            and not OLDER.fullmatch(name)
        }

    def write_chunk(self, node: int, chunk: stream.Chunk) -> bool:
        """Returns False if a part before this one has been lost."""
        if not stream.MIRRORED.fullmatch(chunk.name):
            raise LaunchError(f"node {node} has sent a file that is no part of a run")
        path = self.run.path / chunk.name
        if path.name.startswith("filtered_") and not self.is_of_one_node:
            path = path.with_suffix(f".{node}.log")
        path.parent.mkdir(parents=True, exist_ok=True)
        if (log := self.run.open_log(chunk.name)).limit:
            _add(log, chunk.offset, as_bytes(chunk.data))
            return True
        is_whole = not stream.is_appended_to(chunk.name)
        target = path.with_name(f".{path.name}.{node}") if is_whole else path
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(min(size, chunk.offset))
            file.write(as_bytes(chunk.data))
            if chunk.is_last:
                file.truncate()
        if chunk.is_last:
            target.replace(path)
        return chunk.offset <= size

    def hear(self, events: Iterable[dict[str, Any]]) -> set[str]:
        """Each node has its own copy of the job's events. Returns what identifies these."""
        found = {_identity(event): event for event in events}
        for identity in found.keys() - self.written:
            self.waiting.setdefault(identity, (found[identity], time.monotonic()))
        return set(found)

    def write_events(self, heard_from_each: Collection[set[str]]) -> None:
        """An attempt's end waits until each of these nodes has come to it, because a console takes
        that attempt's logs to be complete then."""
        in_order = sorted(self.waiting.items(), key=lambda item: item[1][0].get("time", 0))
        for identity, (event, since) in in_order:
            is_everywhere = all(identity in heard for heard in heard_from_each)
            is_recent = time.monotonic() - since < _FOR_THE_OTHER_NODES
            if event["event"] == "attempt_ended" and is_recent and not is_everywhere:
                return
            self.run.append_event(event)
            self.written.add(identity)
            self.wants_spares |= event["event"] in _CALL_FOR_SPARES
            del self.waiting[identity]


def _add(log: Log, offset: int, data: bytes) -> None:
    """To a log that is rotated, here as on the node."""
    if offset > (end := log.stat()[0]):
        log.skip_to(offset)
    data = data[max(0, end - offset) :]
    while data := data[log.append(data) :]:
        pass


def _identity(event: dict[str, Any]) -> str:
    return json.dumps(event, sort_keys=True)
