"""A rank's latest distributed calls, in memory that its agent can read.

The agent needs them most when the rank cannot answer: it is dead, stopped, or holds the GIL.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from collections.abc import Sequence

from .kernel import map_for_good, memory_file

SLOTS, SLOT_SIZE = 64, 1024
RUNNING, DONE, FAILED, REFUSED = b"rdfx"
_STATES = {RUNNING: "pending", DONE: "done", FAILED: "failed"}
_HEAD = struct.Struct("=Bqq")  # a slot's state, its number in the log, and its `seq`
_PASSES = struct.Struct("=qq")
_LONGEST_TEXT = SLOT_SIZE - _HEAD.size - 1
_BETWEEN_FIELDS, _BETWEEN_SITES = "\x1f", "\x1e"
CALLS_SIZE = SLOTS * SLOT_SIZE
SIZE = CALLS_SIZE + _PASSES.size


class CallLog:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start an empty log, in memory that nobody else sees."""
        self.memory = memoryview(bytearray(SIZE))
        self.numbers = itertools.count(1)

    def share(self) -> int:
        """Move the log into shared memory. The caller closes the descriptor that is returned."""
        file = memory_file("launch-calls")
        os.write(file, self.memory)
        self.memory = map_for_good(file, SIZE)
        return file

    @staticmethod
    def encode(
        name: str, group: str, members: str, size: str, peer: int, sites: Sequence[str]
    ) -> bytes:
        """All that a call has in common with the next one from the same line. `sites` are the
        FILE:LINE of the call, and then those of its callers."""
        # Members that are unknown mislead less than half of them would.
        for known, places in ((members, sites), (members, sites[:1]), ("", sites[:1])):
            place = _BETWEEN_SITES.join(site[-400:] for site in places)
            text = _BETWEEN_FIELDS.join((name, group, size, str(peer), place, known))
            if len(encoded := text.encode("utf-8", "replace")) <= _LONGEST_TEXT:
                break
        return encoded[:_LONGEST_TEXT] + b"\0"

    def begin(self, encoded: bytes, seq: int) -> int:
        """Returns where in `memory` the call's state is. `seq` counts the group's collectives
        from 1, and is 0 for point-to-point."""
        memory, number = self.memory, next(self.numbers)
        at = number % SLOTS * SLOT_SIZE
        if memory[at] == RUNNING:  # another thread has been in that call all this while
            at = max(0, bytes(memory[:CALLS_SIZE:SLOT_SIZE]).find(DONE)) * SLOT_SIZE
        text = at + _HEAD.size
        memory[text : text + len(encoded)] = encoded
        _HEAD.pack_into(memory, at, RUNNING, number, seq)
        return at

    def count_passes(self, forwards: int, backwards: int) -> None:
        _PASSES.pack_into(self.memory, CALLS_SIZE, forwards, backwards)


def is_in_a_call(memory: bytes) -> bool:
    return RUNNING in memory[:CALLS_SIZE:SLOT_SIZE]


def read_passes(memory: bytes) -> tuple[int, int]:
    return _PASSES.unpack_from(memory, CALLS_SIZE) if len(memory) == SIZE else (0, 0)


def read(memory: bytes) -> list[dict[str, object]]:
    """Oldest first, as the fields of an Operation. A slot that was being written is skipped."""
    found = {}
    for at in range(0, min(len(memory), CALLS_SIZE), SLOT_SIZE):
        with contextlib.suppress(KeyError, ValueError, struct.error):
            state, number, seq = _HEAD.unpack_from(memory, at)
            text = memory[at + _HEAD.size : at + SLOT_SIZE].partition(b"\0")[0]
            fields = text.decode(errors="replace").split(_BETWEEN_FIELDS)
            name, group, size, peer, place, members = fields
            site, *callers = place.split(_BETWEEN_SITES)
            call = {"name": name, "group": group, "members": members, "seq": seq, "size": size}
            call |= {"state": _STATES[state], "site": site, "callers": callers}
            found[number] = call | {"peer": None if peer == "-1" else int(peer)}
    return [found[number] for number in sorted(found)]
