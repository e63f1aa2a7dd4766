"""Submit jobs for a Python caller, which need not stay with them."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.client import awaited, create, starting, sweeps
from launcher.client.awaited import Awaited
from launcher.client.run import PAUSE
from launcher.client.waiting import on_stderr
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.planning.remarks import remarks
from launcher.registry import installed
from launcher.runs.redact import Redactor
from launcher.runs.sweep import SweepDir

Call = Mapping[str, bytes]
"""The files for a run's `call` folder."""

# The working directory is left out of its path, since a file there could hide one of our imports.
_RUNNER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from launcher.cli.sweep_runner import main; sys.exit(main())"
)


def one(job: Job, call: Call) -> Awaited:
    """Returns when the job can do without this process."""
    job = _detached(job)
    _check([job])
    (run,) = starting.start([job], files=call)
    try:
        run.hand_over(lambda: None)
    except KeyboardInterrupt:  # the caller gets no future, so nobody would know of the job
        run.stop(signal.SIGINT)
        run.hand_over(lambda: None)
        raise
    finally:
        run.close()
        run.finish()
    return Awaited(run.directory.path.absolute())


def in_the_background(jobs: Sequence[Job], calls: Sequence[Call]) -> list[Awaited]:
    """A sweep that outlives this process. Returns at once, or when a scheduler has answered."""
    is_queued = sweeps.is_queued(jobs)
    jobs = [_detached(job) if is_queued else sweeps.with_detach(job, False) for job in jobs]
    sweep, claim, trials = _new(jobs, calls)
    with (sweep.path / "console.log").open("a+b") as log:
        runner = _start_runner(
            sweep, claim, trials, False, stdout=log, stderr=log, start_new_session=True
        )
        assert runner.stdin
        with contextlib.suppress(BrokenPipeError):
            runner.stdin.close()
        threading.Thread(target=runner.wait, daemon=True).start()
        while is_queued and runner.returncode is None and not _has_begun(sweep):
            time.sleep(PAUSE)
        if runner.returncode and not _has_begun(sweep):
            log.seek(0)
            raise LaunchError(log.read().decode(errors="replace").strip().removeprefix("launch: "))
    return awaited.trials_of(sweep)


def on_the_console(jobs: Sequence[Job]) -> list[Awaited]:
    """A sweep that is shown as `launch --multirun` shows it, and that ends if this process does.
    Returns when all trials have ended. Raises SystemExit if the sweep was refused or stopped."""
    sweep, claim, trials = _new(jobs, [{}] * len(jobs))
    sys.stdout.flush()
    runner = _start_runner(sweep, claim, trials, True)
    assert runner.stdin
    try:
        runner.wait()
    finally:
        with contextlib.suppress(BrokenPipeError):
            runner.stdin.close()
        runner.wait()
    if runner.returncode:
        raise SystemExit(runner.returncode if runner.returncode > 0 else 128 - runner.returncode)
    return awaited.trials_of(sweep)


def _has_begun(sweep: SweepDir) -> bool:
    try:
        return sweep.trials()[0].run_dir is not None
    except LaunchError:  # a sweep that the scheduler refuses is removed
        return False


def _detached(job: Job) -> Job:
    backend = installed().backend(job.config.backend.name)
    if not hasattr(backend.settings(job.config), "detach"):
        raise LaunchError(
            f"backend={backend.name} has no `detach` key, so its jobs cannot be left to "
            "themselves. Use launcher.run."
        )
    return sweeps.with_detach(job, True)


def _check(jobs: Sequence[Job]) -> None:
    for job in jobs:
        starting.check(job)
    for line in remarks(jobs, os.environ):
        on_stderr(Redactor(jobs[0].config).text(line))


def _new(
    jobs: Sequence[Job], calls: Sequence[Call]
) -> tuple[SweepDir, sweeps.Claim, dict[int, Job]]:
    sweeps.check_folders(jobs)
    jobs = [_with_its_folder(job) for job in jobs]
    _check(jobs)
    sweep = sweeps.new(jobs)
    claim = sweeps.Claim(sweep)
    try:
        for number, call in enumerate(calls):
            sweep.enqueue(number, call)
    except OSError as error:
        sweep.remove()
        raise LaunchError(f"cannot write {sweep.path}: {error.strerror}. Set run.root.") from None
    return sweep, claim, {n: sweeps.as_trial(job, n, sweep) for n, job in enumerate(jobs)}


def _with_its_folder(job: Job) -> Job:
    """A future names its run directory before the trial has started."""
    if job.config.run.dir:
        return job
    folder = Path(job.run_dir).with_name(create.fresh_name(job.config.job.name or ""))
    return dataclasses.replace(job, run_dir=str(folder))


def _start_runner(
    sweep: SweepDir, claim: sweeps.Claim, trials: dict[int, Job], ends_with_us: bool, **options: Any
) -> "subprocess.Popen[bytes]":
    """The caller may have threads and devices, so it cannot be forked. The jobs go through a pipe,
    because they may hold secrets."""
    try:
        runner = subprocess.Popen([sys.executable, "-c", _RUNNER], stdin=subprocess.PIPE, **options)
    except OSError as error:
        sweep.remove()
        raise LaunchError(f"cannot start a process for the sweep: {error.strerror}.") from None
    claim.pass_to(runner.pid)
    assert runner.stdin
    with contextlib.suppress(BrokenPipeError):  # it has said why
        pickle.dump((sweep, claim, trials, ends_with_us), runner.stdin)
        runner.stdin.flush()
    return runner
