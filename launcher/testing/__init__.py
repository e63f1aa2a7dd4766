"""Tests that run in several ranks, for pytest and unittest. See docs/python.md."""

from __future__ import annotations

TYPE_CHECKING = False  # every pytest session imports this package, so it imports nothing itself
if TYPE_CHECKING:
    from launcher.testing.case import DistributedTestCase

__all__ = ["DistributedTestCase"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'launcher.testing' has no attribute {name!r}")
    from launcher.testing.case import DistributedTestCase

    return DistributedTestCase
