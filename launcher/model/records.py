"""Dataclasses to and from JSON values, for files and for messages between processes."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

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


class Garbled(Exception):
    """Some bytes are not a message."""


class Codec(Generic[T]):
    """Turns each dataclass of a union into a line of JSON that names its type, and back."""

    def __init__(self, union: Any) -> None:
        self.kinds = {kind.__name__.lower(): kind for kind in typing.get_args(union)}

    def encode(self, message: T) -> bytes:
        fields = {"type": type(message).__name__.lower(), **_without_defaults(message)}
        return json.dumps(fields, default=_without_defaults, separators=(",", ":")).encode() + b"\n"

    def decode(self, line: bytes) -> T:
        try:
            fields = _checked(json.loads(line, parse_constant=_not_a_number), dict)
            return typing.cast(T, load(self.kinds[fields["type"]], fields))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise Garbled(f"{type(error).__name__}: {error}"[:200]) from None


def _not_a_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _without_defaults(record: Any) -> dict[str, Any]:
    defaults = _defaults(record.__class__)
    return {name: value for name, value in vars(record).items() if value != defaults[name]}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind)}


def _checked(data: Any, *kinds: type) -> Any:
    if not isinstance(data, kinds):
        raise TypeError(f"expected {kinds[0].__name__}, not {type(data).__name__}")
    return data


def _one_of(data: Any, choices: tuple[Any, ...]) -> Any:
    if data not in choices:
        raise TypeError(f"expected one of {choices}")
    return data


@functools.cache
def _field_loaders(kind: Any) -> dict[str, Callable[[Any], Any]]:
    hints = typing.get_type_hints(kind)
    return {field.name: _loader(hints[field.name]) for field in dataclasses.fields(kind)}


@functools.cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):

        def load_record(data: Any) -> Any:
            parts, given = _field_loaders(kind), _checked(data, dict)
            return kind(**{key: parts[key](item) for key, item in given.items() if key in parts})

        return load_record
    if origin in (list, tuple):
        each = _loader(args[0])
        return lambda data: origin(map(each, _checked(data, list, tuple)))
    if origin is dict:
        value = _loader(args[1])
        return lambda data: {key: value(item) for key, item in _checked(data, dict).items()}
    if origin in (types.UnionType, typing.Union) and args[1:] == (type(None),):
        present = _loader(args[0])
        return lambda data: None if data is None else present(data)
    if origin is typing.Literal:
        return lambda data: _one_of(data, args)
    if kind in (str, int, bool):
        return lambda data: data if type(data) is kind else _checked(data, kind)
    if kind is float:
        return lambda data: _checked(data, float, int)
    return lambda data: data
