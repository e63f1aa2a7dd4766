"""Remove runs that are proved to have ended, here and on their hosts."""

import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from launcher.client import hosts, memory
from launcher.client.run import Run
from launcher.client.waiting import Say, on_stderr
from launcher.errors import LaunchError
from launcher.runs import removal
from launcher.runs.catalog import Entry
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.runs.sweep import SweepDir
from launcher.worker.debug import swallow

_ENDED = ("succeeded", "failed", "cancelled", "died")


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    start: int
    size: int
    last_sign_of_life: float
    is_in_the_users_folder: bool
    ran_elsewhere: bool
    """Its nodes had disks of their own, so `size` counts only what has been fetched."""


def may_go(entry: Entry) -> bool:
    """A node may still be at work after the report, and a sweep needs its earlier trials."""
    if entry.state not in _ENDED or os.path.islink(entry.path):
        return False
    if entry.sweep and SweepDir(Path(entry.sweep)).is_being_run():
        return False
    run = RunDir(entry.path)
    with swallow(LaunchError):
        return not any(start.is_live() for start in (Start.latest(run), *Start.all(run)))
    return False


def measure(entry: Entry) -> Candidate | None:
    """None, after a line on the console, if its files cannot be read."""
    try:
        return _measure(entry)
    except (OSError, LaunchError, KeyError, TypeError) as error:
        on_stderr(f"{entry.path} is left alone: {error}")
        return None


def _measure(entry: Entry) -> Candidate:
    """A healthy job writes no events, so its logs and checkpoints count as signs of life too."""
    run, size = RunDir(entry.path), 0
    start = Start.latest(run)
    signs = [entry.started, start.nodes.life().seen_at]
    signs += [event.time for event in run.read_events()[0][-1:]]
    # The time of a copy says when somebody has looked, and not when the job has written.
    ran_elsewhere = bool(memory.load(start).nodes)
    fetched = [*map(run.attempt, run.attempts())] if ran_elsewhere else []
    for top in removal.contents(run):
        is_a_sign = top != run.own and top not in fetched and not run.is_our_copy(top.name)
        for path in removal.files_below(top):
            with swallow(OSError):
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    size += status.st_size
                    signs += [status.st_mtime] if is_a_sign else []
    is_in_the_users_folder = removal.is_in_the_users_folder(run)
    return Candidate(entry, start.number, size, max(signs), is_in_the_users_folder, ran_elsewhere)


class Cleaner:
    def __init__(self, say: Say) -> None:
        self.say = say
        self.unreachable: dict[str, str] = {}
        """Why each host could not be reached. It is not waited for again with every run."""

    def remove(self, candidate: Candidate) -> bool:
        """Returns whether it has been removed. If not, it has said why."""
        try:
            return self._remove(RunDir(candidate.entry.path), candidate)
        except (OSError, LaunchError) as error:
            why = getattr(error, "strerror", None) or error
            self.say(f"cannot remove {candidate.entry.path}: {why}")
            return False

    def _remove(self, run: RunDir, candidate: Candidate) -> bool:
        # We claim the next start, so that nobody can resume the run while we remove it.
        claim = Start(run, max(each.number for each in (Start.latest(run), *Start.all(run))) + 1)
        if not may_go(candidate.entry) or not claim.claim("clean"):
            self.say(f"{run.path} is kept: it has been resumed")
            return False
        try:
            if Start.latest(run).number != candidate.start:
                self.say(f"{run.path} is kept: it has been resumed")
                return False
            if not self._remove_from_the_nodes(run):
                return False
            removal.remove(run, removal.contents(run))
            return True
        finally:
            shutil.rmtree(claim.path, ignore_errors=True)

    def _remove_from_the_nodes(self, directory: RunDir) -> bool:
        """Only the run directory says where their folders are, so it stays until they are gone."""
        latest = Run.at(Start.latest(directory))
        name = latest.name
        if latest.obstacle:
            self.say(f"{name} ran on other machines, and any folders that it has there stay")
        if latest.scheduler and not self._collect(latest):
            return False
        if not self._has_the_files(latest):
            return False
        earlier = [each for each in Start.all(directory) if each.number < latest.start.number]
        decided: set[str] = set()
        is_any_unreached = False
        for run in (latest, *map(Run.at, reversed(earlier))):
            if run is not latest:
                run.release()
            kept, unreached = hosts.discard_folders(run, decided, self.unreachable)
            run.close()
            for line in (*kept, *unreached):
                self.say(line)
            is_any_unreached |= bool(unreached) and not run.memory.is_given_up
        if is_any_unreached and not latest.memory.is_given_up:
            self.say(f"{name} is kept. If that is for good, run `launch cancel --force {name}`.")
            return False
        return True

    def _has_the_files(self, run: Run) -> bool:
        """Nodes that have been given up count only if they answer."""
        if not run.files.unfetched_starts():
            return True
        left = run.files.left()
        if run.memory.is_given_up and not left:
            return True
        self.say(
            f"{run.name} is kept, since it lacks {left or 'files that its nodes may have'}. "
            f"`launch pull {run.name}` fetches them, and with --give-up does without them."
        )
        return False

    def _collect(self, run: Run) -> bool:
        """Returns whether it has ended, and its nodes have nothing left to fetch."""
        if not run.observe().has_ended:
            self.say(f"{run.name} is kept: it is {run.state.name}")
            return False
        if run.routed:
            run.fetch_files(only_look=True)
        run.collect()
        run.close()
        if run.routed and not (run.memory.is_complete or run.memory.is_given_up):
            self.say(f"{run.name} is kept, since its nodes may have logs that it lacks")
            return False
        return True


def remove_empty_sweeps(removed: list[Candidate]) -> None:
    for path in {each.entry.sweep for each in removed if each.entry.sweep}:
        sweep = SweepDir(Path(path))
        with swallow(OSError, LaunchError):
            if not sweep.is_being_run() and not any(map(sweep.run_of, sweep.trials())):
                sweep.remove()
