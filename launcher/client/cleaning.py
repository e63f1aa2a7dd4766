"""Remove runs that are proved to have ended, here and on their hosts."""

import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from launcher.client import hosts
from launcher.client.run import Run
from launcher.client.waiting import Say
from launcher.errors import LaunchError
from launcher.runs import removal
from launcher.runs.catalog import Entry
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.runs.sweep import SweepDir
from launcher.worker.debug import swallow

_ENDED = ("succeeded", "failed", "cancelled", "died")
_MADE_BY_LOOKING = ("report.html", "profile.html")


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    start: int
    size: int
    last_sign_of_life: float
    is_in_the_users_folder: bool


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


def measure(entry: Entry) -> Candidate:
    """A healthy job writes no events, so its logs and checkpoints count as signs of life too."""
    run, size = RunDir(entry.path), 0
    start = Start.latest(run)
    signs = [entry.started, start.nodes.life().seen_at]
    signs += [event.time for event in run.read_events()[0][-1:]]
    for top in removal.contents(run):
        is_a_sign = top != run.own and not (
            top.name in _MADE_BY_LOOKING and run.is_our_copy(top.name)
        )
        for path in removal.files_below(top):
            with swallow(OSError):
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    size += status.st_size
                    signs += [status.st_mtime] if is_a_sign else []
    return Candidate(entry, start.number, size, max(signs), removal.is_in_the_users_folder(run))


def remove(candidate: Candidate, say: Say) -> bool:
    """Returns whether it has been removed. If not, it has said why."""
    path = candidate.entry.path
    run = RunDir(path)
    try:
        # The next start is ours, so nobody can resume the run while we remove it.
        guard = Start(run, max(s.number for s in (Start.latest(run), *Start.all(run))) + 1)
        if not may_go(candidate.entry) or not guard.claim("clean"):
            say(f"{path} is kept: it has been resumed")
            return False
        try:
            if Start.latest(run).number != candidate.start:
                say(f"{path} is kept: it has been resumed")
                return False
            if not _remove_from_the_nodes(run, guard, say):
                return False
            removal.remove(run, removal.contents(run))
        finally:
            shutil.rmtree(guard.path, ignore_errors=True)
    except (OSError, LaunchError) as error:
        say(f"cannot remove {path}: {getattr(error, 'strerror', None) or error}")
        return False
    return True


def _remove_from_the_nodes(directory: RunDir, guard: Start, say: Say) -> bool:
    """Only the run directory says where their folders are, so it stays until they are gone."""
    starts = [start for start in Start.all(directory) if start.number < guard.number]
    latest = Start.latest(directory).number
    for start in reversed(starts):
        run = Run.at(start)
        if not run.scheduler:
            continue
        if start.number == latest:
            if not run.observe().has_ended:
                say(f"{run.name} is kept: it is {run.state.name}")
                return False
            run.collect()
            run.close()
            if run.routed and not (run.memory.is_complete or run.memory.is_given_up):
                say(f"{run.name} is kept, since its nodes may have logs that it lacks")
                return False
        kept, unreached = hosts.discard_folders(run)
        for line in (*kept, *unreached):
            say(line)
        if unreached and start.number == latest and not run.memory.is_given_up:
            say(f"{run.name} is kept. If that is for good, run `launch cancel --force {run.name}`.")
            return False
    return True


def remove_empty_sweeps(removed: list[Candidate]) -> None:
    for path in {each.entry.sweep for each in removed if each.entry.sweep}:
        sweep = SweepDir(Path(path))
        with swallow(OSError, LaunchError):
            if not sweep.is_being_run() and not any(map(sweep.run_of, sweep.trials())):
                sweep.remove()
