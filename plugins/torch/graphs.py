"""Runs inside ranks: notices CUDA graphs and symmetric memory, which no flight recorder sees."""

from __future__ import annotations

import functools
import time
from _thread import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from launcher.hookspecs import Observer


class Graphs:
    def __init__(self, observer: Observer, counts: Callable[[], object]) -> None:
        """`counts` gives a value that changes with every collective."""
        self.observer, self.counts = observer, counts
        self.replays = 0
        self.has_symmetric_memory = False
        self.lock = allocate_lock()
        """Held while the recorder asks CUDA about its events, which would break a capture."""
        self.capture: tuple[int, object] | None = None
        """Of the one that is under way: when it began, and the counts then."""
        self.captured: list[tuple[int, int]] = []
        """The spans of time in which collectives were captured, and so never ran."""

    def watch(self, kind: Any) -> None:
        """Patch `torch.cuda.CUDAGraph` or `torch.accelerator.Graph`."""
        begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                self.capture = time.time_ns(), self.counts()
            try:
                return begin(*args, **kwargs)
            except BaseException:
                self.capture = None
                raise

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                self._after_capture()

        @functools.wraps(replay)
        def count_replay(*args: Any, **kwargs: Any) -> Any:
            self.replays += 1
            return replay(*args, **kwargs)

        kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, count_replay

    def _after_capture(self) -> None:
        capture, self.capture = self.capture, None
        if capture and capture[1] != self.counts():
            self.captured.append((capture[0], time.time_ns()))
            self.observer.is_blind = True
            self.observer.notice(
                "collectives inside CUDA graphs are not recorded, so a wait in one is judged by "
                "the ranks' stacks alone"
            )

    def watch_symmetric_memory(self, c10d: Any) -> None:
        """Its ranks, and NVSHMEM's, wait for each other inside kernels of their own."""
        kind = getattr(c10d, "_SymmetricMemory", None)
        if kind is None:
            return
        meet = kind.rendezvous

        def rendezvous(*args: Any, **kwargs: Any) -> Any:
            if not self.has_symmetric_memory:
                self.has_symmetric_memory = self.observer.is_blind = True
                self.observer.notice(
                    "waits in symmetric memory are not recorded, so one is judged by the ranks' "
                    "stacks alone"
                )
            return meet(*args, **kwargs)

        rendezvous.__doc__ = meet.__doc__
        kind.rendezvous = staticmethod(rendezvous)

    def was_captured(self, entry: dict[str, Any]) -> bool:
        return any(began <= entry["time_created_ns"] <= ended for began, ended in self.captured)
