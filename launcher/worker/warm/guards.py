"""Notice when an import in the template comes to something that each rank must do for itself.

`Guards` sees some such things coming, while the ranks can still be forked just ahead of them.
`Leftovers` finds the rest afterwards, as a net under versions that no test has seen.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator

from .. import imports
from ..debug import swallow
from ..kernel import descriptors
from .plain import is_plain
from .vouching import Standing, Vouching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class Guards:
    def __init__(self, order: dict[str, Any], stop: Callable[[str], None]) -> None:
        self.vouching, self.stop = Vouching(order), stop
        self.varying = set(order["varying"])
        """The variables that differ between ranks or attempts."""
        self.warning_signs: dict[str, str] = order["warning_signs"]
        """By variable, what a package that finds it unset is about to do."""
        self.on_read: Callable[[str], None] = lambda name: None
        self.has_met_unknown_code = False
        """Whether an import has come to a module of the user's, or one that nobody vouches for."""
        self._methods: dict[str, Any] = {}
        self._plain: set[str] = set()
        """Packages of which only the first file has been let in, because it could be read."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        environ: Any = type(os.environ)
        get, iterate = environ.__getitem__, environ.__iter__
        self._methods = {"__getitem__": get, "__iter__": iterate}

        def watched_get(variables: object, key: Any) -> Any:
            if isinstance(key, (str, bytes)):
                self._reads(os.fsdecode(key))
            return get(variables, key)

        def watched_iterate(variables: object) -> Any:
            # A package goes through them all to find those named after it, as tqdm does TQDM_*.
            # torch does not, and some TORCH_* differ in every job.
            prefix = importing().partition(".")[0].upper() + "_"
            for name in sorted(self.varying):
                if name.startswith(prefix) and prefix != "TORCH_":
                    self._reads(name)
            return iterate(variables)

        environ.__getitem__, environ.__iter__ = watched_get, watched_iterate
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            self.remove()

    def remove(self) -> None:
        while self._methods:
            setattr(type(os.environ), *self._methods.popitem())
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _reads(self, name: str) -> None:
        if name in self.varying and self._methods:
            self.stop(f"{importing()} reads {name}, which is not the same for every rank")
        elif name in self.warning_signs and self._methods:
            if name not in self._methods["__iter__"](os.environ):  # which is not watched
                self.stop(f"{importing()} {self.warning_signs[name]}")
        self.on_read(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        parent = name.rpartition(".")[0]
        if getattr(sys.modules.get(parent), "__file__", None) and parent not in self._plain:
            return None  # inside a package that has already been let in
        spec = imports.find_spec(name, path, target, after=self)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            if self.vouching.standing(spec) not in (Standing.VOUCHED, Standing.NAMESPACE):
                _Doubtful(spec, self)  # not yet `stop`: many only ask whether it is installed
        return spec

    def before_loading(self, spec: Any) -> None:
        if not self._methods:
            return
        standing = self.vouching.standing(spec)
        if standing is Standing.OWN:
            self.has_met_unknown_code = True
            self.stop(f"{importing()} imports your {os.path.relpath(spec.origin)}")
        elif standing is Standing.BYSTANDER:  # even if the package requires it
            self.stop(f"{importing()} imports {spec.name}, which each rank has to import itself")
        elif self.vouching.is_required(spec):
            return
        elif is_plain(spec):
            self._plain.add(spec.name)
        else:
            self.has_met_unknown_code = True
            why = "which nobody vouches for (see job.preload)"
            self.stop(f"{importing()} imports {spec.name}, {why}")


class _Doubtful(imports.LoaderProxy):
    def __init__(self, spec: Any, guards: Guards) -> None:
        super().__init__(spec)
        self.guards = guards

    def create_module(self, spec: Any) -> Any:
        spec.loader = self.real
        self.guards.before_loading(spec)
        return self.real.create_module(spec)


class Leftovers:
    def __init__(self, fork_checks: list[Callable[[], str | None]]) -> None:
        self.fork_checks = fork_checks
        self.descriptors = descriptors()

    def find(self) -> str | None:
        """What the imports so far have left that a fork would break or share."""
        if not os.path.isdir("/proc/self/task"):
            return "cannot be checked here"
        for fd, target in descriptors().items():
            if self.descriptors.get(fd) != target and target not in (os.devnull, "/dev/urandom"):
                return f"keeps {target} open"
        if temporary_folders():
            return "keeps a temporary folder, which the first rank to exit would remove"
        if problem := self._trial_fork():
            return problem
        # A pool that copes with forks, as OpenBLAS's does, has ended its threads for that one.
        if threads := _threads():
            return f"leaves a thread running ({threads[0]})"
        return None

    def _trial_fork(self) -> str:
        reader, writer = os.pipe()
        pid = fork()
        if pid == 0:
            with swallow(BaseException):
                problems = (check() for check in self.fork_checks)
                os.write(writer, next(filter(None, problems), "").encode())
            os._exit(0)
        os.close(writer)
        os.waitpid(pid, 0)
        with open(reader) as problem:
            return problem.read()


def temporary_folders() -> list[Any]:
    """The finaliser of each live `tempfile.TemporaryDirectory`."""
    if "tempfile" not in sys.modules:
        return []
    cleanup = sys.modules["tempfile"].TemporaryDirectory._cleanup
    finalizers = sys.modules["tempfile"]._weakref.finalize._registry
    return [finalizer for finalizer, info in finalizers.items() if info.func == cleanup]


def fork() -> int:
    if sys.version_info < (3, 12):
        return os.fork()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads, which `Leftovers` checks
        return os.fork()


def is_imported(name: str) -> bool:
    """Whether a module has been imported to its end."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in sys.modules and not getattr(spec, "_initializing", False)


def importing() -> str:
    """The name of the module whose top-level code is running."""
    return next(modules_running(), "a preloaded package")


def modules_running() -> Iterator[str]:
    """That module, the one that has had it run, and so on outwards."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") is not None:
            yield str(frame.f_globals["__spec__"].name)
        frame = frame.f_back


def _threads() -> list[str]:
    names = []
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with swallow(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]
