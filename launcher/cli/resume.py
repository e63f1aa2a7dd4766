"""`launch resume`"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli import sweep as sweeps
from launcher.cli.parsers import Parser
from launcher.cli.session import Session
from launcher.cli.sweep_table import entry_of
from launcher.client import finding, resume, started
from launcher.client.run import Run
from launcher.config.compose import compose
from launcher.config.interpolate import escape
from launcher.config.overrides import Override, expand, is_override
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.planning.prepare import prepare
from launcher.registry import installed
from launcher.runs import catalog, presence
from launcher.runs.sweep import SweepDir


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = Parser("resume")
    parser.usage = "launch resume [RUN_DIR | SWEEP_DIR] [KEY=VALUE ...] [-- COMMAND ...]"
    parser.add_argument(
        "words", nargs="*", metavar="RUN_DIR", help="default: the latest run, or its sweep"
    )
    words, command = parser.parse_args(arguments[:end]).words, arguments[end + 1 :]
    name = None
    if words and (Path(words[0]).is_dir() or not is_override(words[0])):
        name = words.pop(0)
    (overrides,) = expand(words, multirun=False)
    if sweep := finding.sweep_named(name):
        return _sweep(sweep, overrides, command)
    directory = finding.directory(name)
    entry = catalog.entry(str(directory.path))
    if name is None and entry and entry.sweep and catalog.is_a_sweep(Path(entry.sweep)):
        return _sweep(SweepDir(Path(entry.sweep)), overrides, command)
    job = resume.job_for(Run.open(directory), overrides, command)
    started.check(job)
    session = Session()
    session.console.say(f"launch: resuming {short(directory.path)} as attempt {job.first_attempt}")
    return session.single(job)


def _sweep(sweep: SweepDir, overrides: list[Override], command: Sequence[str]) -> int:
    name, trials = short(sweep.path), sweep.trials()
    states = [entry_of(sweep, trial).state for trial in trials]
    if presence.is_anyone_at_work(sweep.as_a_run) or any(s in finding.GOING_ON for s in states):
        raise LaunchError(f"{name} is still going. Wait for it, or run `launch cancel {name}`.")
    jobs: dict[int, Job] = {}
    for number, (trial, state) in enumerate(zip(trials, states, strict=True)):
        if state == "not started":
            jobs[number] = _first_run(sweep, number, overrides, command)
        elif state == "damaged":
            print(
                f"launch: job {number + 1} is left out, since its run is damaged", file=sys.stderr
            )
        elif state != "succeeded" and (directory := sweep.run_of(trial)):
            jobs[number] = resume.job_for(Run.open(directory), overrides, command)
    if not jobs:
        print(f"{name} has no trial left to run")
        return 0
    for job in jobs.values():
        started.check(job)
    return sweeps.run(sweep, jobs)


def _first_run(
    sweep: SweepDir, number: int, overrides: list[Override], command: Sequence[str]
) -> Job:
    trial = sweep.trials()[number]
    place = Override("run.root", escape(str(sweep.path.absolute().parent)))
    if trial.wanted_dir:
        place = Override("run.dir", escape(trial.wanted_dir))
    config = compose(installed(), overrides, sweep.config(number), command, [place])
    job = prepare(config, installed())
    return dataclasses.replace(job, overrides=resume.merged(trial.overrides, overrides))
