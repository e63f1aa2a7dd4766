"""A rank's latest distributed calls, in memory that its agent can read.

The agent needs them most when the rank cannot answer: it is dead, stopped, or holds the GIL.

A loop makes the same few kinds of call again and again. So each kind is described once, in a
table, and a call writes only a few numbers into a ring.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence

from .kernel import map_for_good, memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RUNNING, DONE, FAILED, REFUSED = 1, 2, 3, 4
_STATES = {RUNNING: "pending", DONE: "done", FAILED: "failed"}

# In words of 8 bytes: a state, a kind and a `seq` for each slot of the ring, then these three.
_SLOTS = 64
_NEWEST, _FORWARDS, _BACKWARDS = range(3 * _SLOTS, 3 * _SLOTS + 3)
_TABLE = 8 * (_BACKWARDS + 1)
_KINDS, _KIND_SIZE = 1024, 1024
_SIZE = _TABLE + _KINDS * _KIND_SIZE
_BETWEEN_FIELDS, _BETWEEN_SITES = "\x1f", "\x1e"


class CallLog:
    def __init__(self) -> None:
        self.kinds: dict[object, Any] = {}
        """For callers to keep what `describe` returned. It is emptied well before the table's
        rows are used again."""
        self.forget()

    def forget(self) -> None:
        """Start an empty log, in memory that nobody else sees."""
        self._use(memoryview(bytearray(_TABLE)))
        self.slots = itertools.cycle(range(0, _NEWEST, 3))
        self.described = self.forwards = 0
        self.kinds.clear()

    def _use(self, memory: memoryview) -> None:
        self.memory, self.words = memory, memory[:_TABLE].cast("q")

    def share(self) -> int:
        """Move the log into shared memory. The caller closes the descriptor that is returned."""
        file = memory_file("launch-calls")
        os.write(file, self.memory[: _TABLE + self.described * _KIND_SIZE])
        os.ftruncate(file, _SIZE)
        self._use(map_for_good(file, _SIZE))
        return file

    def describe(
        self,
        name: str,
        group: str,
        members: str,
        size: str,
        peer: int,
        sites: Sequence[str],
        inputs: Sequence[str] = (),
    ) -> int:
        """Add a kind of call. `sites` are its FILE:LINE, and then those of its callers."""
        shapes = _BETWEEN_SITES.join(inputs)
        # Members that are unknown mislead less than half of them would.
        for known, places in ((members, sites), (members, sites[:1]), ("", sites[:1])):
            place = _BETWEEN_SITES.join(site[-400:] for site in places)
            text = _BETWEEN_FIELDS.join((name, group, size, str(peer), shapes, place, known))
            if len(encoded := text.encode("utf-8", "replace")) < _KIND_SIZE:
                break
        kind, self.described = self.described % _KINDS, self.described + 1
        if kind % (_KINDS // 2) == 0:
            self.kinds.clear()
        at, encoded = _TABLE + kind * _KIND_SIZE, encoded[: _KIND_SIZE - 1] + b"\0"
        if len(self.memory) == _SIZE:  # or else there is no agent to read it
            self.memory[at : at + len(encoded)] = encoded
        return kind

    def begin(self, kind: int, seq: int) -> int:
        """Returns which of `words` is the call's state. `seq` counts the group's collectives from
        1, and is 0 for point-to-point."""
        words, at = self.words, next(self.slots)
        if words[at] == RUNNING:  # another thread has been in that call all this while
            at = next(
                (each for each in itertools.islice(self.slots, _SLOTS) if words[each] != RUNNING),
                at,
            )
        words[at + 1] = kind
        words[at + 2] = seq
        words[at] = RUNNING
        words[_NEWEST] = at
        return at

    def add_returned(self, kind: int, seq: int) -> None:
        """For a call that is not followed to its end."""
        self.words[self.begin(kind, seq)] = DONE

    def count_passes(self, forwards: int, backwards: int) -> None:
        self.forwards = forwards
        self.words[_FORWARDS], self.words[_BACKWARDS] = forwards, backwards


class Reader:
    """The log in the file that `share` made, as it is now."""

    def __init__(self, file: int | None) -> None:
        self.file = file
        ring = b"" if file is None else os.pread(file, _TABLE, 0)
        self.words = memoryview(ring.ljust(_TABLE, b"\0")).cast("q").tolist()
        self.ring = self.words[: _NEWEST + 1]
        """Changes with every call."""
        self.is_in_a_call = RUNNING in self.words[:_NEWEST:3]
        self.forwards, self.backwards = self.words[_FORWARDS], self.words[_BACKWARDS]

    def calls(self) -> list[dict[str, object]]:
        """Oldest first, as the fields of an Operation. One that was being written is skipped."""
        found = []
        for count in range(1, _SLOTS + 1):
            at = (self.words[_NEWEST] + 3 * count) % _NEWEST
            with contextlib.suppress(KeyError, ValueError):
                state, kind, seq = self.words[at : at + 3]
                found.append({"state": _STATES[state], "seq": seq, **self._kind(kind % _KINDS)})
        return found

    def _kind(self, kind: int) -> dict[str, object]:
        assert self.file is not None
        text = os.pread(self.file, _KIND_SIZE, _TABLE + kind * _KIND_SIZE).partition(b"\0")[0]
        fields = text.decode(errors="replace").split(_BETWEEN_FIELDS)
        name, group, size, peer, shapes, place, members = fields
        inputs = shapes.split(_BETWEEN_SITES) if shapes else []
        site, *callers = place.split(_BETWEEN_SITES)
        call = {"name": name, "group": group, "members": members, "size": size, "site": site}
        return {
            **call,
            "callers": callers,
            "inputs": inputs,
            "peer": None if peer == "-1" else int(peer),
        }
