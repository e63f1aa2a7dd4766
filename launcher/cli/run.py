"""`launch [OVERRIDES] [-- COMMAND]`: run a job or a sweep."""

import gc
import importlib.metadata
import itertools
import os
import signal
import threading
import time
from collections import deque

from launcher.cli import arguments as command_line
from launcher.client import local, started
from launcher.client.console import Console
from launcher.client.started import StartedRun
from launcher.config.overrides import Override
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model.job import Job, Submission
from launcher.planning.survey import Shortage
from launcher.registry import installed


def main(arguments: list[str]) -> int:
    invocation = command_line.parse(arguments, ("--multirun", "--help", "-h", "--version"))
    if "--version" in invocation.switches:
        print(f"launch {importlib.metadata.version('rank-launcher')}")
        return 0
    if not arguments or invocation.switches & {"--help", "-h"}:
        from launcher.cli.help import text

        print(text())
        return 0 if arguments else 2
    jobs = invocation.jobs()
    try:
        for _, job in jobs:
            started.check(job)
    except Shortage as shortage:
        raise command_line.with_ways_out(shortage, arguments) from None
    folders = [job.run_dir for _, job in jobs if job.config.run.dir]
    if len(set(folders)) < len(folders):
        raise LaunchError("the jobs of a sweep cannot share run.dir. Set run.root instead.")
    local.guard_in_this_process()
    gc.freeze()
    gc.set_threshold(700)  # back from `main`'s, since we may now run for weeks
    session = _Session()
    if "--multirun" in invocation.switches:
        return session.sweep(jobs)
    return session.single(jobs[0][1])


class _Interrupted(Exception):
    pass


class _Session:
    def __init__(self) -> None:
        self.console = Console.standard()
        self.signals: deque[int] = deque()
        self.stopped_by: int | None = None
        self.runs: list[StartedRun] = []
        self.pauses = 0
        signal.signal(signal.SIGWINCH, lambda number, frame: self.resize())
        for number in (*local.SIGNALS, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN or number in (
                signal.SIGINT,
                signal.SIGQUIT,
            ):
                signal.signal(number, lambda number, frame: self.signals.append(number))

    def resize(self) -> None:
        for run in self.runs:
            if run.submission.node and not run.report:  # its agent runs here, and has our terminal
                run.submission.signal(signal.SIGWINCH)

    def single(self, job: Job) -> int:
        run = self.start(job)
        if run.submission.detached:
            print(render.short(run.directory.path))
            return 0
        self.wait([run])
        return self.finish(run)

    def start(self, job: Job) -> StartedRun:
        (run,) = started.start([job], self.console.terminal)
        self.announce(run)
        if not run.submission.detached:
            run.show(self.console)
        return run

    def announce(self, run: StartedRun) -> None:
        self.runs.append(run)
        if label := run.submission.label:
            self.console.say(f"launch: {label} will run in {render.short(run.directory.path)}")

    def wait(self, runs: list[StartedRun]) -> None:
        while left := [run for run in runs if run.report is None]:
            while self.signals:
                self.act_on(self.signals.popleft(), left)
            for run in left:
                run.poll(run.submission.longest_pause / len(left))

    def act_on(self, number: int, runs: list[StartedRun]) -> None:
        if number == signal.SIGHUP and runs[0].submission.label:
            os._exit(128 + number)  # the terminal has gone, and the job does not need it
        elif number == signal.SIGTSTP:
            _suspend([run.submission for run in runs])
        elif signal.Signals(number).name[3:] in runs[0].job.config.job.stop_signals:
            self.stopped_by = number
            for run in reversed(runs):  # or ending one would let the next in its chain start
                run.stop(number)
        else:
            for run in runs:
                run.pass_on(number)

    def finish(self, run: StartedRun) -> int:
        report = run.report
        assert report

        def last_words() -> None:
            run.finish_showing()
            if report.state == "succeeded":
                run.discard_unwanted_logs()
            self.console.say(render.verdict(report, run.directory.path))

        # A console that nobody reads may hold us, as it would any program, but not once we have
        # been told to stop.
        speaker = threading.Thread(target=last_words, daemon=True)
        speaker.start()
        began = time.monotonic()
        while speaker.is_alive():
            speaker.join(0.05)
            told = [number for number in self.signals if number != signal.SIGTSTP]
            stuck = self.console.blocked_for() > 2 and time.monotonic() - began > 2
            if stuck and (told or self.stopped_by):
                os._exit(report.exit_code or 128 + (self.stopped_by or told[0]))
        return report.exit_code

    def sweep(self, jobs: list[tuple[list[Override], Job]]) -> int:
        from launcher.cli.tables import sweep_table

        varied = [
            [str(o) for o in own if any(o not in other for other, _ in jobs)] for own, _ in jobs
        ]
        labels = [" ".join(words) for words in varied]
        if all(installed().backend(job.config.backend.name).queues(job) for _, job in jobs):
            self.queue([job for _, job in jobs])
            if self.runs and self.runs[0].submission.detached:
                print("\n".join(render.short(run.directory.path) for run in self.runs))
                return 0
            self.wait(self.runs)
        else:
            for label, (_, job) in zip(labels, jobs, strict=True):
                if self.stopped_by is None:
                    self.console.say(f"launch: job {len(self.runs) + 1} of {len(jobs)}: {label}")
                    self.wait([self.start(job)])
                    self.finish(self.runs[-1])
        pairs = zip(labels, self.runs, strict=False)
        sweep_table([(label, run.directory, run.report) for label, run in pairs])
        codes = [run.report.exit_code for run in self.runs if run.report]
        return 128 + self.stopped_by if self.stopped_by else next(filter(None, codes), 0)

    def queue(self, jobs: list[Job]) -> None:
        """Submit them all at once, unless a signal comes first."""
        try:
            for _, same in itertools.groupby(jobs, lambda job: job.config.backend.name):
                for run in started.start(list(same), wait=self.wait_for_room):
                    self.announce(run)
                    if self.signals:
                        return
        except _Interrupted:
            return
        except LaunchError:
            for run in reversed(self.runs):
                run.kill()
            if self.runs:
                self.console.say(f"launch: the {len(self.runs)} jobs queued so far are cancelled")
            raise

    def wait_for_room(self, reason: str) -> None:
        """The pauses grow from one second to thirty."""
        if not self.pauses:
            self.console.say(f"launch: {reason}; the rest of the sweep waits for room")
        self.pauses += 1
        until = time.monotonic() + min(30, 1.3**self.pauses)
        while time.monotonic() < until:
            if self.signals:
                raise _Interrupted
            time.sleep(0.1)


def _suspend(submissions: list[Submission]) -> None:
    """Ctrl-Z. Ranks have sessions of their own, so the terminal does not stop them for us."""
    for submission in submissions:
        submission.signal(signal.SIGTSTP)
    os.kill(os.getpid(), signal.SIGSTOP)
    for submission in submissions:
        submission.signal(signal.SIGCONT)
