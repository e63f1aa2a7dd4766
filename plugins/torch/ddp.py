"""Runs inside ranks: counts DDP's forward passes, and those of them that a backward pass follows.

Set beside other ranks' counts, these tell unused parameters from a skipped backward pass and from
uneven data, all of which look the same to the collectives.
"""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

LOSS = "verdicts cannot tell unused parameters from a skipped backward pass or from uneven data"


class Passes:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.forwards = self.backwards = 0
        self.is_prepared = False
        self.sees_backward: bool | None = None
        """None until the first forward pass: programs without DDP keep torch's own function."""

    def watch(self, reducer_type: Any) -> None:
        prepare = reducer_type.prepare_for_backward

        def prepare_for_backward(*args: Any, **kwargs: Any) -> Any:
            if self.sees_backward is None:
                self.sees_backward = False
                with self.observer.relying(LOSS):
                    self._watch_backward(sys.modules["torch.autograd"])
            self.forwards, self.is_prepared = self.forwards + 1, True
            if not self.sees_backward:  # or else every one would look skipped
                self.backwards = self.forwards
            self.observer._calls.count_passes(self.forwards, self.backwards)
            return prepare(*args, **kwargs)

        prepare_for_backward.__doc__ = prepare.__doc__
        reducer_type.prepare_for_backward = prepare_for_backward

    def _watch_backward(self, autograd: Any) -> None:
        engine = autograd._engine_run_backward

        @functools.wraps(engine)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self.is_prepared and kwargs.get("accumulate_grad", True):
                self.backwards, self.is_prepared = self.backwards + 1, False
                self.observer._calls.count_passes(self.forwards, self.backwards)
            try:
                return engine(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise

        autograd._engine_run_backward, self.sees_backward = run_backward, True
