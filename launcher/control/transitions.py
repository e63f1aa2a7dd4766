"""A state machine's table: for each kind of state, the kinds that may follow it."""

from collections.abc import Mapping
from typing import TypeVar

_State = TypeVar("_State")
Table = Mapping[type, tuple[type, ...]]


def checked(table: Table, state: object, following: _State) -> _State:
    """Returns `following`. A transition that the table lacks is a bug."""
    assert isinstance(following, table[type(state)]), (
        f"{type(following).__name__} cannot follow {type(state).__name__}"
    )
    return following
