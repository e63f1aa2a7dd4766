"""A declarative launcher for distributed PyTorch and JAX jobs. See docs/python.md."""

from __future__ import annotations

TYPE_CHECKING = False  # every pytest session imports this package, so it imports nothing itself
if TYPE_CHECKING:
    from launcher.api import JobFailed, LaunchError, Result, plan, run

__all__ = ["JobFailed", "LaunchError", "Result", "plan", "run"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    from launcher import api

    return getattr(api, name)
