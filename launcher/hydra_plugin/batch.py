"""Run the trials that a Hydra sweeper asks for at one time, as one sweep of ours."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus, configure_log, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from launcher.client import calling, submitting, sweeps
from launcher.client.awaited import Awaited
from launcher.client.waiting import on_stderr
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.hydra_plugin.trial import VARIABLE, Trial
from launcher.model.job import Job
from launcher.runs.directory import RunDir
from launcher.shipping import code

_NEEDS_NO_RESULTS = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_SWEEPS: Counter[str] = Counter()
"""How many this process has begun, by the name of the app's function."""


class Batches:
    """Those of one call of the app's function."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self.context, self.config = context, config
        name = getattr(function, "__qualname__", "")
        _SWEEPS[name] += 1
        self.call = name, _SWEEPS[name]

    def launch(self, overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """Bad input is raised as an exception that Hydra shows without a traceback."""
        settings = self.config.hydra
        setup_globals()
        configure_log(settings.hydra_logging, settings.verbose)
        Path(settings.sweep.dir).mkdir(parents=True, exist_ok=True)
        if not overrides:
            return []
        try:
            return self._run(overrides, first)
        except LaunchError as error:
            raise CompactHydraException(f"launch: {error}") from None

    def _run(self, overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        if VARIABLE in os.environ:
            raise LaunchError(
                "this is a trial already, so it cannot start trials. If it is the app's own, run "
                "that with a Python that loads launch's hook, which -E, -I and -S prevent."
            )
        code.look_afresh()
        numbered = enumerate(overrides, first)
        trials = [Trial(self.context, self.config, each, number) for number, each in numbered]
        jobs = [trial.job(self.call) for trial in trials]
        if any(job.config.backend.extra.get("detach") for job in jobs):
            return _detach(self.config.hydra.sweeper, trials, jobs)
        ended, is_queued = submitting.on_the_console(jobs), sweeps.is_queued(jobs)
        return [_outcome(trial, run, is_queued) for trial, run in zip(trials, ended, strict=True)]


def _detach(sweeper: DictConfig, trials: list[Trial], jobs: list[Job]) -> list[JobReturn]:
    if sweeper._target_ != _NEEDS_NO_RESULTS or sweeper.max_batch_size:
        raise LaunchError(
            "this sweeper waits for some trials before it starts the next, so it cannot detach. "
            "Set hydra.launcher.backend.detach=false."
        )
    sweep = submitting.in_the_background(jobs, [{}] * len(jobs))[0].sweep
    assert sweep
    name = render.short(sweep.path)
    print(name)
    on_stderr(f"the trials are submitted; `launch wait {name}` says how they end")
    returns = [trial.blank_return() for trial in trials]
    for each in returns:
        each.status = JobStatus.COMPLETED  # Hydra has no status for a job that is going on
    return returns


def _outcome(trial: Trial, run: Awaited, was_queued: bool) -> JobReturn:
    report = run.wait()
    outcome = trial.blank_return(run.path)
    if report.state == "succeeded":
        outcome.status = JobStatus.COMPLETED
        try:
            outcome.return_value = calling.collect(RunDir(run.path), report).get(0)
        except LaunchError as error:  # most sweeps never look at it
            on_stderr(render.printable(f"trial #{trial.number} gives the sweeper None: {error}"))
            outcome.return_value = None
        return outcome
    if was_queued:  # the console has followed any other trial, and shown its verdict
        print(render.printable(render.verdict(report, run.path)), file=sys.stderr)
    why = render.printable(report.cause.summary if report.cause else report.state)
    outcome.status = JobStatus.FAILED
    outcome.return_value = CompactHydraException(
        f"launch: trial #{trial.number} ({render.short(run.path)}) did not succeed: {why}"
    )
    return outcome
