"""`launch --watch`: keep a job's nodes when it ends, and run it again when its code is saved."""

import ast
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path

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


def watch(job: Job, job_file: Path | None, make_anew: Callable[[], Job]) -> int:
    """`make_anew` reads the command line again, for a change that the nodes cannot follow."""
    session = Session()
    while True:
        _refuse_what_cannot_be_watched(job)
        watcher = Watcher(session, job, job_file, make_anew)
        exit_code = watcher.follow()
        if watcher.next_job is None or session.stopped_by:
            return exit_code
        job = watcher.next_job


def _refuse_what_cannot_be_watched(job: Job) -> None:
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
        self.keyboard, self.sources = Keyboard(), sources.Sources()
        self.sources.note_a_run(self._known_files())
        self.changes = Changes(job.shipment) if job.shipment and job.shipment.roots else None
        self.rest: events.Resting | None = None
        self.events_seen = 0
        self.complaint = ""
        self.is_leaving = False
        self.next_job: Job | None = None

    def _known_files(self) -> list[str]:
        programs = self.job.config.programs
        self.modules = {*itertools.chain(*map(sources.modules_of, programs))}
        self.modules.update(filter(None, [self.job_file]))
        return [*self.modules, *itertools.chain(*map(sources.named_by, programs))]

    def follow(self) -> int:
        say_what_nodes_will_lack([self.job])
        try:
            run = self.session.start(self.job)
            self.events_seen = len(run.earlier)
            while run.report is None:
                self.session.poll([run], _WHILE_IT_RESTS if self.rest else _WHILE_IT_RUNS)
                self._follow_events(run)
                if self.rest and not (self.is_leaving or self.session.stopped_by):
                    self._attend(run)
        finally:
            self.keyboard.take_lines()
            self.sources.close()
        return self.session.finish(run)

    def _follow_events(self, run: StartedRun) -> None:
        known = run.events()
        for event in known[self.events_seen :]:
            if isinstance(event, events.Resting):
                self.rest = event
                self.sources.note_its_end(event.sources, self.modules)
        self.events_seen = len(known)

    def _attend(self, run: StartedRun) -> None:
        self.keyboard.take_single_keys()
        keys = self.keyboard.read() or b""
        if b"q" in keys:
            return self._leave(run)
        saved = self.sources.saved()
        is_forced = b"\n" in keys or b"\r" in keys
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
        earlier = dict(self.sources.as_run)
        self.sources.note_a_run(self._known_files())
        try:
            files = self._for_the_nodes(saved)
        except NeedsANewJob as why:
            return self._start_anew(run, str(why))
        except LaunchError:
            self.sources.as_run |= earlier
            raise
        names = render.hosts([*map(render.short, saved)])
        reason = f"{names} changed" if saved else ""
        run.requests.add(p.Rerun(after=self.rest.attempts, reason=reason, files=files))
        self.rest, self.complaint = None, ""
        self.keyboard.take_lines()

    def _for_the_nodes(self, saved: list[str]) -> tuple[NewFile, ...]:
        """The code that they lack. Raises NeedsANewJob if that would not be enough."""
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
        _refuse_what_cannot_be_watched(job)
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


def _check_syntax(paths: list[str]) -> None:
    """A run would only fail, and would cost the template its imports."""
    for path in paths:
        if not path.endswith(".py"):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse(Path(path).read_bytes(), path)
        except SyntaxError as error:
            raise LaunchError(
                f"{render.short(path)}:{error.lineno}: SyntaxError: {error.msg}. Save it again, or "
                "press Enter to run it all the same."
            ) from None
        except (OSError, ValueError, RecursionError, MemoryError):
            continue  # its own Python will say what is wrong
