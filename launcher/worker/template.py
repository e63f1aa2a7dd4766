"""Warm start: import once, then fork the ranks.

The template is the job's own command, `python -u train.py ...`, held inside `sitecustomize`. A
forked rank simply returns from there, and the interpreter goes on to run the script. So
`__main__`, `sys.path[0]`, tracebacks and the way it exits are Python's own.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import random
import re
import signal
import socket
import sys
import warnings
from collections.abc import Callable

from .kernel import die_with_parent
from .scan import Scan
from .teardown import Teardown
from .tripwires import Tripwires, fork, trial_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .observer import Observer

# The script may set a variable after `import torch`, for a module that is loaded later still.
_SETS = rb"""(?:setdefault|putenv)\(\s*["']NAME["']|\bNAME["']?\]?\s*(?:\+?=(?!=)|:\s)"""


class Template:
    def __init__(self, settings: str, observer: Observer | None) -> None:
        self.settings = json.loads(settings)
        self.observer = observer
        self.link = socket.socket(fileno=self.settings["fd"])
        self.is_rank = False
        self.preloaded: list[str] = []
        self.argv_head = sys.argv[:1]
        target = self.settings["target"]
        is_module = self.settings["is_module"]
        self.folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        self.on_path = False
        self.scan: Scan | None = None
        self.teardown = Teardown(observer.holders if observer else [])
        self.wires = Tripwires(set(self.settings["varying"]), self.settings["argv"], self.tripped)

    def run(self, run_sitecustomize: Callable[[], None]) -> None:
        """Returns only in a rank."""
        try:
            gc.disable()
            self.wires.armed = True
            run_sitecustomize()
            if not self.is_rank:
                self.preload()
        except BaseException as error:
            if not self.is_rank:
                os._exit(1)
            if isinstance(error, KeyboardInterrupt):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGINT)
            if self.scan is None:
                raise  # the user's sitecustomize failed: let Python say so, as it does cold
            # Otherwise the script will try the import again, and get the error itself.
        finally:
            if self.on_path and self.folder in sys.path:
                sys.path.remove(self.folder)  # the interpreter is about to add it

    def preload(self) -> None:
        site = sys.modules["site"]
        if site.ENABLE_USER_SITE:
            site.execusercustomize()
        if self.is_rank:
            return
        self.on_path = not getattr(sys.flags, "safe_path", False)
        if self.on_path:
            sys.path.insert(0, self.folder)
        self.wires.armed = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # each rank compiles the script, and warns, itself
            self.scan = Scan(self.settings["target"], self.settings["is_module"])
        for statement in self.statements(self.scan):
            if len(self.preloaded) == self.settings["limit"]:
                break
            self.wires.armed = True
            try:
                exec(statement, {})
            except BaseException as error:
                if self.is_rank:
                    raise
                self.back_out(f"`{statement}` raises {type(error).__name__}")
            if self.is_rank:
                return
            self.wires.armed = False
            if problem := self.wires.leftovers():
                self.back_out(f"`{statement}` {problem}")
            self.preloaded.append(statement)
        self.serve(self.settings["why"] or self.scan.stopped)

    def statements(self, scan: Scan) -> Any:
        yield from scan.statements
        source = b"\n".join(scan.sources.values())

        def check(name: str) -> None:
            word = os.fsencode(name)
            if word in source and re.search(_SETS.replace(b"NAME", re.escape(word)), source):
                self.back_out(f"the script sets {name}, which a later import reads")

        for module, pattern in self.settings["late"].items():
            needed = module.partition(".")[0] in sys.modules and re.search(pattern.encode(), source)
            if needed and b"dotenv" not in source:
                self.wires.on_read = check
                yield f"import {module}"

    def say(self, **message: object) -> None:
        self.link.send(json.dumps(message).encode())

    def back_out(self, why: str) -> NoReturn:
        """An import cannot be undone, so ask for a new template that stops short of it."""
        self.say(limit=len(self.preloaded), why=why)
        os._exit(0)

    def tripped(self, why: str) -> None:
        """Fork the ranks from the middle of an import, which each then finishes for itself."""
        self.wires.remove()
        # The import may be holding a lock that a fork handler wants, as ThreadPoolExecutor does.
        handler = signal.signal(signal.SIGALRM, lambda number, frame: self.back_out(why))
        signal.alarm(2)
        trial_fork()
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        self.serve(why)

    def serve(self, stopped: str | None) -> None:
        """Fork ranks on request. Returns only in a rank."""
        try:
            self.wires.remove()
            if problem := self.wires.leftovers():
                self.back_out(f"an import {problem}")
            sys.stdout.flush()
            sys.stderr.flush()
            self.teardown.freeze()
            self.say(preloaded=self.preloaded, stopped=stopped)
            while not self.is_rank:
                self.fork_batch()
        except BaseException:
            os._exit(1)

    def fork_batch(self) -> None:
        # The descriptors: a file of requests, a gate, then each rank's stdout and stderr.
        message, fds, _, _ = socket.recv_fds(self.link, 16, 250)
        if not message or (self.scan and self.scan.changed()):
            os._exit(0)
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
        self.say(pids=json.loads(os.read(reader, 65536)))
        os.close(reader)

    def become(self, request: dict[str, Any], gate: int) -> None:
        self.link.close()
        os.setsid()
        if not os.read(gate, 1):  # the agent never learned of us, and will start another
            os._exit(1)
        os.close(gate)
        die_with_parent()
        if request["cpus"]:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, request["cpus"])
        os.environ.update(request["env"])
        sys.argv[:] = [*self.argv_head, *request["args"]]
        sys.argv = list(sys.argv) if self.settings["argv"] else sys.argv
        importlib.invalidate_caches()
        self.is_rank = True
        _reseed()
        if self.observer:
            for callback in self.observer.after_fork:
                with contextlib.suppress(Exception):
                    callback()
            self.observer.start()
        self.teardown.in_rank()
        gc.enable()


def _reseed() -> None:
    """What was seeded from entropy at import, or every rank would draw the same numbers."""
    with contextlib.suppress(KeyError, AttributeError):
        numpy = sys.modules["numpy.random"]
        generator = numpy.mtrand._rand._bit_generator
        if generator._seed_seq is not None:  # None once someone has chosen a seed
            numpy.seed()
    generator = getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None)
    if isinstance(generator, random.Random):
        generator.seed()
