"""Runs inside ranks: counts DDP's forward passes, and those of them that a backward pass follows.

Set beside other ranks' counts, these tell unused parameters from a skipped backward pass and from
uneven data, all of which look the same to the collectives.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer


def count_passes(observer: Observer, reducer_type: Any) -> None:
    prepare = reducer_type.prepare_for_backward
    forwards = backwards = 0
    is_prepared = False
    engine: Any = None

    def prepare_for_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal forwards, is_prepared, engine
        if engine is None:  # programs without DDP keep torch's own function
            autograd: Any = sys.modules["torch.autograd"]
            engine, autograd._engine_run_backward = autograd._engine_run_backward, run_backward
        forwards, is_prepared = forwards + 1, True
        observer._calls.count_passes(forwards, backwards)
        return prepare(*args, **kwargs)

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal backwards, is_prepared
        if is_prepared and kwargs.get("accumulate_grad", True):
            backwards, is_prepared = backwards + 1, False
            observer._calls.count_passes(forwards, backwards)
        try:
            return engine(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
            raise

    def hide_from_dynamo(eval_frame: Any) -> None:
        for function in (prepare_for_backward, run_backward):
            eval_frame.skip_code(function.__code__)

    prepare_for_backward.__doc__ = prepare.__doc__
    reducer_type.prepare_for_backward = prepare_for_backward
    observer.on_import("torch._dynamo.eval_frame", hide_from_dynamo)
