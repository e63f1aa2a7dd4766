"""Turn what a program writes to a terminal into lines: those that are settled, and those that it
may still redraw, as progress bars are.

Only what line-by-line displays use is understood: returns, relative moves, erasing and colours.
"""

import codecs
import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

HOLD = 0.5
"""How long a line that looks like part of a display may wait for its next redraw."""

_MOST_HELD_LINES = 200
_LONGEST_LINE = 1 << 16
_TOKEN = re.compile(
    r"""
    (?P<text> [^\x1b\r\n\b\a]+ )
    | \x1b\[ (?P<parameters> [0-?]* ) [ -/]* (?P<command> [@-~] )
    | (?P<control> [\r\n\b] )
    | (?P<cut_short> \x1b (?: \[ [ -?]{0,64} | \] [^\a\x1b\n]{0,2048} \x1b? | [ -/] )? \Z )
    | \x1b\] [^\a\x1b\n]* (?: \a | \x1b\\ )  # a title or a link
    | \x1b [ -/]* [0-~]?
    | \a
    """,
    re.VERBOSE,
)
_NOT_PLAIN = re.compile(r"[\x1b\r\b\a]")
_COLOUR = re.compile(r"\x1b\[[0-?]*m")
_RESET = "\x1b[0m"


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def plain(text: str) -> bytes:
    """Without colours, for a log file."""
    return encode(_COLOUR.sub("", text))


@dataclass
class _Line:
    characters: list[str] = field(default_factory=list)
    colours: list[str] = field(default_factory=list)
    redrawn: bool = False
    touched_at: float = 0

    def put(self, column: int, text: str, colour: str) -> None:
        gap = column - len(self.characters)
        if gap > 0:
            self.put(len(self.characters), " " * gap, "")
        self.characters[column : column + len(text)] = text
        self.colours[column : column + len(text)] = [colour] * len(text)

    def erase_from(self, column: int) -> None:
        del self.characters[column:], self.colours[column:]

    def __str__(self) -> str:
        text = "".join(self.characters)
        if self.redrawn:
            text = text.rstrip(" ")  # with which bars rub out what was there before
        parts, start = [], 0
        for colour, run in itertools.groupby(self.colours[: len(text)]):
            end = start + len(list(run))
            parts.append(f"{colour}{text[start:end]}{_RESET}" if colour else text[start:end])
            start = end
        return "".join(parts)


class Transcript:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.unread = ""
        self.settled: list[str] = []
        self.lines = [_Line()]
        self.row = self.column = 0
        self.colours: list[str] = []
        self.rewound = False
        """The cursor has gone back since the last newline, so what comes next is a redraw."""
        self.moved_up_at = -HOLD
        self.display_top: int | None = None
        """While the cursor is hidden, as rich hides it: the row at which the last redraw began."""

    def feed(self, data: bytes) -> None:
        text, self.unread = self.unread + self.decoder.decode(data), ""
        is_idle = len(self.lines) == 1 and not self.lines[0].redrawn and not self.rewound
        if is_idle and not self.colours and self.display_top is None and text.strip("\n"):
            text = self._take_plain_lines(text)
        now = self.clock()
        for token in _TOKEN.finditer(text):
            if token["text"]:
                self._print(token["text"])
            elif token["control"]:
                self._control(token["control"])
            elif token["command"]:
                self._command(token["command"], token["parameters"], now)
            elif token["cut_short"]:
                self.unread = token["cut_short"]
            self.lines[self.row].touched_at = now

    def _take_plain_lines(self, text: str) -> str:
        """A shortcut for ordinary output. Returns what it has not dealt with."""
        end = text.rfind("\n") + 1
        if not end or _NOT_PLAIN.search(text) or self.column != len(self.lines[0].characters):
            return text
        self.settled.append(f"{self.lines[0]}{text[:end]}")
        self.lines, self.column = [_Line()], 0
        return text[end:]

    def _print(self, text: str) -> None:
        line = self.lines[self.row]
        if self.rewound:
            line.redrawn, self.rewound = True, False
            if self.display_top is not None:
                self.display_top = self.row
        line.put(self.column, text, "".join(self.colours))
        self.column += len(text)
        if self.column > _LONGEST_LINE:  # nobody redraws that, and it must not fill our memory
            self._release(self.row)
            self.settled.append(str(line))
            self.lines[0], self.column = _Line(), 0

    def _control(self, character: str) -> None:
        if character == "\n":
            self._move_down(1)
            self.column, self.rewound = 0, False
        elif character == "\r":
            self.column, self.rewound = 0, True
        else:
            self.column = max(0, self.column - 1)

    def _move_down(self, count: int) -> None:
        """The lines that it passes are touched, since it may be on its way to an inner bar."""
        start, self.row = self.row, self.row + count
        while len(self.lines) <= self.row:
            self.lines.append(_Line())
        for line in self.lines[start : self.row + 1]:
            line.touched_at = self.clock()

    def _command(self, command: str, parameters: str, now: float) -> None:
        count = min(int(parameters[:4]), _MOST_HELD_LINES) if parameters.isdecimal() else 0
        if command == "m":
            if parameters.partition(";")[0] in ("", "0", "00"):
                self.colours = []
            if parameters.strip("0"):
                self.colours = [*self.colours[-7:], f"\x1b[{parameters}m"]
        elif command in "AF":
            self.row = max(0, self.row - (count or 1))
            self.rewound, self.moved_up_at = True, now
        elif command in "BE":
            self._move_down(count or 1)
        elif command in "CD":
            self.column = max(0, self.column + (count or 1) * (1 if command == "C" else -1))
        elif command == "G":
            self.column, self.rewound = max(0, count - 1), True
        elif command == "K":
            self._erase_in_line(count)
        elif command == "J" and count == 0:
            self._erase_in_line(0)
            del self.lines[self.row + 1 :]
        elif command in "Hf" and self.lines[self.row].characters:
            self._control("\n")  # a rank does not own the screen, so it gets a new line instead
        elif parameters == "?25":
            self.display_top = self.row if command == "l" else None
        if command in "EF":
            self.column = 0

    def _erase_in_line(self, how: int) -> None:
        line = self.lines[self.row]
        if how == 1:
            line.put(0, " " * self.column, "")
        else:
            line.erase_from(self.column if how == 0 else 0)

    def settle(self) -> str:
        """The lines that have become final since the last call, with their colours."""
        now, above = self.clock(), self.row
        in_display = self.display_top is not None
        if self.display_top is not None and self.lines[-1].characters:
            above = min(above, self.display_top)
        restless = in_display or now - self.moved_up_at < HOLD
        count = max(0, self.row - _MOST_HELD_LINES)
        for index, line in enumerate(self.lines[:above]):
            is_ordinary = line.characters and not line.redrawn and not restless
            if is_ordinary or now - line.touched_at >= HOLD:
                count = max(count, index + 1)
        self._release(count)
        text, self.settled = "".join(self.settled), []
        return text

    def _release(self, count: int) -> None:
        self.settled += [f"{line}\n" for line in self.lines[:count]]
        del self.lines[:count]
        self.row -= count
        if self.display_top is not None:
            self.display_top = max(0, self.display_top - count)

    @property
    def is_holding(self) -> bool:
        """Whether `settle` may return more later, even if nothing more is written."""
        return self.row > 0

    def live(self) -> list[str]:
        """The lines that are not settled, blank ones left out."""
        return [text for text in map(str, self.lines) if text]

    def finish(self) -> str:
        """All that is left. It ends with a newline only if the stream did."""
        self.feed(b"")
        if rest := self.decoder.decode(b"", final=True):
            self._print(rest)
        while len(self.lines) > self.row + 1 and not str(self.lines[-1]):
            self.lines.pop()
        text = "".join(self.settled) + "\n".join(map(str, self.lines))
        self.settled, self.lines, self.row, self.column = [], [_Line()], 0, 0
        self.display_top = None
        return text
