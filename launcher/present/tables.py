"""Tables for the terminal. Cells are text: nothing in them is read as markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from launcher.diagnosis.render import printable

_WIDEST = 60


def show(headings: Sequence[str], rows: Iterable[Sequence[object]], whole: str = "") -> None:
    """Long cells are folded, to fit a terminal, except under the heading `whole`."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == whole)
    for row in rows:
        table.add_row(*(Text(str(cell).encode(errors="replace").decode()) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_lines(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A line for each row, cut at a terminal's edge. rich would take seconds for thousands."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    layout = "  ".join([*(f"{{:<{min(width, _WIDEST)}}}" for width in widths[:-1]), "{}"])
    edge = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    lines = (layout.format(*row).replace("\n", " ").rstrip()[:edge] for row in (headings, *rows))
    print(printable("\n".join(lines)))
