"""A rank's latest distributed calls, in memory that its agent can read.

The agent needs them most when the rank cannot answer: it is dead, stopped, or holds the GIL.
"""

from __future__ import annotations

import contextlib
import itertools
import os

from .kernel import map_for_good, memory_file

SLOTS, SLOT_SIZE = 64, 1024
RUNNING, DONE, FAILED, REFUSED = b"rdfx"
_STATES = {RUNNING: "pending", DONE: "done", FAILED: "failed"}


class CallLog:
    def __init__(self) -> None:
        self.memory = memoryview(bytearray(SLOTS * SLOT_SIZE))
        self.numbers = itertools.count(1)

    def share(self) -> int:
        """Move the log into shared memory. The caller closes the descriptor that is returned."""
        file = memory_file("launch-calls")
        os.write(file, self.memory)
        self.memory = map_for_good(file, SLOTS * SLOT_SIZE)
        return file

    def begin(
        self, name: str, group: str, members: str, seq: int, size: str, peer: int, site: str
    ) -> int:
        """Returns where in `memory` its state is. `seq` counts the group's collectives from 1,
        and is 0 for point-to-point."""
        number = next(self.numbers)
        fields = f"r{number}\t{name}\t{group}\t{seq}\t{size}\t{peer}\t{site[-400:]}\t"
        record = (fields + members).encode("utf-8", "replace")
        if len(record) >= SLOT_SIZE:  # members that are unknown mislead less than half of them
            record = fields.encode("utf-8", "replace")[: SLOT_SIZE - 1]
        at = number % SLOTS * SLOT_SIZE
        self.memory[at : at + len(record) + 1] = record + b"\0"
        return at


def read(memory: bytes) -> list[dict[str, object]]:
    """Oldest first, as the fields of an Operation. A slot that was being written is skipped."""
    found = []
    for at in range(0, len(memory), SLOT_SIZE):
        if memory[at] in _STATES:
            text = memory[at + 1 : at + SLOT_SIZE].partition(b"\0")[0].decode(errors="replace")
            with contextlib.suppress(ValueError):
                number, name, group, seq, size, peer, site, members = text.split("\t")
                call = {"name": name, "group": group, "members": members, "seq": int(seq)}
                call |= {"size": size, "state": _STATES[memory[at]], "site": site}
                found.append((int(number), call | {"peer": None if peer == "-1" else int(peer)}))
    return [call for _, call in sorted(found, key=lambda pair: pair[0])]
