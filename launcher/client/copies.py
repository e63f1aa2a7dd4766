"""Write what nodes send into the client's run directory, as their agents would on a shared disk.

Any number of clients may do so at once. A byte of a log has one offset, so writing it twice does no
harm and needs no lock. Only events and rotated logs need one, for a moment.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable

from launcher.model import protocol as p
from launcher.model.events import AttemptEnded, Event
from launcher.runs import fetched
from launcher.runs.lock import locked
from launcher.runs.log import Log
from launcher.runs.start import Start

_FOR_THE_OTHER_NODES = 5
"""To send what came before an event."""
_FOR_THE_LOCK = 1


class Copies:
    def __init__(self, start: Start) -> None:
        self.start, self.run = start, start.run
        self.name = secrets.token_hex(4)
        self.written: set[bytes] = set()
        self.read_up_to = 0
        self.waiting: dict[bytes, tuple[Event, float]] = {}

    # Files. `node` is the number of the node that has sent one, or None if it is the only node.

    def held(self, name: str, node: int | None) -> p.Held | None:
        return fetched.held(self.run, name, _stored_as(name, node))

    def write_chunk(self, chunk: p.Chunk, node: int | None) -> None:
        """Raises OSError. A chunk that would leave a gap is dropped, and asked for again."""
        if not fetched.may_be_sent(chunk.name) or chunk.offset < 0:
            return
        name = _stored_as(chunk.name, node)
        path = target = self.run.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if (log := self.run.open_log(name)).limit:
            with locked(self.run.own, _FOR_THE_LOCK):
                return _add_to_rotated(log, chunk)
        flags = os.O_WRONLY | os.O_CREAT
        if not fetched.is_appended_to(chunk.name):
            target = self.start.path / f".part-{self.name}-{node}"
            flags |= os.O_TRUNC if chunk.offset == 0 else 0
        with open(os.open(target, flags, 0o666), "wb") as file:
            if chunk.offset > file.seek(0, os.SEEK_END):
                return
            file.seek(chunk.offset)
            file.write(chunk.data)
        if chunk.is_last and target != path:
            target.replace(path)

    # Events. Each node has its own copy of most of them.

    def hear(self, events: Iterable[Event], now: float) -> None:
        for event in events:
            if (identity := _identity(event)) not in self.written:
                self.waiting.setdefault(identity, (event, now))

    def write_events(self, now: float, is_current: bool, reached_by_all: float) -> None:
        """Raises OSError.

        `is_current`: no node is about to send older ones. `reached_by_all` is the time of the last
        event that every node has come to. An attempt's end waits for that, because a console takes
        that attempt's logs to be complete then.
        """
        due = []
        for identity, (event, since) in sorted(self.waiting.items(), key=lambda e: e[1][0].time):
            is_early = isinstance(event, AttemptEnded) and event.time > reached_by_all
            if (is_early or not is_current) and now - since < _FOR_THE_OTHER_NODES:
                break
            due.append(identity)
        if not due:
            return
        with locked(self.run.own, _FOR_THE_LOCK):
            found, self.read_up_to = self.run.read_events(self.read_up_to)
            self.written.update(map(_identity, found))
            if new := [self.waiting[each][0] for each in due if each not in self.written]:
                self.run.append_events(*new)
        for identity in due:
            self.written.add(identity)
            del self.waiting[identity]


def _stored_as(name: str, node: int | None) -> str:
    if node is not None and os.path.basename(name).startswith("filtered_"):
        return f"{name.removesuffix('.log')}.{node}.log"
    return name


def _add_to_rotated(log: Log, chunk: p.Chunk) -> None:
    """The node has rotated it too, so what comes before the chunk may be gone there."""
    end = log.stat()[0]
    if chunk.offset > end:
        log.skip_to(chunk.offset)
    data = chunk.data[max(0, end - chunk.offset) :]
    while data := data[log.append(data) :]:
        pass


def _identity(event: Event) -> bytes:
    return hashlib.sha256(json.dumps(event.to_json()).encode()).digest()[:16]
