"""Run the trials of a sweep: in a scheduler's queue, side by side, or one after another."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import time
from collections import deque

from launcher.cli.session import Session, say_what_nodes_will_lack
from launcher.cli.sweep_table import print_sweep
from launcher.client import local, starting
from launcher.client.leases import Leases
from launcher.client.resume import runs_a_function
from launcher.client.started import StartedRun
from launcher.client.sweeps import Claim, as_trial, is_queued, new, with_detach
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.events import RanksStarted
from launcher.model.job import Job
from launcher.runs.sweep import SweepDir
from launcher.worker.debug import swallow

__all__ = ["Runner", "new", "run"]

_LONGEST_START = 10
"""Seconds. A start that takes longer is waiting for something other than a core."""


def run(sweep: SweepDir, claim: Claim, jobs: dict[int, Job]) -> int:
    """`jobs` are by their number in the sweep."""
    say_what_nodes_will_lack(list(jobs.values()))
    for number in jobs:
        sweep.reinstate(number)
    jobs = {number: as_trial(job, number, sweep) for number, job in jobs.items()}
    is_detached = all(job.config.backend.extra.get("detach") for job in jobs.values())
    if is_detached and not is_queued(jobs.values()):
        return _in_the_background(sweep, claim, jobs)
    return Runner(sweep, claim, jobs).run()


def _in_the_background(sweep: SweepDir, claim: Claim, jobs: dict[int, Job]) -> int:
    """No scheduler starts the later trials, so a copy of this process stays to do that."""
    local.dismiss_early_agent()
    if child := os.fork():
        claim.pass_to(child)
        print(short(sweep.path))
        return 0
    os.setsid()
    with open(os.devnull, "rb") as nothing, (sweep.path / "console.log").open("ab") as log:
        for fd, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), fd)
    return Runner(
        sweep, claim, {number: with_detach(job, False) for number, job in jobs.items()}
    ).run()


def _has_started(run: StartedRun) -> bool:
    events = run.events()[len(run.earlier) :]
    return run.report is not None or any(isinstance(event, RanksStarted) for event in events)


class _Interrupted(Exception):
    pass


class Runner:
    """Starts, from this process, the trials that `as_trial` has made."""

    def __init__(self, sweep: SweepDir, claim: Claim, jobs: dict[int, Job]) -> None:
        self.sweep, self.claim, self.jobs, self.session = sweep, claim, jobs, Session()
        self.trials = sweep.trials()
        self.runs: dict[int, StartedRun] = {}
        self.starting: dict[StartedRun, float] = {}
        """Those whose ranks have not been started yet, and since when."""
        self.could_not_start = False
        self.pauses = 0

    def run(self) -> int:
        numbers = set(self.jobs)
        try:
            return self.in_a_queue() if is_queued(self.jobs.values()) else self.from_here()
        finally:
            for number in numbers - self.runs.keys():
                self.sweep.drop_call(number)
                if self.session.stopped_by:
                    with swallow(OSError):
                        self.sweep.give_up(number)
            self.claim.release()

    def _say(self, text: str) -> None:
        self.session.console.say(f"launch: {text}")

    def _left(self) -> list[StartedRun]:
        return [run for run in self.runs.values() if run.report is None]

    def _started(self, number: int, run: StartedRun) -> None:
        self.runs[number] = run
        with swallow(OSError, LaunchError):  # the trial matters more than the table
            self.sweep.started(number, run.directory)

    def _look(self) -> None:
        """See whether `launch cancel` has named the sweep."""
        if self.claim.has_just_been_cancelled():
            self.session.stop(signal.SIGTERM, self._left())

    def _end(self) -> int:
        reports = {number: run.report for number, run in self.runs.items() if run.report}
        print_sweep(self.sweep, False, reports)
        sys.stdout.flush()
        name, codes = short(self.sweep.path), [reports[n].exit_code for n in sorted(reports)]
        can_be_resumed = not any(runs_a_function(job.config) for job in self.jobs.values())
        if can_be_resumed and (any(codes) or len(reports) < len(self.jobs)):
            self._say(f"`launch resume {name}` runs the trials that have not succeeded")
        else:
            self._say(f"`launch status {name}` prints this table again")
        if self.session.stopped_by:
            return 128 + self.session.stopped_by
        return next(filter(None, codes), 2 if self.could_not_start else 0)

    # Started by this process, each when there is room for it.

    def from_here(self) -> int:
        session, numbers = self.session, list(self.jobs)
        leases = Leases([with_detach(job, False) for job in self.jobs.values()])
        if leases.are_side_by_side:
            session.guards_here = False
            local.dismiss_early_agent()
            session.console = session.console.without_a_screen()
        waiting = deque(range(len(numbers)))
        while leases.held or (waiting and not session.stopped_by):
            while waiting and not session.stopped_by and self._starting() < leases.starts:
                if not (job := leases.take(waiting[0])):
                    break
                index = waiting.popleft()
                if not self._start(numbers[index], job, leases.are_side_by_side):
                    leases.release(index)
            if left := self._left():
                session.poll(left)
            self._look()
            for index in [each for each in leases.held if self.runs[numbers[each]].report]:
                session.finish(self.runs[numbers[index]])
                leases.release(index)
        return self._end()

    def _starting(self) -> int:
        self.starting = {
            run: since
            for run, since in self.starting.items()
            if time.monotonic() - since < _LONGEST_START and not _has_started(run)
        }
        return len(self.starting)

    def _start(self, number: int, job: Job, has_company: bool) -> bool:
        if not self.sweep.take_turn(number):
            return False
        title = (
            f"job {number + 1} of {len(self.trials)}: {' '.join(self.trials[number].parameters)}"
        )
        self._say(title + (f"; on device {', '.join(job.devices)}" if job.devices else ""))
        try:
            run = self.session.start(job, f"[job {number + 1}] " if has_company else "")
        except LaunchError as error:
            self.could_not_start = True
            self._say(str(error))
            with swallow(OSError):
                self.sweep.note_problem(number, str(error))
            return False
        self._started(number, run)
        self.starting[run] = time.monotonic()
        return True

    # All submitted at once.

    def in_a_queue(self) -> int:
        try:
            self._submit()
        except LaunchError:
            for run in reversed(self.runs.values()):
                run.kill()
            while left := self._left():
                self.session.poll(left)
            if self.runs:
                self._say(f"the {len(self.runs)} jobs queued so far are cancelled")
            elif not any(trial.run_dir for trial in self.trials):
                shutil.rmtree(self.sweep.path, ignore_errors=True)
            raise
        if (
            self.runs
            and all(run.is_detached for run in self.runs.values())
            and not self._hand_over()
        ):
            print("\n".join(short(run.directory.path) for run in self.runs.values()))
            self._say(f"`launch status {short(self.sweep.path)}` prints the sweep's table")
            return 0
        if self.session.stopped_by:  # also those that were submitted after the request came
            for run in reversed(self._left()):
                run.stop(self.session.stopped_by)
        while left := self._left():
            self.session.poll(left)
            self._look()
        return self._end()

    def _is_told_to_end(self) -> bool:
        """Other signals wait until the trials have been submitted."""
        names = {"HUP", *next(iter(self.jobs.values())).config.job.stop_signals}
        waiting = {
            signal.Signals(number).name.removeprefix("SIG") for number in self.session.signals
        }
        return bool(self.session.stopped_by or names & waiting)

    def _hand_over(self) -> bool:
        """Returns whether a signal has come, which is for all the trials and not for one."""
        if self._is_told_to_end():
            return True
        for run in self.runs.values():
            self.session.hand_over(run)
        return self.session.stopped_by is not None

    def _submit(self) -> None:
        """Unless a signal comes first."""
        self.jobs = {n: job for n, job in self.jobs.items() if self.sweep.take_turn(n)}
        numbers = iter(self.jobs)
        with contextlib.suppress(_Interrupted):
            for _, same in itertools.groupby(self.jobs.values(), lambda j: j.config.backend.name):
                for run in starting.start(list(same), wait=self._wait_for_room):
                    self._started(next(numbers), run)
                    self.session.announce(run)
                    if self._is_told_to_end() and not run.came_with_the_next:
                        return

    def _wait_for_room(self, reason: str) -> None:
        """The pauses grow from one second to thirty."""
        if not self.pauses:
            self._say(f"{reason}; the rest of the sweep waits for room")
        self.pauses += 1
        until = time.monotonic() + min(30, 1.3**self.pauses)
        while time.monotonic() < until:
            self._look()
            if self._is_told_to_end():
                raise _Interrupted
            time.sleep(0.1)
