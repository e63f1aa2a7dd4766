"""The first thing that a rank's Python does, warm or cold."""

from __future__ import annotations

import os
import sys

_BEFORE_US = frozenset(sys.modules)

from .debug import swallow  # noqa: E402

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .observer import Observer


def start(run_sitecustomize: Callable[[], None]) -> None:
    if "LAUNCH_CODE" in os.environ:
        from .relocation import redirect

        with swallow(Exception):
            redirect()
    if "LAUNCH_SCAN" in os.environ:
        from .warm.scan import answer

        answer(os.environ["LAUNCH_SCAN"], run_sitecustomize)
    elif "LAUNCH_TEMPLATE" in os.environ:
        _start_warm(int(os.environ.pop("LAUNCH_TEMPLATE")), run_sitecustomize)
    else:
        with swallow(Exception):  # observing never fails the job
            _observer().start()
        _forget_shadowed(os.path.dirname(sys.argv[0]) if getattr(sys, "argv", None) else "")
        run_sitecustomize()


def _observer() -> Observer:
    from .observer import Observer

    observer = Observer()
    observer.install()
    return observer


def _start_warm(link: int, run_sitecustomize: Callable[[], None]) -> None:
    """Become the template. Returns only in a rank."""
    template = None
    with swallow(BaseException):
        from .warm.template import Template

        template = Template(link, _observer())
        _forget_shadowed(template.order["folder"])
    if template is None:
        os._exit(1)  # going on would run the script in a process that is no rank
    template.run(run_sitecustomize)


def _forget_shadowed(folder: str) -> None:
    """The user's `random.py` must win over the module of that name that only we imported."""
    tops = {name.partition(".")[0] for name in sys.modules.keys() - _BEFORE_US}
    for top in tops - set(sys.builtin_module_names):
        base = os.path.join(folder, top)
        if os.path.exists(f"{base}.py") or os.path.exists(f"{base}/__init__.py"):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
