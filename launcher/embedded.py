"""A job that runs on behalf of a Python program: the command line's steps, without its signal
handlers, and with the guard in a process of its own."""

import codecs
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from launcher.client import starting
from launcher.config.compose import compose
from launcher.config.overrides import Override, expand
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.program import RECORD
from launcher.model.report import Report
from launcher.model.values import placeholder
from launcher.planning.prepare import prepare
from launcher.planning.remarks import remarks
from launcher.present.attached import Attached
from launcher.present.console import Console, Sink
from launcher.registry import installed
from launcher.runs.directory import RunDir
from launcher.shipping import code
from launcher.worker.frames import is_library

GENERATED_MAIN = f"{placeholder('run_dir')}/{RECORD}/call/main.py"


def configure(
    command: Sequence[str],
    overrides: Sequence[str] = (),
    recipe: str | None = None,
    implied: Mapping[str, object] = {},
    modules: frozenset[str] = frozenset(),
) -> Job:
    if isinstance(overrides, str):
        raise LaunchError(f"overrides is a list of KEY=VALUE strings. Write [{overrides!r}].")
    words = [f"+recipe={recipe}", *overrides] if recipe else list(overrides)
    first = [Override(key, value) for key, value in implied.items()]
    config = compose(installed(), expand(words, False)[0], None, command, first)
    if GENERATED_MAIN in command and config.roles:
        raise LaunchError(
            "a job with roles runs commands. Put the call in a script, and name that."
        )
    if GENERATED_MAIN in command and not config.job.observe:
        raise LaunchError(
            "a function is called by our own code in each rank, which job.observe=false turns "
            "off. Put the call in a script, and run that."
        )
    code.look_afresh()
    return prepare(config, installed(), modules)


def search_path() -> str:
    """What the caller has added to sys.path, so that ranks can import what it can."""
    own = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    kept = [path for path in own if os.path.exists(path) and not is_library(path + os.sep)]
    return os.pathsep.join(dict.fromkeys(kept))


def _python_sink(name: str) -> Sink:
    """Through sys.stdout rather than the descriptor, which a notebook would not show."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        if stream := getattr(sys, name):
            stream.write(decoder.decode(data))
            stream.flush()

    return write


class Running:
    def __init__(
        self,
        job: Job,
        files: Mapping[str, bytes] = {},
        show: bool = True,
        prefixes: Callable[[int, int], str] | None = None,
    ) -> None:
        """`files` go into the record's `call` folder before the job starts."""
        starting.check(job)
        (self.handle,) = starting.start([job], files=files)
        self.is_stopping = False
        self.shown: Attached | None = None
        if show:
            console = Console(_python_sink("stdout"), _python_sink("stderr"), shared=False)
            for line in remarks([job], os.environ):
                console.say(f"launch: {line}")
            self.shown = Attached(self.handle, console, prefixes)

    @property
    def run(self) -> RunDir:
        return self.handle.directory

    def poll(self, timeout: float = 0.02) -> Report | None:
        if report := self.handle.poll(timeout):
            if self.shown:
                self.shown.finish()
            self.handle.finish()
        return report

    def wait(self) -> Report:
        """Whatever interrupts the caller, such as Ctrl-C, ends the job first."""
        try:
            while not (report := self.poll()):
                pass
        except LaunchError:  # it has been asked to end, and cannot be reached
            if self.shown:
                self.shown.finish()
            raise
        except BaseException:
            self.stop(signal.SIGINT)
            raise
        return report

    def stop(self, number: int = signal.SIGTERM) -> Report:
        if self.poll(0) is None:
            if self.is_stopping and number == signal.SIGINT:
                self.handle.kill()
            else:
                self.handle.stop(number)
            self.is_stopping = True
        return self.wait()
