"""A sweep's folder: which trials it has, and where the run of each is."""

import contextlib
import dataclasses
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import LaunchError
from launcher.model import records
from launcher.runs.directory import INFO, RunDir
from launcher.runs.files import read_json, write_file, write_json
from launcher.runs.start import Start

SWEEP_FILE = "sweep.json"
TRIAL = "LAUNCH_TRIAL"
"""The variable that has a trial's number, from 1."""


@dataclass(frozen=True)
class Trial:
    parameters: tuple[str, ...]
    """The overrides in which it differs from the others."""
    overrides: tuple[str, ...] = ()
    run_dir: str | None = None
    """From the sweep's folder. None until it has been started."""
    wanted_dir: str | None = None
    """Its run.dir, if it has one, or the folder that its future has been promised."""


@dataclass(frozen=True)
class _Contents:
    created: float
    trials: tuple[Trial, ...]


class SweepDir:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path / SWEEP_FILE
        self.as_a_run = RunDir(path)
        """It is claimed by whoever runs it, and takes requests, as a run directory does."""

    def starts(self) -> list[Start]:
        return Start.all(self.as_a_run)

    def is_being_run(self) -> bool:
        return any(start.is_live() for start in self.starts()[-1:])

    def remove(self) -> None:
        """Anything that the user has put there stays."""
        ours = [*map(self.config, range(len(self.trials()))), self.path / "console.log"]
        for path in (*ours, self.path / ".gitignore", self.file):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.as_a_run.own, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def create(self, trials: Sequence[Trial], configs: Sequence[str]) -> None:
        for number, config in enumerate(configs):
            write_file(self.config(number), config.encode())
        write_json(self.file, records.dump(_Contents(time.time(), tuple(trials))))

    def _read(self) -> _Contents:
        try:
            return records.load(_Contents, read_json(self.file))
        except TypeError as error:
            raise LaunchError(f"{self.file} is damaged: {error}.") from None

    def trials(self) -> tuple[Trial, ...]:
        return self._read().trials

    def config(self, number: int) -> Path:
        return self.path / f"trial_{number}.yaml"

    def run_of(self, trial: Trial) -> RunDir | None:
        """None if it has not been started, or has been removed."""
        if trial.run_dir is None:
            return None
        path = Path(os.path.normpath(self.path / trial.run_dir))
        return RunDir(path) if os.path.exists(RunDir(path).record / INFO) else None

    def started(self, number: int, run: RunDir) -> None:
        contents = self._read()
        trials, run_dir = list(contents.trials), os.path.relpath(run.path, self.path)
        trials[number] = dataclasses.replace(trials[number], run_dir=run_dir)
        write_json(self.file, records.dump(_Contents(contents.created, tuple(trials))))
        self.drop_call(number)  # its run has a copy

    # What is kept for a trial until it starts.

    def _kept(self, number: int, what: str) -> Path:
        return self.as_a_run.own / "trials" / f"{number}.{what}"

    def enqueue(self, number: int, call: Mapping[str, bytes]) -> None:
        """`call` has the files for its run's `call` folder. From now on it can be withdrawn."""
        self._kept(number, "call").mkdir(parents=True)
        for name, data in call.items():
            write_file(self._kept(number, "call") / name, data, private=True)
        self._kept(number, "turn").touch()

    def call(self, number: int) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in self._kept(number, "call").glob("*")}

    def withdraw(self, number: int) -> bool:
        """Returns whether it will not start. Of this and `take_turn`, only one can succeed."""
        with contextlib.suppress(FileNotFoundError):
            self._kept(number, "turn").rename(self._kept(number, "withdrawn"))
            self.drop_call(number)
        return self.is_withdrawn(number)

    def give_up(self, number: int) -> None:
        """For whoever runs the sweep, and has been cancelled before it started this trial."""
        if self.file.exists() and not self.problem(number):
            self._kept(number, "withdrawn").parent.mkdir(parents=True, exist_ok=True)
            self._kept(number, "withdrawn").touch()

    def drop_call(self, number: int) -> None:
        shutil.rmtree(self._kept(number, "call"), ignore_errors=True)

    def is_withdrawn(self, number: int) -> bool:
        return self._kept(number, "withdrawn").exists()

    def take_turn(self, number: int) -> bool:
        """Returns whether the trial may start."""
        self._kept(number, "turn").unlink(missing_ok=True)
        return not self.is_withdrawn(number)

    def reinstate(self, number: int) -> None:
        """Forget what has kept it from starting."""
        for what in ("withdrawn", "problem"):
            self._kept(number, what).unlink(missing_ok=True)

    def note_problem(self, number: int, problem: str) -> None:
        self._kept(number, "problem").parent.mkdir(parents=True, exist_ok=True)
        write_file(self._kept(number, "problem"), problem.encode(errors="replace"))

    def problem(self, number: int) -> str:
        """Why it could not start. Empty if that has not happened."""
        try:
            return self._kept(number, "problem").read_text()
        except FileNotFoundError:
            return ""
