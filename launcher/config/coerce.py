"""Turn a loosely typed value from YAML or the command line into the type that a key declares."""

import functools
import types
import typing
from typing import Annotated, Any, Literal

from launcher.errors import suggest
from launcher.model import values


@functools.cache
def hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def coerce(kind: Any, value: Any) -> Any:
    """Raises ValueError with a sentence that says what the key takes."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return args[1](value)
    if origin in (types.UnionType, typing.Union):
        return None if value is None and type(None) in args else coerce(args[0], value)
    if origin is list:
        items = [] if value is None else value if isinstance(value, list) else [value]
        if isinstance(value, str) and args[0] is not str:
            items = value.split(",")
        return [coerce(args[0], item) for item in items]
    if origin is dict:
        if not isinstance(value, dict | None):
            raise ValueError("It takes a mapping of names to values.")
        return {values.text(key): coerce(args[1], item) for key, item in (value or {}).items()}
    if kind is Any:
        return value
    if value is None:
        raise ValueError("It needs a value.")
    if origin is Literal:
        if value not in args:
            raise ValueError(suggest(values.text(value), args))
        return value
    if kind is float:
        try:
            return float(values.text(value))
        except ValueError:
            raise ValueError("It takes a number.") from None
    parsers: dict[Any, Any] = {bool: values.boolean, int: values.integer, str: values.text}
    if kind not in parsers:
        raise ValueError(f"Its plugin declares the type {kind}, which config keys cannot have.")
    return parsers[kind](value)
