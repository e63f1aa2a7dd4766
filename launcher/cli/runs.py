"""`launch runs`"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator

from launcher.cli.parsers import Parser
from launcher.client import finding
from launcher.client.state import GOING_ON
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import values
from launcher.present.tables import show_lines
from launcher.runs import catalog
from launcher.runs.catalog import Entry
from launcher.runs.files import FORMAT

STATES = ("running", "pending", "succeeded", "failed", "cancelled", "died", "unknown", "damaged")
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def main(arguments: list[str]) -> int:
    parser = Parser("runs")
    add_filters(parser)
    parser.add_argument("--since", type=seconds, metavar="AGE", help="such as 2h or 3d")
    parser.add_argument("--limit", "-n", type=count, metavar="N", help="only the newest N")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    now = time.time()
    found = matching(options, now - options.since if options.since is not None else 0)
    chosen = list(itertools.islice(found, options.limit))
    if options.json:
        print(json.dumps({"format": FORMAT, "runs": [*map(_as_json, chosen)]}))
    elif not chosen:
        print(f"no run in {root(options)} matches" if arguments else f"no runs in {root(options)}")
    else:
        _print(chosen, now)
    return 0


def seconds(text: str) -> float:
    try:
        return values.duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError("it takes a whole number")
    return int(text)


def add_filters(parser: Parser) -> None:
    parser.add_argument("root", nargs="?", metavar="FOLDER", help="default: run.root, or ./runs")
    parser.add_argument("--state", action="append", choices=STATES, help="may be repeated")
    parser.add_argument("--name", help="job.name, which is the script's by default")
    parser.add_argument("--match", metavar="TEXT", help="in the directory, overrides or cause")


def root(options: argparse.Namespace) -> str:
    if options.root and not os.path.isdir(options.root):
        raise LaunchError(f"{options.root} is not a folder. Name one that holds runs.")
    return str(options.root or finding.default_root()).rstrip("/") or "/"


def matching(
    options: argparse.Namespace, not_before: float = 0, ask_before: float = 0
) -> Iterator[Entry]:
    """A run that may be going on is asked about only if it was started before `ask_before`."""
    for entry in catalog.entries(root(options)):
        if entry.started >= not_before and options.name in (None, entry.name):
            finding.settle(entry, ask=False)
            if entry.state in GOING_ON and entry.started < ask_before:
                finding.settle(entry, ask=True)
            if options.state and entry.state not in options.state:
                continue
            if not options.match or options.match in " ".join(_text(entry)):
                yield entry


def _text(entry: Entry) -> tuple[str, ...]:
    return entry.path, entry.sweep or "", entry.cause, *entry.overrides


def _as_json(entry: Entry) -> dict[str, object]:
    return {
        "run_dir": entry.path,
        "state": entry.state,
        "name": entry.name,
        "backend": entry.backend,
        "created": entry.created or None,
        "duration": entry.duration,
        "exit_code": entry.exit_code,
        "attempts": entry.attempts,
        "overrides": entry.overrides,
        "cause": entry.cause or None,
        "last_heard": entry.last_heard,
        "sweep": entry.sweep,
    }


def age(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return "0 s"


def _cause(entry: Entry, now: float) -> str:
    if entry.last_heard:
        return f"last heard of {age(now - entry.last_heard)} ago; {entry.cause}"
    return entry.cause


def _print(entries: list[Entry], now: float) -> None:
    rows = [
        (
            each.path,
            str(each.state),
            age(now - each.started) if each.started else "",
            "" if each.duration is None else render.duration(each.duration),
            " ".join(each.overrides),
            _cause(each, now),
        )
        for each in entries
    ]
    show_lines(("run", "state", "age", "took", "overrides", "cause"), rows)
    for sweep in list(dict.fromkeys(each.sweep for each in entries if each.sweep))[:3]:
        print(render.printable(f"some are trials of a sweep: launch status {sweep}"))
