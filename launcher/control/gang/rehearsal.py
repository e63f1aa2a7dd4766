"""Decide when a gang has made the steps of job.stop_after_steps.

A rank says so at a point where it is saving nothing, and then stays there for a moment.
"""

from collections.abc import Mapping

from launcher.model.samples import Samples

_FOR_THE_OTHER_RANKS = 60
"""Seconds. Some may never make so many steps."""


class Rehearsal:
    def __init__(self, samples: Mapping[int, Samples]) -> None:
        self.samples = samples
        self.done: set[int] = set()
        self.first_done_at: float | None = None

    def hear(self, rank: int, clock: float) -> None:
        self.done.add(rank)
        if self.first_done_at is None:
            self.first_done_at = clock

    def _training(self) -> set[int]:
        return {rank for rank, own in self.samples.items() if not own.steps_are_calls}

    @property
    def has_begun(self) -> bool:
        return bool(self.done or self._training())

    def is_over(self, clock: float) -> bool:
        if self.first_done_at is None:
            return False
        return self._training() <= self.done or clock - self.first_done_at >= _FOR_THE_OTHER_RANKS
