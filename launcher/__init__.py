"""A declarative launcher for distributed PyTorch and JAX jobs. See docs/python.md."""

from __future__ import annotations

TYPE_CHECKING = False  # every pytest session imports this package, so it imports nothing itself
if TYPE_CHECKING:
    from launcher.api import Future, JobFailed, LaunchError, Result, attach, plan, run, submit
    from launcher.api import map as map

# Without `map`, which `import *` would put in the place of Python's own.
__all__ = ["Future", "JobFailed", "LaunchError", "Result", "attach", "plan", "run", "submit"]
_NAMES = (*__all__, "map")


def __dir__() -> list[str]:
    return sorted({*globals(), *_NAMES})


def __getattr__(name: str) -> object:
    if name not in _NAMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    from launcher import api

    return getattr(api, name)
