"""Which run a command means, and the state of many."""

import os
import time
from pathlib import Path

from launcher.client.recall import recall
from launcher.client.run import Run
from launcher.client.state import GOING_ON
from launcher.config import places
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.registry import installed
from launcher.runs import account, catalog
from launcher.runs.catalog import Entry
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.runs.sweep import SWEEP_FILE, SweepDir


def default_root() -> str:
    """./runs, unless the user's defaults say otherwise."""
    defaults = places.user_defaults()
    if not (defaults.is_file() and b"root" in defaults.read_bytes().replace(b"\0", b"")):
        return "runs"
    from launcher.config.compose import compose

    return os.path.expanduser(compose(installed(), []).run.root)


def _candidates(name: str | None) -> list[Path]:
    if name is None:
        return []
    return [Path(name)] if os.path.isdir(name) else [Path(default_root(), name)]


def sweep_named(name: str | None) -> SweepDir | None:
    return next((SweepDir(path) for path in _candidates(name) if catalog.is_a_sweep(path)), None)


def _named(name: str | None) -> RunDir | None:
    if sweep_named(name):
        raise LaunchError(
            f"{name} is a sweep. Name one of the runs that `launch status {name}` lists."
        )
    return next((RunDir(path) for path in _candidates(name) if catalog.is_a_run(path)), None)


def _readable(folder: str | None) -> list[Entry]:
    root = folder or default_root()
    found = catalog.entries(root)
    if readable := [each for each in found if each.created]:
        return readable
    what = f"no run in {root} can be read" if found else f"there is no run in {root}"
    raise LaunchError(f"{what}. Name a run directory.")


def directory(name: str | None) -> RunDir:
    """By default, or if `name` is a folder of runs, the latest."""
    return _named(name) or RunDir(_readable(name)[0].path)


def latest(name: str | None) -> Run:
    return Run.open(directory(name))


def going_on(name: str | None) -> RunDir:
    """By default, the one that has not ended. If all have, it is the latest."""
    if named := _named(name):
        return named
    found = _readable(name)
    active = _not_ended(found)
    if len(active) > 1:
        sweeps = {each.sweep for each in active}
        lines = _listed([f"{short(each.path)}  {' '.join(each.overrides)}" for each in active])
        if len(sweeps) == 1 and (sweep := sweeps.pop()):
            lines.append(f"They are trials of the sweep {short(sweep)}.")
        raise LaunchError("\n".join([f"{len(active)} runs are going on. Name one:", *lines]))
    return RunDir((active or found)[0].path)


def run_or_sweep_going_on() -> str:
    """As `going_on`, but a trial stands for its sweep, which counts even before its first trial."""
    root = default_root()
    sweeps = (SweepDir(file.parent) for file in Path(root).glob(f"sweep-*/{SWEEP_FILE}"))
    active = {os.path.abspath(each.path) for each in sweeps if each.is_being_run()}
    found = catalog.entries(root) if active else _readable(None)
    active.update(map(_whole, _not_ended([each for each in found if each.created])))
    if len(active) > 1:
        lines = _listed([short(path) for path in sorted(active)])
        raise LaunchError("\n".join([f"{len(active)} runs are going on. Name one:", *lines]))
    return active.pop() if active else _whole(found[0])


def _whole(entry: Entry) -> str:
    is_a_trial = entry.sweep and catalog.is_a_sweep(Path(entry.sweep))
    return os.path.abspath(str(entry.sweep) if is_a_trial else entry.path)


def _not_ended(found: list[Entry]) -> list[Entry]:
    for each in found:
        settle(each, ask=False)
    active = [each for each in found if each.state in GOING_ON]
    if len(active) > 1:  # some may have ended since they were last heard of
        for each in active:
            settle(each, ask=True)
    return [each for each in active if each.state in GOING_ON]


def _listed(names: list[str]) -> list[str]:
    lines = [f"  {name}".rstrip() for name in names]
    if len(lines) > 10:
        lines[10:] = ["  ..."]
    return lines


def settle(entry: Entry, ask: bool) -> None:
    """Fill in the state of a run that has no report. Unless we may `ask`, nobody is contacted."""
    if entry.state not in (None, *GOING_ON):
        return
    try:
        directory = RunDir(entry.path)
        if ask:
            run = Run.open(directory)
            state, heard_at = run.state, run.last_heard()
            run.close()
        else:
            state, heard_at = recall(Start.latest(directory))
        entry.state, entry.cause = state.name, state.detail
        until = None if state.has_ended else time.time()
        if state.name == "unknown":
            until = entry.last_heard = heard_at
        events = directory.read_events()[0]
        entry.duration = account.elapsed(events, until)
        if state.name == "running":
            entry.cause = account.rest(events) or entry.cause
        if state.report and state.name != "died":
            entry.exit_code, entry.attempts = state.report.exit_code, state.report.attempts
    except (LaunchError, OSError, KeyError, TypeError) as error:
        entry.state, entry.cause = "damaged", str(error)
