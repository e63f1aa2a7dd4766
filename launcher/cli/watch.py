"""`launch --watch`: keep a job's nodes when it ends, and run it again when its code is saved."""

import ast
import itertools
import math
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import yaml

from launcher.cli.keyboard import Keyboard
from launcher.cli.session import Session, say_what_nodes_will_lack
from launcher.client import sources, starting
from launcher.client.started import StartedRun
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import events
from launcher.model import protocol as p
from launcher.model.job import Job
from launcher.model.shipment import NewFile
from launcher.planning import prepare
from launcher.registry import installed
from launcher.shipping import code
from launcher.shipping.changes import Changes, NeedsANewJob

_WHILE_IT_RUNS, _WHILE_IT_RESTS = 0.05, 0.01
"""Seconds between looks."""
_BETWEEN_LOOKS = 1
"""For saves, while an attempt runs."""
_BEFORE_ASKING_AGAIN = 3
"""A node answers a request at once, and may then fail to pass it on."""


def watch(job: Job, job_file: Path | None, make_anew: Callable[[], Job]) -> int:
    """`make_anew` reads the command line again, for a change that the nodes cannot follow."""
    session = Session()
    while True:
        refuse_what_cannot_be_watched(job)
        watcher = Watcher(session, job, job_file, make_anew)
        exit_code = watcher.follow()
        if watcher.next_job is None or session.stopped_by:
            return exit_code
        job = watcher.next_job


def refuse_what_cannot_be_watched(job: Job) -> None:
    config = job.config
    if config.backend.extra.get("detach"):
        raise LaunchError("--watch stays with the job. Add backend.detach=false.")
    if config.job.snapshot:
        raise LaunchError("--watch runs your code as you save it. Add job.snapshot=false.")
    if config.topology.all_nodes > 1 and not installed().backend(config.backend.name).remote:
        raise LaunchError("--watch needs one `launch` for all nodes. Use a backend such as ssh.")


class Watcher:
    def __init__(
        self, session: Session, job: Job, job_file: Path | None, make_anew: Callable[[], Job]
    ) -> None:
        self.session, self.job, self.make_anew = session, job, make_anew
        self.job_file = str(job_file.resolve()) if job_file else None
        self.keyboard, self.sources = Keyboard(), sources.Sources(self._modules)
        self.sources.note_a_run(self._named_files())
        self.changes = Changes(job.shipment) if job.shipment and job.shipment.roots else None
        self.rest: events.Resting | None = None
        self.asked: p.Rerun | None = None
        """Until the job has woken."""
        self.asked_at = 0.0
        self.tell_at = math.inf
        """When to look for a save during an attempt, which is said once."""
        self.events_seen = 0
        self.complaint = ""
        self.is_leaving = False
        self.next_job: Job | None = None

    def _modules(self) -> set[str]:
        found = {*itertools.chain(*map(sources.modules_of, self.job.config.programs))}
        return found | {self.job_file} if self.job_file else found

    def _named_files(self) -> list[str]:
        found = [*itertools.chain(*map(sources.named_by, self.job.config.programs))]
        return [*found, self.job_file] if self.job_file else found

    def follow(self) -> int:
        say_what_nodes_will_lack([self.job])
        try:
            run = self.session.start(self.job)
            self.events_seen = len(run.earlier)
            self.session.instead[signal.SIGQUIT] = lambda: self._end_the_attempt(run)
            while run.report is None:
                self.session.poll([run], _WHILE_IT_RESTS if self.rest else _WHILE_IT_RUNS)
                self._follow_events(run)
                if self.is_leaving or self.session.stopped_by:
                    continue
                if self.asked:
                    self._ask_again(run, self.asked)
                elif self.rest:
                    self._attend(run)
                else:
                    self._tell_of_a_save(run)
        finally:
            self.session.instead.clear()
            self.keyboard.take_lines()
            self.sources.close()
        return self.session.finish(run)

    def _follow_events(self, run: StartedRun) -> None:
        known = run.events()
        for event in known[self.events_seen :]:
            if isinstance(event, events.Resting):
                self._rest(run, event)
            elif isinstance(event, events.AttemptStarted):
                self.tell_at = time.monotonic() + _BETWEEN_LOOKS
            elif isinstance(event, events.Stopping) and self.rest:
                if not (self.is_leaving or self.session.stopped_by):
                    run.say(render.printable(f"{event.reason}; it is watched no longer"))
            elif isinstance(event, events.Rerunning):
                if self.asked:
                    run.requests.take_answer(self.asked)
                self.rest = self.asked = None
        self.events_seen = len(known)

    def _rest(self, run: StartedRun, event: events.Resting) -> None:
        self.rest = event
        for path in self.sources.note_its_end(event.sources):
            name = render.printable(render.short(path))
            run.say(f"{name} changes in every run, so the job may write it, and it starts no other")
        self.keyboard.take_single_keys()  # first, since that drops what has been typed
        run.say("watching: save a source file or press Enter to run it again, q to leave")

    def _tell_of_a_save(self, run: StartedRun) -> None:
        if time.monotonic() < self.tell_at:
            return
        self.tell_at = time.monotonic() + _BETWEEN_LOOKS
        if saved := self.sources.modules_saved():
            self.tell_at, names = math.inf, render.printable(_names(saved))
            run.say(f"{names} changed, and runs after this attempt. Ctrl-\\ ends the attempt now.")

    def _end_the_attempt(self, run: StartedRun) -> None:
        if not self.rest and (latest := run.latest_attempt()):
            self.sources.changed_in_runs.clear()  # someone is there, and has been saving them
            run.requests.add(p.EndAttempt(attempt=latest.attempt))
        else:
            run.say("no attempt is running. Ctrl-C leaves.")

    def _attend(self, run: StartedRun) -> None:
        self.keyboard.take_single_keys()
        keys = self.keyboard.read() or b""
        if b"q" in keys:
            return self._leave(run)
        is_forced = b"\n" in keys or b"\r" in keys
        saved = self.sources.saved(at_once=is_forced)
        if not (saved or is_forced):
            return
        try:
            if not is_forced:
                _check_syntax(saved)
            self._run_again(run, saved)
        except LaunchError as error:
            if is_forced or str(error) != self.complaint:
                run.say(render.printable(f"not running it again yet: {error}"))
            self.complaint = str(error)

    def _run_again(self, run: StartedRun, saved: list[str]) -> None:
        assert self.rest
        with self.sources.about_to_run(self._named_files()):
            files = self._for_the_nodes(run, saved)
        if self.is_leaving:
            return
        reason = f"{_names(saved)} changed" if saved else ""
        self.complaint = ""
        self.keyboard.take_lines()
        self._ask(run, p.Rerun(after=self.rest.attempts, reason=reason, files=files))

    def _ask(self, run: StartedRun, rerun: p.Rerun) -> None:
        self.asked, self.asked_at = rerun, time.monotonic()
        run.requests.add(rerun)

    def _ask_again(self, run: StartedRun, rerun: p.Rerun) -> None:
        """Under a new id, since a node passes each request on only once."""
        is_due = time.monotonic() - self.asked_at >= _BEFORE_ASKING_AGAIN
        if is_due and rerun.id in run.requests.answers:
            run.requests.take_answer(rerun)
            self._ask(run, p.Rerun(after=rerun.after, reason=rerun.reason, files=rerun.files))

    def _for_the_nodes(self, run: StartedRun, saved: list[str]) -> tuple[NewFile, ...]:
        """The code that they lack. If that would not be enough, this leaves for a new job."""
        try:
            return self._changed_code(saved)
        except NeedsANewJob as why:
            self._start_anew(run, str(why))
            return ()

    def _changed_code(self, saved: list[str]) -> tuple[NewFile, ...]:
        if self.job_file in saved:
            raise NeedsANewJob("the job's file has changed")
        if prepare.frameworks_have_changed(self.job, installed()):
            raise NeedsANewJob("the program imports another framework")
        if self.changes is None:
            return ()
        code.look_afresh()
        shipment = prepare.ship(self.job.config, installed())
        if shipment.imports != self.changes.shipment.imports:
            raise NeedsANewJob("the project has other packages")
        return self.changes.since_it_was_sent(shipment)

    def _start_anew(self, run: StartedRun, why: str) -> None:
        code.look_afresh()
        job = self.make_anew()
        refuse_what_cannot_be_watched(job)
        if job.config.run.dir:
            raise LaunchError(f"{why}, which takes a new run, and run.dir is in use. Press q.")
        starting.check(job)
        run.say(f"{why}, so this run ends, and a new one begins")
        self.next_job = job
        self._leave(run)

    def _leave(self, run: StartedRun) -> None:
        self.is_leaving = True
        self.keyboard.take_lines()
        run.requests.add(p.Cancel())


def _names(paths: list[str]) -> str:
    return render.hosts([*map(render.short, paths)])


def _check_syntax(paths: list[str]) -> None:
    """A run would only fail, and would cost the template its imports."""
    for path in paths:
        try:
            if path.endswith(".py"):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    ast.parse(Path(path).read_bytes(), path)
            elif path.endswith((".yaml", ".yml")):
                list(yaml.parse(Path(path).read_bytes()))
        except SyntaxError as error:
            raise _broken(path, error.lineno, f"SyntaxError: {error.msg}") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            raise _broken(path, line, str(error.problem)) from None
        except (OSError, ValueError, RecursionError, MemoryError, yaml.YAMLError):
            continue  # the program will say what is wrong


def _broken(path: str, line: int | None, problem: str) -> LaunchError:
    return LaunchError(
        f"{render.short(path)}:{line}: {problem}. Save it again, or press Enter to run it all the "
        "same."
    )
