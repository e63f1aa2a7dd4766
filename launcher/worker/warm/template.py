"""The process that imports once, and forks the ranks.

The template is the job's own command, `python -u train.py ...`, held inside `sitecustomize`. A
forked rank simply returns from there, and the interpreter goes on to run the script. So
`__main__`, `sys.path[0]`, tracebacks and the way it exits are Python's own.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator

from ..debug import swallow
from ..frames import is_library, module_files
from ..kernel import die_with_parent, memory_file
from ..link import STACK_SIGNAL
from .frame_room import with_room_for_frames
from .guards import Guards, Leftovers, fork, is_imported, temporary_folders
from .late import LateImport
from .steps import FailedImport, Steps
from .teardown import Teardown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from ..observer import Observer


class Template:
    def __init__(self, link: int, observer: Observer) -> None:
        self.link = socket.socket(fileno=link)
        os.set_inheritable(link, False)
        _, (order_file, self.stacks), _, _ = socket.recv_fds(self.link, 16, 2)
        with open(order_file, "rb") as file:
            self.order: dict[str, Any] = json.load(file)
        faulthandler.register(STACK_SIGNAL, self.stacks)  # for when an import hangs
        self.observer = observer
        observer.load_plugins(self.order["observers"])
        self.thread = _thread.get_ident()
        self.is_rank = False
        self.steps_taken = 0
        self.stamps: dict[str, object] = {}
        self.is_in_late_import = False
        self.preloaded: list[str] = []
        self.late_imports: list[LateImport] = []
        self.steps = Steps()
        self.guards = Guards(self.order, self.fork_from_here)
        self.leftovers = Leftovers(observer.fork_checks)
        self.teardown = Teardown(observer, self.guards.vouching.by_user)

    def run(self, run_sitecustomize: Callable[[], None]) -> None:
        """Returns only in a rank."""
        try:
            gc.disable()
            if self.order["open_files"]:
                _limit_open_files(*self.order["open_files"])
            if self.order["standard_site"]:
                run_sitecustomize()
            if problem := self.leftovers.find():
                self.say(type="unfit", why=f"Python's own start-up {problem}")
                os._exit(0)
            self.preload()
        except BaseException as error:
            if not self.is_rank:
                self.give_up()
            # This rank was forked in the middle of an import, and that has now failed.
            if isinstance(error, KeyboardInterrupt):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGINT)
            sys.meta_path.insert(0, FailedImport(error))
        self.steps.undo()
        if not self.order["standard_site"]:
            run_sitecustomize()

    def give_up(self) -> NoReturn:
        """Exit because of the error that is being handled. The ranks then start cold."""
        with swallow(BaseException):
            raise
        os._exit(1)

    # Importing.

    @with_room_for_frames
    def preload(self) -> None:
        for step in self.order["steps"]:
            if step["action"] == "import":
                self.run_import(step)
            else:
                self.steps.run_setting(step, self.guards.varying)
            if self.is_rank:
                return
            self.steps_taken += 1
        self.run_late_imports(self.order["late"])
        self.serve(None)

    def run_import(self, step: dict[str, Any]) -> None:
        count = len(sys.modules)
        try:
            with self.guards.watching():
                self.steps.run_import(step)
        except BaseException as error:
            if self.is_rank:
                raise
            self.back_out(f"`{step['code']}` raises {type(error).__name__}")
        if self.is_rank:
            return
        if len(sys.modules) > count and (problem := self.leftovers.find()):
            self.back_out(f"`{step['code']}` {problem}")
        if variable := self.steps.overwritten():
            self.back_out(f"`{step['code']}` changes {variable}, which the program has set")
        main = sys.modules.get(self.order["main_module"])
        if main and not hasattr(main, "__path__"):  # `python -m` would warn of that
            self.back_out(f"`{step['code']}` imports the module that is to be run")
        self.preloaded.append(step["code"])

    def run_late_imports(self, names: list[str]) -> None:
        self.is_in_late_import = True
        for name in names:
            if is_imported(name.partition(".")[0]) and name not in sys.modules:
                self.run_late_import(name)
        self.guards.on_read = lambda variable: None

    def run_late_import(self, name: str) -> None:
        self.say(type="progress")
        late = LateImport(name, self.observer)

        def on_read(variable: str) -> None:
            if place := self.order["variables_set"].get(variable):
                self.back_out(f"{place} sets {variable}, which it reads")
            late.note_read(variable)

        self.guards.on_read, self.guards.stop = on_read, self.back_out
        try:
            with _output_held_back() as output, self.guards.watching():
                late.load()
        except Exception as error:
            self.back_out(f"it raises {type(error).__name__}")
        if problem := "prints something" if output else self.leftovers.find():
            self.back_out(f"it {problem}")
        for needed in set().union(*late.needs.values()):
            if needed in sys.modules and not is_imported(needed):
                self.back_out(f"it needs {needed}, which each rank finishes importing")
        late.note_effects()
        self.late_imports.append(late)

    def say(self, **message: object) -> None:
        self.link.send(json.dumps(message).encode())

    def back_out(self, why: str) -> NoReturn:
        """An import cannot be undone, so ask for a new template that stops short of it."""
        for remove in temporary_folders():
            with swallow(OSError):
                remove()
        self.say(type="backed_out", steps=self.steps_taken, late=self.is_in_late_import, why=why)
        os._exit(0)

    def fork_from_here(self, why: str) -> None:
        """Fork the ranks in the middle of an import, which each then finishes for itself."""
        self.guards.remove()
        if _thread.get_ident() != self.thread or self.leftovers.find():
            self.back_out(why)
        self.run_late_imports(self.late_imports_from_here())
        self.serve(why)

    def late_imports_from_here(self) -> list[str]:
        """Those that may go ahead of the steps that are left. Only a plugin's word covers that: a
        package of `job.preload` is safe to fork, but may set a variable that they read."""
        if self.guards.has_met_unknown_code:
            return []
        steps = self.order["steps"][self.steps_taken :]
        late = list(self.order["always_imports"].get(steps[0]["package"], []))
        by_user = self.guards.vouching.by_user
        if all(each["action"] == "import" and each["package"] not in by_user for each in steps):
            late += self.order["late"]
        return late

    # Forking.

    def serve(self, stopped: str | None) -> None:
        """Fork ranks on request. Returns only in a rank."""
        try:
            faulthandler.unregister(STACK_SIGNAL)
            os.close(self.stacks)
            sys.stdout.flush()
            sys.stderr.flush()
            if self.order["is_watched"]:
                self.stamps = _stamps(_imported_files())
            self.teardown.freeze()
            self.say(
                type="ready",
                preloaded=self.preloaded,
                costly=[name for name in self.order["costly"] if is_imported(name)],
                stopped=stopped,
                files=_own_files(),
            )
            while not self.is_rank:
                self.fork_batch()
        except BaseException:
            self.give_up()

    def fork_batch(self) -> None:
        # The descriptors: a file of requests, a gate, then each rank's stdout and stderr.
        message, fds, _, _ = socket.recv_fds(self.link, 16, 250)
        if not message:
            os._exit(0)
        if message == b"check":
            return self.say(type="checked", is_stale=_stamps(self.stamps) != self.stamps)
        with open(fds[0], "rb", closefd=False) as file:
            requests = json.load(file)
        reader, writer = os.pipe()
        # Forking twice hands the ranks to the agent, which is a subreaper: they are its children
        # as cold ranks are, and outlive us.
        middle = fork()
        if middle == 0:
            pids = []
            for index, request in enumerate(requests):
                pids.append(fork())
                if pids[-1] == 0:
                    os.dup2(fds[2 + 2 * index], 1)
                    os.dup2(fds[3 + 2 * index], 2)
                    for fd in (reader, writer, fds[0], *fds[2:]):
                        os.close(fd)
                    self.become(request, gate=fds[1])
                    return
            os.write(writer, json.dumps(pids).encode())
            os._exit(0)
        for fd in (writer, *fds):
            os.close(fd)
        if os.waitpid(middle, 0)[1] != 0:
            os._exit(1)
        self.say(type="forked", pids=json.loads(os.read(reader, 65536)))
        os.close(reader)

    def become(self, request: dict[str, Any], gate: int) -> None:
        self.link.close()
        os.setsid()
        if not os.read(gate, 1):  # the agent never learned of us, and will start another
            os._exit(1)
        os.close(gate)
        die_with_parent()
        if request["cpus"]:
            with swallow(OSError):
                os.sched_setaffinity(0, request["cpus"])
        self.steps.give_variables(request["env"])
        own_arguments = len(sys.argv) - 1
        if own_arguments and hasattr(sys, "orig_argv"):
            sys.orig_argv[-own_arguments:] = request["args"]
        sys.argv[1:] = request["args"]
        _forget_listings()
        self.is_rank = True
        for callback in self.observer.after_fork:
            with swallow(Exception):
                callback()
        for late in reversed(self.late_imports):
            late.hide()
        self.observer.start()
        self.teardown.in_rank()
        gc.enable()


@contextlib.contextmanager
def _output_held_back() -> Iterator[bytearray]:
    """Collect what is written to stdout and stderr, instead of letting it through."""
    output, file = bytearray(), memory_file("launch-output")
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    for fd in saved:
        os.dup2(file, fd)
    try:
        yield output
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for fd, original in saved.items():
            os.dup2(original, fd)
            os.close(original)
        output += os.pread(file, 4096, 0)
        os.close(file)


def _forget_listings() -> None:
    """Have imports see files that are newer than the template."""
    if "importlib.metadata" in sys.modules:
        importlib.invalidate_caches()
        return
    # In newer Pythons that call would import it, and with it any random.py of the user's.
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None or not os.path.isabs(entry):
            del sys.path_importer_cache[entry]
        elif hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()


def _limit_open_files(soft: int, hard: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _own_files() -> list[str]:
    """The user's files among those preloaded. A restart needs a new template if one is edited."""
    return [file for file in module_files() if not is_library(file)]


def _imported_files() -> list[str]:
    """With the places where a new file would change an import: the folders that packages are
    installed in, and in the user's own folders the names that would hide a module."""
    paths = module_files()
    names = [name for name in sys.modules if "." not in name]
    for entry in sys.path:
        if is_library(f"{entry}/"):
            paths.append(entry)
        else:
            paths += [os.path.join(entry, f"{name}.py") for name in names]
            paths += [os.path.join(entry, name, "__init__.py") for name in names]
    return paths


def _stamps(paths: Iterable[str]) -> dict[str, object]:
    found: dict[str, object] = dict.fromkeys(paths)
    for path in found:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return found
