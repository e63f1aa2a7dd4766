"""`launch resume`"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli import sweep as sweeps
from launcher.cli.parsers import Parser
from launcher.cli.session import Session
from launcher.cli.sweep_table import entry_of
from launcher.client import finding, resume, starting, trust
from launcher.client.run import Run
from launcher.client.state import GOING_ON
from launcher.client.sweeps import Claim, still_going
from launcher.config.compose import compose
from launcher.config.interpolate import escape
from launcher.config.overrides import Override, expand, is_override, within_a_role
from launcher.diagnosis.render import short
from launcher.model.job import Job
from launcher.planning.prepare import prepare
from launcher.present.console import Console
from launcher.present.transfer import showing
from launcher.registry import installed
from launcher.runs import catalog
from launcher.runs.directory import CONFIG, RunDir
from launcher.runs.start import Start
from launcher.runs.sweep import SweepDir


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = Parser("resume")
    parser.usage = "launch resume [RUN_DIR | SWEEP_DIR] [KEY=VALUE ...] [-- COMMAND ...]"
    parser.add_argument(
        "words", nargs="*", metavar="RUN_DIR", help="default: the latest run, or its sweep"
    )
    parser.add_argument("--trust", action="store_true", help="though you did not start it here")
    options = parser.parse_intermixed_args(arguments[:end])
    words, command = options.words, arguments[end + 1 :]
    name = None
    if words and (Path(words[0]).is_dir() or not is_override(words[0])):
        name = words.pop(0)
    (overrides,) = expand(words, multirun=False)
    sweep = finding.sweep_named(name)
    if not sweep:
        directory = finding.directory(name)
        entry = catalog.entry(str(directory.path))
        if name or not (entry and entry.sweep and catalog.is_a_sweep(Path(entry.sweep))):
            _check_origin(directory, options.trust, is_named=name is not None)
            return _run(Run.open(directory), overrides, command)
        sweep = SweepDir(Path(entry.sweep))
    starts = sweep.starts() or [Start(sweep.as_a_run, 0)]
    is_trusted = options.trust or (name is not None and not sweep.starts())
    trust.check_may_run(starts[-1], short(sweep.path), is_trusted)
    claim = Claim(sweep)
    try:
        jobs = _trials_to_run(sweep, overrides, command, is_trusted)
    except BaseException:
        claim.release()
        raise
    if not jobs:
        claim.release()
        print(f"{short(sweep.path)} has no trial left to run")
        if overrides:
            print("Only new job.args, or a new command, continue trials that have succeeded.")
        return 0
    return sweeps.run(sweep, claim, jobs)


def _check_origin(directory: RunDir, is_trusted: bool, is_named: bool) -> None:
    """An earlier release left no seal, so for its runs it is enough that the user has named one."""
    is_trusted = is_trusted or (is_named and directory.is_of_an_earlier_release)
    trust.check_may_run(Start.latest(directory), short(directory.path), is_trusted)


def _run(run: Run, overrides: list[Override], command: Sequence[str]) -> int:
    job = resume.job_for(run, overrides, command)
    starting.check(job)
    job = _collected(run, job)
    session = Session()
    directory = run.directory
    if (directory.path / CONFIG).exists() and not directory.is_of_an_earlier_release:
        if not directory.is_our_copy(CONFIG):
            session.console.say(
                f"launch: {run.name}/{CONFIG} is not as launch wrote it, so it is not read. To "
                "change the job, give overrides."
            )
    session.console.say(f"launch: resuming {run.name} as attempt {job.first_attempt}")
    return session.single(job)


def _collected(run: Run, job: Job) -> Job:
    with showing(run.progress, Console.standard()):
        job = resume.with_its_files(run, job)
    run.collect()
    run.close()
    return job


def _trials_to_run(
    sweep: SweepDir, overrides: list[Override], command: Sequence[str], is_trusted: bool
) -> dict[int, Job]:
    trials = sweep.trials()
    states = [entry_of(sweep, trial).state for trial in trials]
    if any(state in GOING_ON for state in states):
        raise still_going(sweep)
    # A change to an unfinished sweep is usually a repair, which the trials that succeeded do not
    # need. A change to what a finished one runs can only be meant for all of them.
    keys = (within_a_role(each.key) for each in overrides)
    is_changed = bool(command) or any(key.startswith(("job.args", "job.command")) for key in keys)
    is_extended = is_changed and set(states) <= {"succeeded", "damaged", "removed"}
    if is_changed and not is_extended and "succeeded" in states:
        print(
            "launch: the trials that succeeded are left as they are. Once all have, the same "
            "command continues every one.",
            file=sys.stderr,
        )
    jobs: dict[int, Job] = {}
    for number, (trial, state) in enumerate(zip(trials, states, strict=True)):
        if state == "not started":
            jobs[number] = _first_run(sweep, number, overrides, command)
        elif state == "damaged":
            print(
                f"launch: job {number + 1} is left out, since its run is damaged", file=sys.stderr
            )
        elif (is_extended or state != "succeeded") and (directory := sweep.run_of(trial)):
            _check_origin(directory, is_trusted, is_named=True)
            run = Run.open(directory)
            jobs[number] = _collected(run, resume.job_for(run, overrides, command))
    for job in jobs.values():
        starting.check(job)
    return jobs


def _first_run(
    sweep: SweepDir, number: int, overrides: list[Override], command: Sequence[str]
) -> Job:
    trial = sweep.trials()[number]
    place = Override("run.root", escape(str(sweep.path.absolute().parent)))
    if trial.wanted_dir:
        place = Override("run.dir", escape(trial.wanted_dir))
    config = compose(installed(), overrides, sweep.config(number), command, [place])
    resume.refuse_a_function(config, short(sweep.path))
    job = prepare(config, installed())
    return dataclasses.replace(job, overrides=resume.merged(trial.overrides, overrides))
