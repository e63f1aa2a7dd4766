"""Hear when a built-in function is called, without the program being able to tell."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class StandIn:
    """Takes a built-in's place in its module. It pickles by name, does not become a method when
    it is stored in a class, and passes `inspect.isbuiltin`, as the original does."""

    def __init__(self, module: ModuleType, name: str, before: Callable[..., object]) -> None:
        """`before` gets each call's arguments first. What it returns lives as long as the call's
        frame does."""
        self.__wrapped__ = original = getattr(module, name)
        self.__module__ = module.__name__
        self.__doc__ = original.__doc__
        self._before = before
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _kept = self._before(*args)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return str(self.__name__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return BuiltinFunctionType
