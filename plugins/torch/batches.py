"""Runs inside ranks: follows batches of sends and receives, whose end nccl2's recorder never sees.

Each member of a batch is retired when it is issued, and the batch itself has no entry. But the work
that `batch_isend_irecv` returns has a future for its result, which holds no tensor, and which can
be asked from any thread without a call to the device.
"""

from __future__ import annotations

import bisect
from collections import deque
from time import time_ns

from . import recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REMEMBERED = 1024


class Batches:
    def __init__(self) -> None:
        self.latest: deque[tuple[int, int, list[Any]]] = deque(maxlen=_REMEMBERED)
        """When each call began and returned, by the recorder's clock, and its works' futures."""

    def add(self, began: int, works: list[Any]) -> None:
        self.latest.append((began, time_ns(), [work.get_future_result() for work in works]))

    def unfinished(self) -> int:
        return sum(not _has_finished(futures) for _, _, futures in self.latest.copy())

    def correct(self, entries: list[dict[str, Any]]) -> bool:
        """Give each member the state of its batch. Returns whether that left any send or receive
        of which nothing is known, as far back as batches are remembered."""
        batches = list(self.latest.copy())
        beginnings = [began for began, _, _ in batches]
        is_any_unknown = False
        for entry in entries:
            if not (recorder.is_direct(entry) and recorder.is_unfollowed(entry)):
                continue
            created = entry["time_created_ns"]
            index = bisect.bisect(beginnings, created) - 1
            if index >= 0 and created <= batches[index][1]:
                entry["retired"] = _has_finished(batches[index][2])
                entry["state"] = "completed" if entry["retired"] else "scheduled"
            elif index >= 0 or len(batches) < _REMEMBERED:
                is_any_unknown = True
        return is_any_unknown


def _has_finished(futures: list[Any]) -> bool:
    """A result other than 0 stands for a timeout or an error."""
    try:
        return all(future.done() and future.value() == 0 for future in futures)
    except RuntimeError:  # the future holds the error itself
        return False
