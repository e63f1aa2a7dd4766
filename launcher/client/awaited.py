"""Wait for, or cancel, a job that another process has started or has yet to start."""

import contextlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.client import cancelling, finding
from launcher.client.run import PAUSE, Run
from launcher.client.waiting import waiting_for
from launcher.diagnosis.quiet import circumstance
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.report import Report, make_report
from launcher.runs import catalog
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.runs.sweep import SWEEP_FILE, SweepDir
from launcher.worker.debug import swallow


@dataclass(frozen=True)
class Awaited:
    path: Path
    """Its run directory, which a trial has only once it has been started."""
    sweep: SweepDir | None = None
    number: int = 0
    """Its place in the sweep."""

    def has_ended(self) -> bool:
        standing = self._standing()
        if not isinstance(standing, RunDir):
            return standing is not None
        with contextlib.closing(Run.open(standing)) as run:
            return run.state.has_ended

    def wait(self, timeout: float | None = None) -> Report:
        """Returns once the job has ended and its files have been fetched. A job that cannot be
        reached is waited for. Raises TimeoutError, and leaves the job alone, after `timeout`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (standing := self._standing()) is None:
            self._check(deadline)
            time.sleep(PAUSE)
        if isinstance(standing, Report):
            return standing
        with contextlib.closing(Run.open(standing)) as run:
            self._follow(run, deadline)
            if run.routed:
                run.fetch_files()
            report = run.collect()
            if run.routed and report.state == "succeeded" and not run.has_everything():
                raise LaunchError(
                    f"{run.name} has succeeded, but not all of its results could be fetched. Try "
                    f"again when its nodes can be reached; `launch status {run.name}` says which."
                )
            return report

    def _follow(self, run: Run, deadline: float) -> None:
        run.stay()
        was_known = True
        with waiting_for(lambda: run.state.detail if run.state.name == "pending" else "", run.say):
            while not (run.state.has_ended and run.is_settled()):
                if not run.state.has_ended:
                    self._check(deadline, run.state.detail)
                if was_known and run.state.name == "unknown" and not run.routed:
                    run.say(f"still waiting for {run.name}, though {run.state.detail}")
                was_known = run.state.name != "unknown"
                run.step(PAUSE)
                run.give_up_if_hopeless(run.is_settled() and run.latest_attempt() is None)

    def cancel(self) -> bool:
        """Returns whether the job has ended as cancelled."""
        while (standing := self._standing()) is None:
            assert self.sweep
            if not self.sweep.withdraw(self.number):  # it is being started just now
                time.sleep(PAUSE)
        if isinstance(standing, Report):
            return standing.state == "cancelled"
        with contextlib.closing(Run.at(Start.latest(standing))) as run:
            return cancelling.cancel(run).name == "cancelled"

    def _check(self, deadline: float, detail: str = "") -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError(
                ": ".join(filter(None, [f"{short(self.path)} has not ended", detail]))
            )

    def _standing(self) -> RunDir | Report | None:
        """Its run, or the report of a trial that will not have one, or None while it waits."""
        sweep = self.sweep
        if sweep and sweep.file.exists():
            is_being_run = sweep.is_being_run()  # first, since its last act may be to start this
            if run := sweep.run_of(sweep.trials()[self.number]):
                return run
            if sweep.trials()[self.number].run_dir is None:
                if sweep.is_withdrawn(self.number):
                    return _never_started("cancelled", "cancelled before it started", 143)
                if problem := sweep.problem(self.number):
                    return _never_started("start_failed", problem, 2)
                if is_being_run:
                    return None
                if not catalog.is_a_run(self.path):
                    why = f"the process that ran {short(sweep.path)} ended before this trial began"
                    return _never_started("start_failed", why, 1)
        if not catalog.is_a_run(self.path):
            raise LaunchError(f"{short(self.path)} has been removed. Submit the job again.")
        return RunDir(self.path)


def _never_started(kind: str, why: str, exit_code: int) -> Report:
    return make_report(circumstance(kind, why, "", exit_code), 0, "")


def trials_of(sweep: SweepDir) -> list[Awaited]:
    sweep, found = SweepDir(sweep.path.absolute()), []
    for number, trial in enumerate(sweep.trials()):
        place = trial.run_dir or trial.wanted_dir or f"trial_{number}"
        found.append(Awaited(Path(os.path.normpath(sweep.path / place)), sweep, number))
    return found


def find(name: str) -> Awaited:
    """A run, or a trial that has been promised this folder."""
    path = Path(os.path.abspath(name))
    if not catalog.is_a_run(path) or Start.latest(RunDir(path)).starters.life().is_at_work:
        for file in path.parent.glob(f"sweep-*/{SWEEP_FILE}"):
            with swallow(LaunchError):  # a damaged sweep that has nothing to do with it
                for trial in trials_of(SweepDir(file.parent)):
                    if trial.path == path:
                        return trial
    return Awaited(finding.directory(name).path.absolute())
