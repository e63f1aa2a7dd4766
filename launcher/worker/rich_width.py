"""Have rich measure the terminal that it draws on.

A rank's stdout is a terminal of its own, narrower than the user's by the console's prefix. Its
stdin is the user's terminal itself, so that `input()`, `getpass` and pdb work with nothing in
between. rich asks stdin for the width first, and would draw too wide. `COLUMNS` would override
that, but could not follow a resize.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def ask_stdout_first(console: Any) -> None:
    """`console` is the module rich.console."""
    if hasattr(console, "_STD_STREAMS"):
        stdin, *outputs = console._STD_STREAMS
        console._STD_STREAMS = (*outputs, stdin)
