"""Dataclasses to and from JSON values, for files and for messages between processes."""

import base64
import dataclasses
import functools
import json
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")
_MOST_BYTES = 1 << 30


class Tagged:
    """The base of a family of records, whose JSON says which member of the family it is."""

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Any:
        raise NotImplementedError


def dump(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return _as_text(value)
    if isinstance(value, Tagged):
        return value.to_json()
    return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}


def as_plain(record: Any) -> dict[str, Any]:
    """For `json.dumps` with `default=as_plain`. It leaves out fields that have their default, and
    is much quicker than `dump` for long lists."""
    defaults = _defaults(record.__class__)
    return {name: value for name, value in vars(record).items() if value != defaults[name]}


def load(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass. Unknown keys are skipped and absent ones take their default, which is
    what lets stored files outlive the release that wrote them. Raises TypeError on a bad shape."""
    return typing.cast(T, _loader(typing.cast(Any, kind))(data))


def load_fields(kind: type[T], data: Any) -> T:
    """As `load`, when it is known which class the data is of."""
    parts, given = _field_loaders(typing.cast(Any, kind)), _checked(data, dict)
    return kind(**{key: parts[key](item) for key, item in given.items() if key in parts})


def _as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _as_bytes(text: Any) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(base64.b64decode(_checked(text, str)), _MOST_BYTES)
    except (ValueError, zlib.error) as error:
        raise TypeError(f"expected bytes: {error}") from None
    if not unpacker.eof:
        raise TypeError("expected bytes, and they are cut short or too many")
    return data


class Garbled(Exception):
    """Some bytes are not a message."""


class Codec(Generic[T]):
    """Turns each dataclass of a union into a line of JSON that names its type, and back."""

    def __init__(self, union: Any) -> None:
        self.kinds = {kind.__name__.lower(): kind for kind in typing.get_args(union)}

    def encode(self, message: T) -> bytes:
        fields = {"type": type(message).__name__.lower(), **as_plain(message)}
        return json.dumps(fields, default=_as_json, separators=(",", ":")).encode() + b"\n"

    def decode(self, line: bytes) -> T:
        try:
            fields = _checked(json.loads(line, parse_constant=_not_a_number), dict)
            return typing.cast(T, load(self.kinds[fields["type"]], fields))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise Garbled(f"{type(error).__name__}: {error}"[:200]) from None


def _not_a_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes | Tagged):
        return dump(value)
    return as_plain(value)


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
    if origin is None and isinstance(kind, type) and issubclass(kind, Tagged):
        return lambda data: kind.from_json(_checked(data, dict))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(load_fields, kind)
    if kind is bytes:
        return _as_bytes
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
