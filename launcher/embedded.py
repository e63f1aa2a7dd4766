"""A job that runs on behalf of a Python program: the command line's steps, without its signal
handlers, and with the guard in a process of its own."""

import codecs
import numbers
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from launcher.client import starting
from launcher.config.compose import compose
from launcher.config.interpolate import escape
from launcher.config.overrides import Override, expand
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.program import RECORD
from launcher.model.report import Report
from launcher.model.schema import GROUPS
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
Overrides = Sequence[str] | Mapping[str, object]


def read_overrides(
    overrides: Overrides, recipe: str | None = None, multirun: bool = False
) -> list[list[Override]]:
    """One list for each job. Only words can sweep: in a dict, a list is one value."""
    if isinstance(overrides, str):
        raise LaunchError(f"overrides is a list of KEY=VALUE strings. Write [{overrides!r}].")
    words = [f"+recipe={recipe}"] if recipe else []
    if isinstance(overrides, Mapping):
        return [[*expand(words, False)[0], *_from_a_dict(overrides)]]
    if not isinstance(overrides, Iterable):
        raise LaunchError("overrides is a list of KEY=VALUE strings, or a dict. Give one.")
    for word in overrides:
        if not isinstance(word, str):
            raise LaunchError(f"cannot read the override {word!r}. Write 'KEY=VALUE'.")
        words.append(word)
    return expand(words, multirun)


def _from_a_dict(overrides: Mapping[str, object]) -> Iterator[Override]:
    for written, value in overrides.items():
        if not isinstance(written, str) or not written.lstrip("+"):
            raise LaunchError(f"{written!r} is not a config key. `launch help keys` lists them.")
        key = written.lstrip("+")
        if key in GROUPS and isinstance(value, Mapping):
            if "name" in value:
                yield Override(key, _plain(key, value["name"]))
            yield from _from_a_dict({f"{key}.{k}": v for k, v in value.items() if k != "name"})
        else:
            yield Override(key, _plain(key, value))


def _plain(key: str, value: object) -> object:
    """The value as a YAML file would have given it."""
    if isinstance(value, os.PathLike):
        return escape(os.fspath(value))
    if isinstance(value, Mapping):
        return {name: _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):  # NumPy's numbers are among these
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, str):
        raise LaunchError(
            f"{key} cannot be of type {type(value).__name__}. Give text, a number or a list."
        )
    if "\0" in value:
        raise LaunchError(f"{key} cannot hold a NUL character. Remove it.")
    return str(value)


def configure(
    command: Sequence[str],
    overrides: Overrides = (),
    recipe: str | None = None,
    implied: Mapping[str, object] = {},
) -> Job:
    code.look_afresh()
    return job_for(command, read_overrides(overrides, recipe)[0], implied)


def job_for(
    command: Sequence[str],
    overrides: Sequence[Override],
    implied: Mapping[str, object] = {},
    modules: frozenset[str] = frozenset(),
    job_file: Path | None = None,
) -> Job:
    """Call `code.look_afresh` first, once for all the jobs that are submitted together."""
    first = [Override(key, value) for key, value in implied.items()]
    config = compose(installed(), overrides, job_file, command, first)
    if config.job.watch:
        raise LaunchError("job.watch is for `launch --watch`, in a terminal. Leave it out.")
    if GENERATED_MAIN in command and config.roles:
        raise LaunchError(
            "a job with roles runs commands. Put the call in a script, and name that."
        )
    if GENERATED_MAIN in command and not config.job.observe:
        raise LaunchError(
            "a function is called by our own code in each rank, which job.observe=false turns "
            "off. Put the call in a script, and run that."
        )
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
            console.bars_share_a_line = True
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
