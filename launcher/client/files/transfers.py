"""A run's transfers of the job's own files, over all its starts."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence

from launcher.client import memory, trust
from launcher.client.files import account
from launcher.client.files import home as homes
from launcher.client.files.progress import Progress
from launcher.client.files.pull import Outcome, Pull, Wish
from launcher.client.files.push import Push
from launcher.client.files.sources import Interrupted, Source, Sources
from launcher.client.files.tally import Tally
from launcher.client.waiting import Say, waiting_for
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.events import AttemptStarted
from launcher.model.job import Submission
from launcher.model.report import Report
from launcher.registry import installed
from launcher.runs.directory import RunDir
from launcher.runs.lock import locked
from launcher.runs.start import Start

_FOR_THE_LOCK = 0.5


def submissions(run: RunDir) -> dict[int, Submission]:
    """Those of its starts that had routes, the latest first. It contacts nobody."""
    found = {}
    for start in reversed(Start.all(run)):
        submitted, is_ours = trust.load(start)
        if is_ours and submitted.handle and submitted.backend in installed().providers["backend"]:
            submission = installed().backend(submitted.backend).attach(submitted.handle)
            if submission and submission.has_routes:
                found[start.number] = submission
    return found


class Transfers:
    """It uses submissions of its own, so it may work in another thread than its `Run`."""

    def __init__(self, start: Start, say: Say, progress: Progress, own: Submission | None) -> None:
        """`own` stands in for that of `start`, should it not be found again."""
        self.start, self.run, self.say, self.name = start, start.run, say, short(start.run.path)
        self.submissions = ({start.number: own} if own else {}) | submissions(self.run)
        self.sources, self.progress = Sources(), progress
        self.was_cut_short = False
        """The last fetch was interrupted, or has failed."""
        self.out_of_reach: Collection[str] = ()
        """The names of routes that are not worth waiting for."""

    def unfetched_starts(self) -> list[int]:
        final_for = self.tally.final_for
        return [number for number in self.submissions if number > final_for]

    def left(self) -> str:
        """What is known to be still on the nodes, in words."""
        return self.tally.left

    @property
    def tally(self) -> Tally:
        return Tally.of(self.run)

    def interrupt(self) -> None:
        self.sources.interrupt()

    def go_on(self) -> None:
        """After an interruption."""
        self.sources = Sources()

    def _find(self, starts: Collection[int]) -> list[Source]:
        """Those of the starts' nodes that may have files which we lack."""
        found: dict[str, Source] = {}
        tally = self.tally
        for number in sorted(starts, reverse=True):
            submission, known = self.submissions[number], memory.load(Start(self.run, number)).nodes
            for route in submission.file_routes():
                key = memory.key_of(route)
                never_had_the_job = (
                    key in known and known[key].is_collected and not known[key].token
                )
                is_emptied = number != max(starts) and tally.has_all_of(route, number)
                if not (key in found or never_had_the_job or is_emptied):
                    found[key] = source = Source(route, submission, number)
                    if not route.command or route.name in self.out_of_reach:
                        source.trouble = "it cannot be reached"
        return list(found.values())

    # Fetching.

    def fetch_the_rest(self, report: Report, only_look: bool = False) -> bool:
        """For a run that has ended: as much as backend.max_fetch allows. It says what it lacks.
        Returns whether it is now known which files the job has."""
        if self.finds_that_there_are_none():
            return True
        limit = 0 if only_look else self.run.info().get("max_fetch")
        try:
            outcome = self._pull(self._wish(report, (), limit), self.unfetched_starts(), only_look)
        except LaunchError as error:
            self.say(f"{error} Then `launch pull {self.name}` fetches the job's files.")
            return False
        return outcome is not None and not (outcome.unreached and outcome.lacks_a_disk)

    def remove_what_is_fetched(self) -> None:
        tally = self.tally
        for number, submission in self.submissions.items():
            if number <= tally.final_for and number not in tally.kept_by:
                with waiting_for("the job's keeper to be removed", self.say):
                    submission.remove_files()
                    if number < self.start.number and self._has_the_logs_of(number):
                        submission.clean_up()  # which had to wait for its files
                for message in submission.messages():
                    self.say(message)

    def _has_the_logs_of(self, number: int) -> bool:
        known = memory.load(Start(self.run, number))
        collected = [node.is_collected for node in known.nodes.values()]
        return known.is_complete or bool(collected and all(collected))

    def pull(self, report: Report | None, patterns: Sequence[str]) -> Outcome | None:
        """For `launch pull`. There is no `report` while the job is going on."""
        if report:
            self.finds_that_there_are_none()
        return self._pull(self._wish(report, patterns, None), self.submissions)

    def _wish(self, report: Report | None, patterns: Sequence[str], limit: int | None) -> Wish:
        if report is None:
            return Wish(self.start.number, False, patterns=patterns)
        has_succeeded = report.state == "succeeded"
        return Wish(self.start.number, True, has_succeeded, report.attempts - 1, patterns, limit)

    def finds_that_there_are_none(self) -> bool:
        """Most short jobs write no file, and their nodes have said so as they ended."""
        starts = self.unfetched_starts()
        if starts != [self.start.number]:
            return not starts
        nodes = memory.load(self.start).nodes
        attempts = [e for e in self.run.read_events()[0] if isinstance(e, AttemptStarted)]
        has_heard_all = len(attempts) == 1 and len(attempts[0].nodes) <= sum(
            node.is_collected and node.has_seen_the_end for node in nodes.values()
        )
        if not has_heard_all or any(node.has_files for node in nodes.values()):
            return False
        with contextlib.suppress(OSError):
            dataclasses.replace(self.tally, final_for=self.start.number).save(self.run)
        return True

    def _pull(self, wish: Wish, starts: Collection[int], is_quiet: bool = False) -> Outcome | None:
        """None if it was interrupted. Raises LaunchError."""
        self.was_cut_short = True
        try:
            with self._our_turn(), waiting_for(self._awaited, self.say):
                pull = Pull(self.run, wish, self.sources, self.progress)
                outcome = pull.fetch(lambda: self._find(starts))
        except (Interrupted, KeyboardInterrupt) as interruption:
            self.say(f"the job's files stay on its nodes; `launch pull {self.name}` goes on")
            if isinstance(interruption, KeyboardInterrupt):
                raise
            return None
        except OSError as error:
            where = error.filename or self.run.path
            raise LaunchError(f"cannot write {where}: {error.strerror}. Put that right.") from None
        self.was_cut_short = bool(outcome.failed)
        if not is_quiet:
            for line in account.lines(outcome, wish, self.name):
                self.say(line)
        return outcome

    def _awaited(self) -> str:
        silent = [each.route.name for each in self.sources.all if each.stream and not each.holdings]
        return f"{silent[0]} to list the job's files" if silent else ""

    def _our_turn(self) -> contextlib.ExitStack:
        (self.run.own / "incoming").mkdir(0o700, exist_ok=True)
        with waiting_for("another command that is fetching the job's files", self.say):
            while True:
                with contextlib.suppress(TimeoutError), contextlib.ExitStack() as stack:
                    stack.enter_context(locked(self.run.own / "incoming", _FOR_THE_LOCK))
                    return stack.pop_all()
                self.sources.pause(0)

    def give_up(self) -> None:
        """On the user's word, whatever is only on the nodes is no longer wanted."""
        keepers = []
        with contextlib.suppress(LaunchError):
            keepers = [each for each in self._find(self.submissions) if each.route.keeps_files]
        with self._our_turn():
            home = homes.load(self.run)
            home.forget_what_is_not_here()
            homes.save(self.run, home)
            Tally(final_for=self.start.number, given_up_to=self.start.number).save(self.run)
        # A claim of the user's outlives its keeper.
        with contextlib.closing(self.sources):
            self.sources.open(keepers)
            self.sources.have_copies_dropped()

    # Sending.

    def send(self, secret: str) -> None:
        """Raises LaunchError."""
        earlier = [number for number in self.unfetched_starts() if number != self.start.number]

        def find() -> list[Source]:
            with contextlib.suppress(LaunchError):
                found = self._find([self.start.number, *earlier])
                return [s for s in found if s.start not in earlier or s.route.keeps_files]
            return []

        try:
            Push(self.run, self.start.number).send(self.sources, find, secret, self.progress)
        except Interrupted:
            pass
        except OSError as error:
            raise LaunchError(f"cannot use {error.filename}: {error.strerror}") from None


class InTheBackground:
    """A transfer, for a client that must go on looking after its runs meanwhile."""

    def __init__(self, transfers: Transfers, work: Callable[[], object]) -> None:
        self.transfers, self.work = transfers, work
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="files", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            self.error = error

    def is_done(self) -> bool:
        """Raises what the work has raised, once."""
        if self.thread.is_alive():
            return False
        error, self.error = self.error, None
        if error:
            raise error
        return True

    def interrupt(self) -> None:
        self.transfers.interrupt()
