"""`launch clean`"""

import sys
import time
from pathlib import Path

from launcher.cli import runs
from launcher.cli.parsers import Parser
from launcher.client import cleaning
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.present.tables import show_lines
from launcher.runs import catalog
from launcher.worker.debug import swallow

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
    least_age = options.older_than
    if least_age is None:
        least_age = _A_MONTH if options.keep is None else 0
    entries = list(runs.matching(options, ask_before=time.time() - least_age))
    for entry in entries:
        if entry.state == "unknown" and time.time() - entry.started >= least_age:
            print(
                render.printable(f"{entry.path} is left alone, since it may be live: {entry.cause}")
            )
    if not entries and catalog.holds_a_run(Path(runs.root(options))):
        raise LaunchError(
            f"{runs.root(options)} is a run, and not a folder of runs. Name the folder above it, "
            "and pick the run with --match."
        )
    ended = [entry for entry in entries if cleaning.may_go(entry)][options.keep :]
    now = time.time()
    measured = (cleaning.measure(entry) for entry in ended if now - entry.started >= least_age)
    old = [each for each in measured if each and max(0, now - each.last_sign_of_life) >= least_age]
    if not old:
        print(f"nothing to remove; no run there ended {runs.age(least_age)} ago or more")
        return 0
    _show(old, now)
    if options.dry_run:
        print("Nothing was removed.")
        return 0
    if not (options.yes or _is_confirmed()):
        print("Nothing was removed. --yes removes without asking.")
        return 0
    cleaner = cleaning.Cleaner(lambda line: print(render.printable(line)))
    removed = [each for each in old if cleaner.remove(each)]
    cleaning.remove_empty_sweeps(removed)
    print(f"Removed {len(removed)} of {len(old)}.")
    return int(len(removed) < len(old))


def _show(old: list[cleaning.Candidate], now: float) -> None:
    rows = [
        (
            each.entry.path,
            str(each.entry.state),
            runs.age(now - each.last_sign_of_life),
            render.size(each.size),
        )
        for each in old
    ]
    show_lines(("run", "state", "ended", "size"), rows)
    count = f"{len(old)} run{'s' if old[1:] else ''}"
    size = render.size(sum(each.size for each in old))
    if any(each.ran_elsewhere for each in old):
        print(
            f"This removes {count}, {size} on this machine, with any checkpoints that are here.\n"
            "A host's folder goes too if all its files have been fetched. Any others stay on the "
            "host, and their run is kept unless you have given them up."
        )
    else:
        print(f"This removes {count}, {size} in all, with any checkpoints in them.")
    for each in old:
        if each.is_in_the_users_folder:
            text = f"{each.entry.path} may have files of yours, so only launch's own are removed."
            print(render.printable(text))
    sys.stdout.flush()


def _is_confirmed() -> bool:
    with swallow(EOFError):
        return sys.stdin.isatty() and input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    return False
