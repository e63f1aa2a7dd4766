"""Runs inside ranks: tells the sampler when a step ends, and when the process waits for others."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .dispatches import Dispatches


class Pacer:
    """See `Pacer` in worker/sampler.py. A step is a program with collectives in it."""

    runs_ahead = is_on_a_device = True
    wait_for_an_optimizer: float = 0
    optimizer_steps: int | None = None

    def __init__(self, dispatches: Dispatches) -> None:
        self.dispatches = dispatches

    def steps(self) -> int:
        return sum(self.dispatches.counts.values())

    training_steps = steps

    def steps_are_calls(self) -> bool:
        return False

    def is_alone(self) -> bool:
        return False

    def is_waiting(self, frame: FrameType, is_asleep: Callable[[], bool]) -> bool:
        for dispatch in reversed(self.dispatches.latest.copy()):
            if (is_ready := dispatch.is_ready()) is not None:
                return not is_ready and not dispatch.has_failed
        return False

    def collectives(self) -> dict[str, int]:
        return dict(self.dispatches.counts)

    def settle(self, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return steps
