"""Stay with runs on behalf of a terminal: show them, and pass its signals on."""

import gc
import os
import signal
import threading
import time
from collections import deque

from launcher.client import local, started
from launcher.client.started import StartedRun
from launcher.diagnosis import render
from launcher.model.job import Job, Submission
from launcher.present.console import Console


class Session:
    def __init__(self) -> None:
        local.guard_in_this_process()
        gc.freeze()
        gc.set_threshold(700)  # back from `main`'s, since we may now run for weeks
        self.console = Console.standard()
        self.signals: deque[int] = deque()
        self.stopped_by: int | None = None
        self.runs: list[StartedRun] = []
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
        while run.report is None:
            self.poll([run])
        return self.finish(run)

    def start(self, job: Job, label: str = "") -> StartedRun:
        (run,) = started.start([job], self.console.terminal)
        self.announce(run)
        if not run.submission.detached:
            run.show(self.console, label=label)
        return run

    def announce(self, run: StartedRun) -> None:
        self.runs.append(run)
        if label := run.submission.label:
            self.console.say(f"launch: {label} will run in {render.short(run.directory.path)}")

    def poll(self, runs: list[StartedRun]) -> None:
        """None of them has ended."""
        while self.signals:
            self.act_on(self.signals.popleft(), runs)
        for run in runs:
            run.poll(run.submission.longest_pause / len(runs))

    def act_on(self, number: int, runs: list[StartedRun]) -> None:
        if number == signal.SIGHUP and runs[0].submission.label:
            os._exit(128 + number)  # the terminal has gone, and the job does not need it
        elif number == signal.SIGTSTP:
            _suspend([run.submission for run in runs])
        elif signal.Signals(number).name[3:] in runs[0].job.config.job.stop_signals:
            self.stop(number, runs)
        else:
            for run in runs:
                run.pass_on(number)

    def stop(self, number: int, runs: list[StartedRun]) -> None:
        self.stopped_by = number
        for run in reversed(runs):  # or ending one would let the next in its chain start
            run.stop(number)

    def finish(self, run: StartedRun) -> int:
        report = run.report
        assert report

        def last_words() -> None:
            run.finish_showing()
            if report.state == "succeeded":
                run.discard_unwanted_logs()
            label = run.follower.label if run.follower else ""
            self.console.say(label + render.verdict(report, run.directory.path))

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


def _suspend(submissions: list[Submission]) -> None:
    """Ctrl-Z. Ranks have sessions of their own, so the terminal does not stop them for us."""
    for submission in submissions:
        submission.signal(signal.SIGTSTP)
    os.kill(os.getpid(), signal.SIGSTOP)
    for submission in submissions:
        submission.signal(signal.SIGCONT)
