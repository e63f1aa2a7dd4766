"""`launch clean`"""

import os
import shutil
import sys
import time
from pathlib import Path

from launcher.cli import runs
from launcher.cli.parsers import Parser
from launcher.client.run import Run
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.present.tables import show_lines
from launcher.runs import catalog, presence
from launcher.runs.catalog import Entry
from launcher.runs.directory import RunDir
from launcher.runs.sweep import SweepDir
from launcher.worker.debug import swallow

_ENDED = ("succeeded", "failed", "cancelled", "died")
_A_MONTH = 30 * 86400


def main(arguments: list[str]) -> int:
    parser = Parser("clean")
    runs.add_filters(parser)
    parser.add_argument(
        "--older-than",
        type=runs.seconds,
        metavar="AGE",
        help="default: 30d, unless --keep is given",
    )
    parser.add_argument("--keep", type=runs.count, metavar="N", help="spare the newest N")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    options = parser.parse_args(arguments)
    least_age, now = options.older_than, time.time()
    if least_age is None:
        least_age = _A_MONTH if options.keep is None else 0
    ended = [each for each in runs.matching(options) if _may_go(each)][options.keep :]
    old = [each for each in ended if now - _ended_at(each) >= least_age]
    if not old:
        print(f"nothing to remove; no run there ended {runs.age(least_age)} ago or more")
        return 0
    sizes = [_size(each.path) for each in old]
    rows = [
        (each.path, str(each.state), runs.age(now - _ended_at(each)), render.size(size))
        for each, size in zip(old, sizes, strict=True)
    ]
    show_lines(("run", "state", "ended", "size"), rows)
    what = f"{len(old)} run{'s' if old[1:] else ''}, {render.size(sum(sizes))} in all"
    print(f"This removes {what}, with any checkpoints in them.", flush=True)
    if options.dry_run or not (options.yes or _is_confirmed()):
        print(
            "Nothing was removed." + ("" if options.dry_run else " --yes removes without asking.")
        )
        return 0
    return _remove(old)


def _may_go(entry: Entry) -> bool:
    """A node may still be at work after the report, and a sweep needs its earlier trials."""
    busy = (RunDir(path) for path in (entry.path, entry.sweep) if path)
    is_idle = entry.state in _ENDED and not any(map(presence.is_anyone_at_work, busy))
    return is_idle and not os.path.islink(entry.path)


def _ended_at(entry: Entry) -> float:
    """A job may have waited in a queue for long, so its last event counts too."""
    with swallow(OSError, KeyError, IndexError, TypeError):
        return float(max(entry.started, RunDir(entry.path).read_events()[0][-1]["time"]))
    return entry.started


def _size(path: str) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with swallow(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def _is_confirmed() -> bool:
    with swallow(EOFError):
        return sys.stdin.isatty() and input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    return False


def _remove(entries: list[Entry]) -> int:
    removed = 0
    for entry in entries:
        # It may have been resumed while we waited for an answer.
        if catalog.entry(entry.path) and Run.open(RunDir(entry.path)).state()[0] in _ENDED:
            try:
                shutil.rmtree(entry.path)
                removed += 1
            except OSError as error:
                print(f"launch: cannot remove {entry.path}: {error.strerror}", file=sys.stderr)
    for sweep in (SweepDir(Path(path)) for path in {each.sweep for each in entries} if path):
        with swallow(OSError, LaunchError):
            if not any(map(sweep.run_of, sweep.trials())):
                shutil.rmtree(sweep.path)
    print(f"Removed {removed} of {len(entries)}.")
    return int(removed < len(entries))
