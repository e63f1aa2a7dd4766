"""The first thing that a rank's Python does, warm or cold."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable

_BEFORE_US = frozenset(sys.modules)


def start(run_sitecustomize: Callable[[], None]) -> None:
    settings = os.environ.pop("LAUNCH_TEMPLATE", None)
    observer = None
    with contextlib.suppress(Exception):  # observing never fails the job
        from .observer import Observer

        observer = Observer()
        observer.load_plugins()
    if settings is None:
        _forget_shadowed(os.path.dirname(sys.argv[0]) if getattr(sys, "argv", None) else "")
        if observer:
            observer.start()
        run_sitecustomize()
        return
    try:
        from .template import Template

        template = Template(settings, observer)
        _forget_shadowed(template.folder)
    except BaseException:
        os._exit(1)
    template.run(run_sitecustomize)


def _forget_shadowed(folder: str) -> None:
    """The user's `random.py` must win over the module of that name that only we imported."""
    with contextlib.suppress(OSError):
        tops = {name.partition(".")[0] for name in sys.modules.keys() - _BEFORE_US}
        for top in tops - set(sys.builtin_module_names):
            base = os.path.join(folder, top)
            if os.path.exists(f"{base}.py") or os.path.exists(f"{base}/__init__.py"):
                for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                    del sys.modules[name]
