"""`launch top`"""

import dataclasses
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from launcher.cli.keyboard import Keyboard
from launcher.cli.parsers import Parser
from launcher.client import finding, looking
from launcher.client.run import Run
from launcher.diagnosis import overview, render
from launcher.diagnosis.findings import step_time
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.live import RankView
from launcher.runs import account
from launcher.runs.files import FORMAT
from launcher.worker.ranges import compress

_ROWS_IN_A_PIPE = 40
_WIDTH_IN_A_PIPE = 200
_LONGEST_RANKS = 18
_COLOURS = {"running": "green", "waiting": "yellow", "finished": "dim", "starting": "dim"}
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "waits": ("waiting", "{:.0%}".format),
    "coll/s": ("collectives_per_second", lambda rate: f"{rate:.{0 if rate >= 10 else 1}f}"),
    "cpu": ("cpu", "{:.0%}".format),
    "memory": ("memory", render.size),
    "device": ("device_busy", "{:.0%}".format),
    "dev mem": ("device_memory", render.size),
}


def main(arguments: list[str]) -> int:
    parser = Parser("top", run_dir=True)
    parser.add_argument("--once", action="store_true", help="print one frame; so does a pipe")
    parser.add_argument("--json", action="store_true", help="one frame, with every rank")
    options = parser.parse_args(arguments)
    run = Run.open(finding.going_on(options.run))
    looking.require_running(run)
    if options.once or options.json or not sys.stdout.isatty():
        _once(run, options.json)
    else:
        _follow(run)
    return 0


def _once(run: Run, as_json: bool) -> None:
    if rest := account.rest(run.events()):
        raise LaunchError(f"{run.name} has no ranks now: {rest}.")
    if (views := looking.views(run)) is None:
        name = render.short(run.directory.path)
        raise LaunchError(f"{name} has no ranks that answer. See `launch status`.")
    if as_json:
        slow = account.current_stragglers(run.events())
        attempt = run.latest_attempt()
        facts = {"attempt": attempt and attempt.attempt, "stragglers": records.dump(slow)}
        facts["findings"] = records.dump(account.findings(run.events()))
        print(json.dumps({"format": FORMAT, **facts, "ranks": records.dump(views)}))
        return
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE)
    with console.capture() as captured:
        console.print(frame(run, views, _ROWS_IN_A_PIPE, console.width))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _follow(run: Run) -> None:
    """Until `q` or Ctrl-C, which leave the job alone, or until the job ends."""
    console = Console()
    screen = Live(Text("asking the ranks"), console=console, screen=True, auto_refresh=False)
    with Keyboard() as keyboard, screen as live:
        keyboard.take_single_keys()
        live.refresh()
        run.say = lambda text: None  # it would tear the screen
        while not run.state.has_ended:
            views = looking.views(run) or []
            live.update(frame(run, views, console.height, console.width), refresh=True)
            until = time.monotonic() + 0.5 + len(views) / 1000
            while time.monotonic() < until:
                run.step(0.1)
                if os.isatty(0) and b"q" in (keyboard.read() or b"").lower():
                    return
    print(f"{render.short(run.directory.path)}: {run.state.name}")


def frame(run: Run, views: Sequence[RankView], height: int, width: int) -> Group:
    slow, attempt = account.current_stragglers(run.events()), run.latest_attempt()
    title = render.short(run.directory.path)
    if attempt:
        title += f": attempt {attempt.attempt}, {render.duration(run.elapsed() or 0)}, "
        title += f"{len(views)} ranks" if views else "no ranks answer"
    if run.state.name == "unknown":
        title += f" ({run.state.detail})"
    if steps := max((view.steps or 0 for view in views), default=0):
        title += f", step {steps:,}"
    head = [Text(render.printable(title), "bold", no_wrap=True)]
    head += [
        Text(f"straggler: {render.straggler(each, render.here())}", "red") for each in slow[:2]
    ]
    for gang, own in itertools.groupby(views, lambda view: view.gang):
        if timed := step_time.mean([view.step_time for view in own if view.step_time]):
            head.append(Text(render.step_time(dataclasses.replace(timed, gang=gang)), "dim"))
    if found := account.findings(run.events()):
        head.append(Text(f"found: {'; '.join(map(render.finding_in_short, found))}", "red"))
    room = max(1, height - sum(len(line) // width + 1 for line in head) - 3)
    slow_ranks = {(each.gang, rank) for each in slow for rank in each.ranks}
    rows = []
    for gang, own in itertools.groupby(views, lambda view: view.gang):
        rows += overview.rows(list(own), {rank for name, rank in slow_ranks if name == gang})
    rest = sum(map(len, rows[room:]))
    foot = [Text(f"and {rest:,} more ranks; --json has them all", "dim")] if rest else []
    return Group(*head, _table(rows[:room], slow_ranks, width), *foot)


def _table(rows: list[list[RankView]], slow: set[tuple[str, int]], width: int) -> Table:
    """Columns that would be empty are left out, and the last line gets what room is left."""
    columns = {
        "role": [Text(row[0].gang) for row in rows],
        "ranks": [
            Text(_ranks(row), "bold red" if (row[0].gang, row[0].rank) in slow else "")
            for row in rows
        ],
        "host": [Text(_hosts(row)) for row in rows],
        "state": [Text(row[0].state, _COLOURS.get(row[0].state, "bold red")) for row in rows],
        "line": [Text(_line(row[0])) for row in rows],
        **{name: [Text(_figure(row, *how)) for row in rows] for name, how in _FIGURES.items()},
        "last printed": [Text(_last_line(row), "dim") for row in rows],
    }
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
    shown = {}
    for name, cells in columns.items():
        needed = min(max([len(name), *(cell.cell_len for cell in cells)]), width - 1)
        if any(cells) and needed >= len(name):
            side = "right" if name in _FIGURES else "left"
            table.add_column(name, width=needed, no_wrap=True, justify=side)  # type: ignore[arg-type]
            shown[name], width = cells, width - needed - 1
    for cells in zip(*shown.values(), strict=True):  # type: ignore[assignment]
        table.add_row(*cells)
    return table


def _ranks(row: list[RankView]) -> str:
    text = compress((view.rank for view in row), strides=True).replace(" ", "")
    if len(text) <= _LONGEST_RANKS:
        return text
    return f"{row[0].rank},... ({len(row):,})"


def _hosts(row: list[RankView]) -> str:
    hosts = {view.host for view in row}
    return render.printable(row[0].host[:20]) if len(hosts) == 1 else f"{len(hosts)} hosts"


def _line(view: RankView) -> str:
    if view.location is None:
        return ""
    return render.printable(f"{os.path.basename(view.location.file)[-24:]}:{view.location.line}")


def _figure(row: list[RankView], field: str, spell: Callable[[float], str]) -> str:
    known = [value for view in row if (value := getattr(view, field)) is not None]
    return spell(statistics.median(known)) if known else ""


def _last_line(row: list[RankView]) -> str:
    text = next((view.last_line for view in row if view.last_line), "")
    return render.printable(text.expandtabs(1))
