"""Tables for the terminal. Cells are text: nothing in them is read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.diagnosis.render import short
from launcher.model.report import Report
from launcher.runs.directory import RunDir


def show(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell).encode(errors="replace").decode()) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def sweep_table(results: list[tuple[str, RunDir, Report | None]]) -> None:
    rows = [
        (
            label,
            report.state,
            report.exit_code,
            short(run.path),
            report.cause.summary if report.cause else "",
        )
        for label, run, report in results
        if report
    ]
    show(("job", "state", "exit", "run directory", "cause"), rows)
