"""Time Python's collections of garbage.

A callback that is written in Python would change the program. The handler of a signal that came
during a collection would run inside it, and whatever that raised, such as KeyboardInterrupt, would
be dropped. So ours is put together from parts that are all written in C.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections import deque
from collections.abc import Iterator
from time import monotonic

_MOST_MARKS = 20_000


class CollectorClock:
    def __init__(self) -> None:
        self.marks: deque[float] = deque(maxlen=_MOST_MARKS)
        """When each collection began, as a negative number, and when it ended."""
        self.began: float | None = None
        self.is_installed = False

    def install(self) -> None:
        if self.is_installed:
            return
        self.is_installed = True
        clock = iter(monotonic, None)

        def noting(times: Iterator[float]) -> property:
            return property(functools.partial(next, map(self.marks.append, times)))

        phases = {"start": noting(map(operator.neg, clock)), "stop": noting(clock)}
        # The collector calls `getattr(timer, phase, info)`.
        timer = type("LaunchTimer", (), phases)()
        gc.callbacks.append(functools.partial(getattr, timer))

    def take(self) -> list[tuple[float, float]]:
        """The start and the end of each collection since the last call."""
        found = []
        for _ in range(len(self.marks)):
            mark = self.marks.popleft()
            if mark < 0:
                self.began = -mark
            elif self.began is not None:
                found.append((self.began, mark))
                self.began = None
        return found
