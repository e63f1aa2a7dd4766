"""Runs inside ranks: keeps torch.compile from taking our code for the program's.

While a compiled function runs, Dynamo is offered every frame that starts, ours included. It would
trace them, count them and recompile them, and warn when it had done that too often.
"""

from __future__ import annotations

import sys
from types import CodeType, FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

LOSS = "torch.compile may count frames of ours among the program's"


def skip_our_frames(eval_frame: Any) -> None:
    """For `torch._dynamo.eval_frame`."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("_launch_worker.", "_launch_plugin")):
            for function in _functions(module, name):
                for code in _with_nested(function.__code__):
                    eval_frame.skip_code(code)


def _functions(owner: Any, module: str) -> Iterator[FunctionType]:
    """Those that a module defines, and those of its classes."""
    for value in vars(owner).values():
        if type(value) is property:
            value = value.fget
        while type(value) in (staticmethod, FunctionType) and hasattr(value, "__wrapped__"):
            value = value.__wrapped__
        if type(value) is FunctionType and value.__module__ == module:
            yield value
        elif type(value) is type and value.__module__ == module:
            yield from _functions(value, module)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)
