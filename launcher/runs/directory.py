"""Where things are in a run directory.

The directory belongs to the user's script as much as to us. So we read only from our own folder in
it, the *record*. What the manual promises at the top, such as report.json, are copies, which are
made only where no other file has that name. Earlier releases had no such folder, and for their
runs the top is the record.
"""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.model import events
from launcher.model.events import Event
from launcher.model.plan import attempt_folder
from launcher.model.program import RECORD
from launcher.runs.files import FORMAT, as_json, read_json, write_file
from launcher.runs.log import Log
from launcher.worker.debug import swallow

STREAMS = {1: "stdout.log", 2: "stderr.log"}
INFO, CONFIG, EVENTS, REPORT = "run.json", "config.yaml", "events.jsonl", "report.json"
SOURCE, FOUND = "source.json", "found.json"
_ENOUGH_TO_RECOGNISE = 4096


def log_name(attempt: int, rank: int, stream: int, gang: str = "") -> str:
    """Its path in the run directory."""
    return f"{attempt_folder(attempt, gang)}/{rank}/{STREAMS[stream]}"


def terminal_copy(log: Path) -> Path:
    """Holds all that a rank wrote to its terminal, until the console has shown it."""
    return log.with_name(f".{log.stem}.tty")


def _parse_events(data: bytes) -> tuple[list[Event], int]:
    """Those of the whole lines, and how many bytes these lines take."""
    whole, found = data[: data.rfind(b"\n") + 1], []
    for line in filter(None, whole.splitlines()):
        with swallow(ValueError, TypeError, AttributeError, RecursionError):
            found.append(Event.from_json(json.loads(line)))
    return found, len(whole)


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.own = self.path / RECORD
        self._has_own_record = False

    @property
    def record(self) -> Path:
        """The folder from which its run.json, config and events are read."""
        self._has_own_record = self._has_own_record or os.path.exists(self.own / INFO)
        return self.own if self._has_own_record else self.path

    @property
    def is_of_an_earlier_release(self) -> bool:
        return self.record == self.path

    def info(self) -> dict[str, Any]:
        return read_json(self.record / INFO) or {}

    # Attempts and their logs.

    def attempt(self, number: int, gang: str = "") -> Path:
        return self.path / attempt_folder(number, gang)

    def attempts(self) -> list[int]:
        """The numbers of those that the run has started."""
        started = (e for e in self.read_events()[0] if isinstance(e, events.AttemptStarted))
        return sorted({event.attempt for event in started})

    def attempt_folders(self) -> list[int]:
        """The numbers that are taken, whether by us or by the user."""
        suffixes = (path.name.removeprefix("attempt_") for path in self.path.glob("attempt_*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def log(self, attempt: int, rank: int, stream: int, gang: str = "") -> Path:
        return self.path / log_name(attempt, rank, stream, gang)

    @functools.cached_property
    def log_limit(self) -> int | None:
        """Only if it has one is a log's folder worth listing for older files."""
        with swallow(LaunchError):
            return self.info().get("log_limit")
        return None

    def open_log(self, name: str | Path) -> Log:
        """By its path in the run directory."""
        is_a_stream = os.path.basename(name) in STREAMS.values()
        return Log(self.path / name, self.log_limit if is_a_stream else None)

    # The record, and its copies at the top.

    def write(self, name: str, data: bytes, private: bool = False, keep: bool = False) -> None:
        """Put a file in the record, and show it. With `keep`, one that is there already wins."""
        self.own.mkdir(exist_ok=True)
        if write_file(self.own / name, data, private, keep):
            self.show(name, data, private)

    def write_info(self, info: dict[str, Any], keep: bool = False) -> None:
        self.write(INFO, as_json(info), keep=keep)

    def show(self, name: str, data: bytes, private: bool = False) -> bool:
        """Put a copy at the top. Returns False if the user has a file of that name."""
        self.own_up_to(name, data)
        return write_file(self.path / name, data, private, keep=not self.is_our_copy(name))

    def own_up_to(self, name: str, data: bytes) -> None:
        mark = self._mark(name, data)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def _mark(self, name: str, data: bytes) -> Path:
        return self.own / "shown" / f"{name}.{hashlib.sha256(data).hexdigest()[:32]}"

    def is_our_copy(self, name: str) -> bool:
        """Whether the file at the top is, to the byte, one that we have put there."""
        path = self.path / name
        if name == EVENTS:
            return self._length_of_shown_events() is not None
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink() and path.stat().st_size < 1 << 28:
                return self._mark(name, path.read_bytes()).exists()
        return False

    def withdraw(self, name: str) -> None:
        if self.is_our_copy(name):
            (self.path / name).unlink(missing_ok=True)

    # Events.

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The whole lines after `offset`, and the offset to go on from."""
        try:
            with (self.record / EVENTS).open("rb") as file:
                file.seek(offset)
                data = file.read()
        except OSError:
            return [], offset
        found, length = _parse_events(data)
        return found, offset + length

    def append_events(self, *new: Event) -> None:
        """Only one process at a time may call this."""
        lines = "".join(json.dumps({"format": FORMAT, **each.to_json()}) + "\n" for each in new)
        with (self.own / EVENTS).open("a+b") as file:
            is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * is_torn + lines.encode())
        self._show_events()

    def cut_events(self, length: int) -> None:
        """Take back those after that offset."""
        self.withdraw(EVENTS)
        os.truncate(self.own / EVENTS, length)
        self._show_events()

    def _show_events(self) -> None:
        shown, length = self.path / EVENTS, self._length_of_shown_events()
        with (self.own / EVENTS).open("rb") as record:
            if length is not None:
                record.seek(length)
                with shown.open("ab") as file:
                    file.write(record.read())
            elif not os.path.lexists(shown) and (data := record.read()):
                write_file(shown, data, keep=True)

    def _length_of_shown_events(self) -> int | None:
        """None unless the file at the top is a beginning of ours. A script that has written to it
        has changed its end."""
        if not (self.path / EVENTS).is_file() or (self.path / EVENTS).is_symlink():
            return None
        with (
            contextlib.suppress(OSError),
            (self.path / EVENTS).open("rb") as shown,
            (self.own / EVENTS).open("rb") as record,
        ):
            length = os.fstat(shown.fileno()).st_size
            size = min(length, _ENOUGH_TO_RECOGNISE)
            ends = {os.pread(each.fileno(), size, length - size) for each in (shown, record)}
            if length and len(ends) == 1:
                return length
        return None
