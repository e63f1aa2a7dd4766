"""Stay with runs on behalf of a terminal: show them, and pass its signals on."""

import gc
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from launcher.client import carriers, local, starting
from launcher.client.started import StartedRun
from launcher.diagnosis import render
from launcher.model.job import Job
from launcher.planning.remarks import remarks
from launcher.present.attached import Attached
from launcher.present.console import Console
from launcher.runs.redact import Redactor

if TYPE_CHECKING:
    from launcher.cli.prompt import Prompt

# A shell has a background job ignore these, though people still send them to end it.
_NEVER_IGNORED = (signal.SIGINT, signal.SIGQUIT)


def say_what_nodes_will_lack(jobs: Sequence[Job]) -> None:
    for line in remarks(jobs, os.environ):
        print(render.printable(f"launch: {Redactor(jobs[0].config).text(line)}"), file=sys.stderr)


class Session:
    def __init__(self, is_a_check: bool = False) -> None:
        self.is_a_check = is_a_check
        gc.freeze()
        gc.set_threshold(700)  # back from `main`'s, since we may now run for weeks
        self.console = Console.standard()
        self.guards_here = True
        self.signals: deque[int] = deque()
        """A handler only adds to these, so none is lost, whatever we are doing when it comes."""
        self.stopped_by: int | None = None
        self.instead: dict[int, Callable[[], None]] = {}
        """What to do about a signal, in place of passing it on."""
        self.runs: list[StartedRun] = []
        self.shown: dict[StartedRun, Attached] = {}
        self.prompts: dict[StartedRun, Prompt] = {}
        signal.signal(signal.SIGWINCH, lambda number, frame: self._tell_local_nodes(number))
        for number in (*local.SIGNALS, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN or number in _NEVER_IGNORED:
                signal.signal(number, lambda number, frame: self.signals.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, local.SIGNALS)  # a parent may have blocked them

    def _tell_local_nodes(self, number: int) -> None:
        """Of what has happened to our terminal. Ranks have sessions of their own."""
        for run in self.runs:
            if run.node and not run.report:
                run.pass_on(number)

    def single(self, job: Job) -> int:
        say_what_nodes_will_lack([job])
        if job.config.topology.node_rank is not None and self.console.is_relayed():
            self.console = self.console.without_a_screen()
        run = self.start(job)
        if run.is_detached and not self.hand_over(run):
            print(run.name)
            return 0
        while run.report is None:
            self.poll([run])
        return self.finish(run)

    def hand_over(self, run: StartedRun) -> bool:
        """Returns whether the detached run has ended instead."""
        self._act_on_signals([run])
        return run.hand_over(lambda: self._act_on_signals([run])) is not None

    def start(self, job: Job, label: str = "") -> StartedRun:
        (run,) = starting.start([job], self.console.terminal, guards_here=self.guards_here)
        self.announce(run)
        if not run.is_detached:
            self.shown[run] = Attached(run, self.console, label=label)
            if run.scheduler and not label:
                from launcher.cli.prompt import Prompt  # which a local job need not load

                self.prompts[run] = Prompt(run)
        return run

    def announce(self, run: StartedRun) -> None:
        self.runs.append(run)
        if run.label:
            self.console.say(f"launch: {run.label} will run in {run.name}")

    def poll(self, runs: list[StartedRun], longest: float = math.inf) -> None:
        """None of them has ended. It waits for news for at most `longest` seconds."""
        self._act_on_signals(runs)
        for run in runs:
            run.poll(min(run.longest_pause, longest) / len(runs))
            if run in self.prompts and not self.stopped_by:
                self.prompts[run].step()

    def _act_on_signals(self, runs: list[StartedRun]) -> None:
        while self.signals:
            number = self.signals.popleft()
            if number in self.instead:
                self.instead[number]()
            elif number == signal.SIGHUP and not runs[0].node:
                self._leave(runs)
            elif number == signal.SIGTSTP:
                self._tell_local_nodes(signal.SIGTSTP)
                os.kill(os.getpid(), signal.SIGSTOP)
                self._tell_local_nodes(signal.SIGCONT)
            elif signal.Signals(number).name[3:] in runs[0].job.config.job.stop_signals:
                self.stop(number, runs)
            else:
                for run in runs:
                    run.pass_on(number)

    def _leave(self, runs: list[StartedRun]) -> None:
        """The terminal has gone. The job does not need it, once it has been started."""
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for run in runs:
            run.hand_over(lambda: self._act_on_signals(runs))
        carriers.hang_up()
        os._exit(128 + signal.SIGHUP)

    def stop(self, number: int, runs: list[StartedRun]) -> None:
        """Ask the runs to end. A second Ctrl-C kills them."""
        is_repeated = self.stopped_by is not None and number == signal.SIGINT
        self.stopped_by = number
        for run in reversed(runs):  # or ending one would let the next in its chain start
            if is_repeated:
                run.kill()
            else:
                run.stop(number)

    def finish(self, run: StartedRun) -> int:
        report, shown = run.report, self.shown.pop(run, None)
        assert report

        def last_words() -> None:
            if shown:
                shown.finish()
            run.finish()
            if report.state == "succeeded":
                run.discard_unwanted_logs()
            label = shown.follower.label if shown else ""
            text = render.verdict(report, run.directory.path, has_told_findings=True)
            if self.is_a_check:
                text += "\n" + render.outcome_of_a_check(report)
            self.console.say(label + text)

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
        if not report.exit_code and run.fetching and run.files.was_cut_short:
            # Whatever comes after `launch ... &&` expects the results.
            return 128 + self.stopped_by if self.stopped_by else 1
        return report.exit_code
