"""`launch [OVERRIDES] [-- COMMAND]`: run a job or a sweep."""

import dataclasses
import gc
import importlib.metadata
import os
import signal
import threading
import time
from collections import deque

from launcher.agent import here
from launcher.agent.process import SIGNALS
from launcher.cli import arguments as command_line
from launcher.client import attend, create
from launcher.client.console import Console
from launcher.client.follow import Follower
from launcher.config.overrides import Override
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model.job import Job, Submission
from launcher.model.report import Report
from launcher.planning.prepare import check_runnable
from launcher.planning.survey import Shortage
from launcher.registry import installed
from launcher.runs.directory import RunDir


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
            check_runnable(job, installed())
            create.check_free(job)
    except Shortage as shortage:
        raise command_line.with_ways_out(shortage, arguments) from None
    folders = [job.run_dir for _, job in jobs if job.config.run.dir]
    if len(set(folders)) < len(folders):
        raise LaunchError("the jobs of a sweep cannot share run.dir. Set run.root instead.")
    here.guard_in_this_process = True
    gc.freeze()
    gc.set_threshold(700)  # back from `main`'s, since we may now run for weeks
    session = _Session()
    if "--multirun" in invocation.switches:
        return session.sweep(jobs)
    return session.single(jobs[0][1])


class _Session:
    def __init__(self) -> None:
        self.console = Console.standard()
        self.signals: deque[int] = deque()
        self.stopped_by: int | None = None
        self.submissions: list[Submission] = []
        signal.signal(signal.SIGWINCH, lambda number, frame: self.resize())
        for number in (*SIGNALS, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN or number in (
                signal.SIGINT,
                signal.SIGQUIT,
            ):
                signal.signal(number, lambda number, frame: self.signals.append(number))

    def resize(self) -> None:
        for submission in self.submissions:
            if submission.node:  # its agent runs here, and has our terminal
                submission.signal(signal.SIGWINCH)

    def single(self, job: Job) -> int:
        attendant = self.start(job, follow=True)
        if attendant.submission.detached:
            print(render.short(attendant.run.path))
            return 0
        (report,) = self.wait([attendant], job)
        return self.finish(attendant, job, report)

    def start(self, job: Job, follow: bool) -> attend.Attendant:
        remote = installed().backend(job.config.backend.name).remote
        if follow and not remote:
            job = dataclasses.replace(job, terminal=self.console.terminal)
        job = create.create(job, remote)
        run, submission = RunDir(job.run_dir), attend.submit(job, installed(), self.submissions)
        self.submissions.append(submission)
        if submission.label:
            self.console.say(f"launch: {submission.label} will run in {render.short(run.path)}")
        follower = None
        if follow and not submission.detached:
            logs, node = job.config.logs, submission.node
            follower = Follower(run, self.console, logs, node, terminal=job.terminal)
        return attend.Attendant(run, submission, follower)

    def wait(self, attendants: list[attend.Attendant], job: Job) -> list[Report]:
        stoppers = {signal.Signals[f"SIG{name}"] for name in job.config.job.stop_signals}
        while left := [each for each in attendants if each.report is None]:
            while self.signals:
                number = self.signals.popleft()
                if number == signal.SIGHUP and left[0].submission.label:
                    os._exit(128 + number)  # the terminal has gone, and the job does not need it
                if number == signal.SIGTSTP:
                    _suspend([each.submission for each in left])
                    continue
                self.stopped_by = number if number in stoppers else self.stopped_by
                for each in reversed(left):  # or ending one would let the next in its chain start
                    each.stop(number) if number in stoppers else each.pass_on(number)
            for each in left:
                each.poll(each.submission.longest_pause / len(left))
        return [each.report for each in attendants if each.report]

    def finish(self, attendant: attend.Attendant, job: Job, report: Report) -> int:
        def last_words() -> None:
            attendant.printer.join()
            if report.state == "succeeded":
                attend.discard_unwanted_logs(
                    attendant.run, job.config.logs, attendant.submission.node
                )
            self.console.say(render.verdict(report, attendant.run.path))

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
        attendants: list[attend.Attendant] = []
        if all(installed().backend(job.config.backend.name).queues(job) for _, job in jobs):
            try:
                for _, job in jobs:
                    attendants += [] if self.signals else [self.start(job, follow=False)]
            except LaunchError:
                for each in reversed(attendants):
                    each.submission.cancel()
                raise
            if attendants and attendants[0].submission.detached:
                print("\n".join(render.short(each.run.path) for each in attendants))
                return 0
            self.wait(attendants, jobs[0][1])
        else:
            for label, (_, job) in zip(labels, jobs, strict=True):
                if self.stopped_by is None:
                    self.console.say(f"launch: job {len(attendants) + 1} of {len(jobs)}: {label}")
                    attendants.append(self.start(job, follow=True))
                    self.finish(attendants[-1], job, *self.wait(attendants[-1:], job))
        rows = [
            (label, each.run, each.report) for label, each in zip(labels, attendants, strict=False)
        ]
        sweep_table(rows)
        codes = [each.report.exit_code for each in attendants if each.report]
        return 128 + self.stopped_by if self.stopped_by else next(filter(None, codes), 0)


def _suspend(submissions: list[Submission]) -> None:
    """Ctrl-Z. Ranks have sessions of their own, so the terminal does not stop them for us."""
    for submission in submissions:
        submission.signal(signal.SIGTSTP)
    os.kill(os.getpid(), signal.SIGSTOP)
    for submission in submissions:
        submission.signal(signal.SIGCONT)
