"""`dataclass(frozen=True)` for the many small records that every start has to define.

Python compiles six methods for each, which took a fifth of the time to start a job. This has it
compile only `__init__`, and shares the others among all classes.
"""

import dataclasses
import operator
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]


def _add_shared_methods(kind: Any) -> None:
    fields = dataclasses.fields(kind)
    compared = operator.attrgetter("__class__", *(each.name for each in fields if each.compare))
    hashed = [each.name for each in fields if each.compare and each.hash is not False]
    shown = [each.name for each in fields if each.repr]
    key = operator.attrgetter("__class__", *hashed)

    def equal(one: object, other: object) -> bool:
        return type(one) is type(other) and compared(one) == compared(other)

    def as_text(record: object) -> str:
        values = ", ".join(f"{name}={getattr(record, name)!r}" for name in shown)
        return f"{type(record).__qualname__}({values})"

    kind.__eq__, kind.__repr__ = equal, as_text
    kind.__hash__ = lambda record: hash(key(record))


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(*, frozen: bool, kw_only: bool = False) -> Any:
        """Only the type checker keeps an instance from being changed."""

        def define(kind: type) -> type:
            kind.__doc__ = kind.__doc__ or kind.__name__  # or one is made from its signature
            dataclasses.dataclass(kind, eq=False, repr=False, kw_only=kw_only)
            _add_shared_methods(kind)
            return kind

        return define
