"""Dataclasses to and from JSON values, for files and for messages between agents."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def dump(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}


def load(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass. Unknown keys are skipped and absent ones take their default, which is
    what lets stored files outlive the release that wrote them. Raises TypeError on a bad shape."""
    return typing.cast(T, _loader(typing.cast(Any, kind))(data))


def _checked(data: Any, *kinds: type) -> Any:
    if not isinstance(data, kinds):
        raise TypeError(f"expected {kinds[0].__name__}, not {type(data).__name__}")
    return data


@functools.cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        parts = {field.name: _loader(hints[field.name]) for field in dataclasses.fields(kind)}
        return lambda data: kind(
            **{key: parts[key](item) for key, item in _checked(data, dict).items() if key in parts}
        )
    if origin in (list, tuple):
        each = _loader(args[0])
        return lambda data: origin(map(each, _checked(data, list, tuple)))
    if origin is dict:
        value = _loader(args[1])
        return lambda data: {key: value(item) for key, item in _checked(data, dict).items()}
    if origin in (types.UnionType, typing.Union) and args[1:] == (type(None),):
        present = _loader(args[0])
        return lambda data: None if data is None else present(data)
    if kind in (str, int, bool):
        return lambda data: _checked(data, kind)
    if kind is float:
        return lambda data: _checked(data, float, int)
    return lambda data: data
