"""Spare the template's imports a cost of CPython 3.11 and later.

Python keeps frames in blocks of 16 KiB. A call that crosses the end of one maps another, and its
return unmaps that again. Imports nest deeply, so importing torch does this over ten thousand times.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    Function = TypeVar("Function", bound=Callable[..., object])

_WORDS = 1 << 16


def with_room_for_frames(function: Function) -> Function:
    """Give a function a huge frame. Its block is rounded up to twice that size, and everything that
    it calls fits in the other half. Pages that are not used cost nothing."""
    function.__code__ = function.__code__.replace(co_stacksize=_WORDS)
    return function
