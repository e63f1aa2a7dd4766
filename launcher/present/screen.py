"""Share one terminal between ranks: settled lines scroll by, and below them each rank's unfinished
lines, such as progress bars, are redrawn in place."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from launcher.runs.transcript import Transcript, encode

_FEWEST_LIVE_ROWS = 8
_ERASE_LINE, _ERASE_BELOW = "\x1b[K", "\x1b[J"
_CLIP, _WRAP = "\x1b[?7l", "\x1b[?7h"


@dataclass
class _Source:
    rank: int
    prefix: str
    transcript: Transcript = field(default_factory=Transcript)
    mid_line: bool = False
    """The start of a very long line has been shown, and the rest follows."""

    def prefixed(self, text: str) -> str:
        if not text:
            return ""
        first = "" if self.mid_line else self.prefix
        self.mid_line = not text.endswith("\n")
        return first + text[:-1].replace("\n", f"\n{self.prefix}") + text[-1]


class Screen:
    def __init__(self, put: Callable[[bytes], None], fd: int) -> None:
        self.put, self.fd = put, fd
        self.sources: dict[object, _Source] = {}
        self.drawn: list[str] = []
        """The live rows that are on the terminal. The cursor is at the end of the last."""
        self.open_line: object = None
        """Whose settled text the cursor is in the middle of."""
        self.status = ""

    def write(self, key: object, rank: int, prefix: bytes, data: bytes) -> None:
        source = self.sources.setdefault(key, _Source(rank, os.fsdecode(prefix)))
        source.transcript.feed(data)
        self._scroll(key, source, source.transcript.settle())

    def say(self, text: str) -> None:
        self._scroll(self, _Source(-1, ""), f"{text}\n")

    def set_status(self, text: str) -> None:
        """A live row of our own, below the ranks'. An empty text removes it."""
        self.status = text
        self.refresh()

    def pass_through(self, key: object, data: bytes) -> None:
        """Let one stream use the terminal directly, as a debugger's prompt needs to."""
        if source := self.sources.pop(key, None):
            self._scroll(key, source, source.transcript.finish())
        if data:
            self._put(self._erase_live_rows())
            self.put(data)
            self.open_line = None if data.endswith(b"\n") else key

    def finish(self, only: Collection[object] | None = None) -> None:
        """The streams have ended, so what they last showed stays."""
        for key in [key for key in self.sources if only is None or key in only]:
            source = self.sources.pop(key)
            self._scroll(key, source, source.transcript.finish())
        self._put(self._erase_live_rows() + self._close_line())

    def refresh(self) -> None:
        """Bring the live rows up to date."""
        for key, source in self.sources.items():
            if source.transcript.is_holding:
                self._scroll(key, source, source.transcript.settle())
        rows = [*self._live_rows(), *filter(None, [self.status])]
        if rows == self.drawn or self.open_line in self.sources:
            return
        if len(rows) == len(self.drawn):
            self._put(self._redraw(rows))
        else:
            text = self._clipped("\n".join(rows), rows)
            self._put(self._erase_live_rows() + self._close_line() + text)
        self.drawn = rows

    def _live_rows(self) -> list[str]:
        by_rank: dict[int, list[str]] = {}
        for source in sorted(self.sources.values(), key=lambda source: source.rank):
            for line in source.transcript.live():
                by_rank.setdefault(source.rank, []).append(source.prefix + line)
        if not by_rank:
            return []
        height = self._size().lines
        first, *others = by_rank.values()
        rows = first[-max(1, height - 2) :]
        room = min(max(_FEWEST_LIVE_ROWS, height // 2), height - 2)
        while others and len(rows) + len(others[0]) <= room:
            rows += others.pop(0)
        if others:
            rows.append(f"... and {len(others)} more rank{'s' if len(others) > 1 else ''}")
        return rows

    def _redraw(self, rows: list[str]) -> str:
        """Rewrite the rows from the first that has changed, without scrolling."""
        first = next(index for index, row in enumerate(rows) if row != self.drawn[index])
        if first == len(rows) - 1 and self._continues(rows[-1]):
            return self._clipped(rows[-1][len(self.drawn[-1]) :], rows[-1:])
        # Erasing comes first: after a row that fills the width, it would take the last character.
        lines = "\x1b[B".join(f"\r{_ERASE_LINE}{row}" for row in rows[first:])
        return self._clipped(_up(len(rows) - 1 - first) + lines, rows[first:])

    def _clipped(self, text: str, rows: list[str]) -> str:
        """Keep the text that draws these rows from wrapping.

        Rows that plainly fit get no escape codes. `print` writes a line in pieces, and codes
        between the pieces would hide the line from a search of the terminal's recording.
        """
        columns = self._size().columns
        if all(row.isascii() and row.isprintable() and len(row) < columns for row in rows):
            return text
        return _CLIP + text + _WRAP

    def _continues(self, text: str) -> bool:
        """Whether text only adds to the last live row. That row is then left alone, which keeps
        in place what a user has typed after a prompt."""
        return text.startswith(self.drawn[-1]) and len(self.drawn[-1]) < self._size().columns

    def _scroll(self, key: object, source: _Source, text: str) -> None:
        if not text:
            return
        before = ""
        if self.open_line is not key:
            before, source.mid_line = self._close_line(), False
        text = source.prefixed(text)
        self.open_line = key if source.mid_line else None
        if len(self.drawn) == 1 and self._continues(text):
            self._put(text[len(self.drawn.pop()) :])
        else:
            self._put(self._erase_live_rows() + before + text)

    def _close_line(self) -> str:
        was_open, self.open_line = self.open_line is not None, None
        return "\n" if was_open else ""

    def _erase_live_rows(self) -> str:
        count, self.drawn = len(self.drawn), []
        return f"{_up(count - 1)}\r{_ERASE_BELOW}" if count else ""

    def _put(self, text: str) -> None:
        if text:
            self.put(encode(text))

    def _size(self) -> os.terminal_size:
        try:
            columns, lines = os.get_terminal_size(self.fd)
        except OSError:
            columns = lines = 0
        return os.terminal_size((columns or 80, lines or 24))


def _up(rows: int) -> str:
    return f"\x1b[{rows}A" if rows else ""
