"""A declarative launcher for distributed PyTorch and JAX jobs. See docs/python.md."""

from __future__ import annotations

TYPE_CHECKING = False  # every pytest session imports this package, so it imports nothing itself
if TYPE_CHECKING:
    from launcher.api import Future, JobFailed, LaunchError, Result, attach, map, plan, run, submit

__all__ = ["Future", "JobFailed", "LaunchError", "Result", "attach", "map", "plan", "run", "submit"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    from launcher import api

    return getattr(api, name)
