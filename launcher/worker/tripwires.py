"""Notice when an import in the template does something that each rank must do for itself.

Most such things can be seen coming, and `tripped` then forks the ranks just before. Native
threads and open descriptors are seen only afterwards, by `leftovers`.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable

from .frames import is_library
from .kernel import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These draw entropy, read the pid or probe the machine while they load. What they keep is either
# harmless to share, or is reseeded after the fork.
_KNOWN = {
    "numpy", "scipy", "pandas", "pyarrow", "sklearn", "sympy", "networkx", "matplotlib", "PIL",
    "torch", "torchvision", "jax", "jaxlib", "transformers", "huggingface_hub", "datasets",
    "accelerate", "multiprocess", "dill", "joblib", "filelock", "fsspec", "psutil", "tqdm",
    "urllib3", "requests", "httpx", "aiohttp", "rich", "pkg_resources", "setuptools", "_pytest",
    "hydra", "omegaconf", "cloudpickle", "cffi", "ml_dtypes", "regex",
}  # fmt: skip
_ACTIONS = {
    "socket.connect": "opens a connection",
    "socket.bind": "opens a port",
    "subprocess.Popen": "starts a process",
    "os.system": "starts a process",
    "os.fork": "starts a process",
    "os.mkdir": "makes a folder",
    "open": "writes a file",
}
_ALWAYS = {
    "tempfile.mkdtemp": "makes a temporary folder",
    "tempfile.mkstemp": "makes a temporary file",
}
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class Tripwires:
    def __init__(self, varying: set[str], argv_varies: bool, tripped: Callable[[str], None]):
        self.armed = False
        self.tripped = tripped
        self.undo: list[tuple[Any, str, Any, Any]] = []
        self.descriptors = descriptors()

        self.on_read: Callable[[str], None] = lambda name: None

        def is_varying(environ: object, key: object) -> str | None:
            name = os.fsdecode(key) if isinstance(key, bytes) else str(key)
            if sys._getframe(2).f_code.co_name != "__iter__":  # not a copy of them all
                self.on_read(name)
            return f"reads {name}" if name in varying else None

        def unless_known(what: str) -> Callable[..., str | None]:
            return lambda *args, **kwargs: None if is_known(_importing()) else what

        self.patch(type(os.environ), "__getitem__", is_varying)
        self.patch(threading.Thread, "start", lambda thread: "starts a thread")
        self.patch(random.Random, "seed", _if_unseeded(unless_known("draws a random seed")))
        for owner, name in ((os, "urandom"), (random, "_urandom")):
            self.patch(owner, name, unless_known("draws a random seed"))
        for name in ("seed", "random", "randint", "getrandbits", "choice", "choices", "randrange"):
            self.patch(random, name, unless_known("uses the global random generator"))
        self.patch(os, "getpid", unless_known("reads its process id"))
        if argv_varies:
            sys.argv = _watched(sys.argv, lambda: self.trip("reads sys.argv"))
        sys.addaudithook(self.audit)

    def trip(self, what: str | None) -> None:
        if what and self.armed:
            self.tripped(f"{_importing()} {what} when it is imported")

    def patch(self, owner: Any, name: str, check: Callable[..., str | None]) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.armed:
                self.trip(check(*args, **kwargs))
            return original(*args, **kwargs)

        # A library may keep this as a class attribute, where a function would become a method.
        wrapper = watched if isinstance(owner, type) else _Unbound(watched, original)
        setattr(owner, name, wrapper)
        self.undo.append((owner, name, original, wrapper))

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.armed:
            return
        if event == "exec":
            path = getattr(args[0], "co_filename", "")
            if path.endswith(".py") and not is_library(path) and os.path.exists(path):
                self.tripped(f"{os.path.basename(path)} is the user's own, and runs in each rank")
        elif event in _ALWAYS:
            self.trip(_ALWAYS[event])
        elif event in _ACTIONS:
            if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
                return
            if isinstance(args[0], int) or "__pycache__" in str(args[0]) or args[0] == os.devnull:
                return
            self.trip(None if is_known(_importing()) else _ACTIONS[event])

    def remove(self) -> None:
        self.armed = False
        for owner, name, original, wrapper in self.undo:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def leftovers(self) -> str | None:
        """What the imports so far have left that a fork would break or share."""
        if not os.path.isdir("/proc/self/task"):
            return "cannot be checked here"
        for fd, target in descriptors().items():
            if self.descriptors.get(fd) != target and target not in (os.devnull, "/dev/urandom"):
                return f"keeps {target} open"
        if _threads():
            # A pool that copes with forks, as OpenBLAS's does, ends its threads before each one.
            trial_fork()
            if left := _threads():
                return f"leaves a thread running ({left[0]})"
        return None


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads, which `leftovers` vouches for
        return os.fork()


def trial_fork() -> None:
    pid = fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)


class _Unbound:
    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        self._function, self.__wrapped__ = function, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def _if_unseeded(check: Callable[..., str | None]) -> Callable[..., str | None]:
    return lambda generator, a=None, *rest, **more: check() if a is None else None


def _watched(items: list[str], on_read: Callable[[], None]) -> list[str]:
    def reading(name: str) -> Callable[..., Any]:
        def method(self: list[str], *args: Any) -> Any:
            on_read()
            return getattr(list, name)(self, *args)

        return method

    names = ("__getitem__", "__iter__", "__contains__", "__len__", "__repr__", "index", "copy")
    watched: list[str] = type("list", (list,), {name: reading(name) for name in names})(items)
    return watched


def _importing() -> str:
    """The module whose top-level code is running."""
    frame: Any = sys._getframe()
    while frame is not None and not (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") is not None
    ):
        frame = frame.f_back
    return str(frame.f_globals["__name__"]) if frame else "a module"


def is_known(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _KNOWN or (
        top != "sitecustomize" and top in getattr(sys, "stdlib_module_names", ())
    )


def _threads() -> list[str]:
    names = []
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]
