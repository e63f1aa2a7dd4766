"""Where things are in a run directory, and how they are written and read."""

import contextlib
import functools
import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.report import Report
from launcher.runs import account
from launcher.runs.log import Log
from launcher.worker.debug import swallow

FORMAT = 1
STREAMS = {1: "stdout.log", 2: "stderr.log"}


def terminal_copy(log: Path) -> Path:
    """Holds all that a rank wrote to its terminal, until the console has shown it."""
    return log.with_name(f".{log.stem}.tty")


def write_file(path: Path, data: bytes, private: bool = False, keep: bool = False) -> None:
    """Readers see all of it or none. With `keep`, a file that exists already wins."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        with open(fd, "wb") as file:
            file.write(data)
        if keep:
            try:
                os.link(temporary, path)
                return
            except OSError:  # it exists, or the file system has no hard links
                if path.exists():
                    return
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any], **how: bool) -> None:
    small = len(data.get("ranks", ())) <= 64  # indenting is many times slower
    text = json.dumps({"format": FORMAT, **data}, indent=1 if small else None)
    write_file(path, f"{text}\n".encode(), **how)


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"cannot read {path}: {error}. Copy it again from the run.") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise LaunchError(f"{path} was not written by launch. Name a run directory.")
    if data["format"] > FORMAT:
        raise LaunchError(f"{path} has format {data['format']}. Upgrade launch to read it.")
    return data


def parse_events(data: bytes) -> tuple[list[dict[str, Any]], int]:
    """Those of the whole lines, and how many bytes these lines take."""
    whole, events = data[: data.rfind(b"\n") + 1], []
    for line in filter(None, whole.splitlines()):
        with swallow(ValueError, RecursionError):
            event = json.loads(line)
            if isinstance(event, dict) and "event" in event:
                events.append(event)
    return events, len(whole)


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.events = self.path / "events.jsonl"
        self.requests = self.path / "requests"
        self.job_file = self.path / ".job.json"
        self.reserve = self.path / ".reserve"
        self.requeue_file = self.path / ".requeue"
        self.nodes = self.path / ".nodes"
        self.agent_log = self.path / ".agent.log"
        self.collected = self.path / ".collected"
        """On a node that shares no disk: exists once a client has fetched everything."""
        self.left_early = self.path / ".left"
        """Exists if the report is that of a node which left a job that may have gone on."""

    def info(self) -> dict[str, Any]:
        return read_json(self.path / "run.json") or {}

    def attempt(self, number: int) -> Path:
        return self.path / f"attempt_{number}"

    def attempts(self) -> list[int]:
        suffixes = (path.name.removeprefix("attempt_") for path in self.path.glob("attempt_*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def log(self, attempt: int, rank: int, stream: int) -> Path:
        return self.attempt(attempt) / str(rank) / STREAMS[stream]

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

    def live_file(self, attempt: int, is_profile: bool) -> Path:
        """The latest answer to `launch top`, or to `launch profile`."""
        return self.attempt(attempt) / "live" / ("profile.json" if is_profile else "ranks.json")

    def report(self) -> Report | None:
        data = read_json(self.path / "report.json")
        try:
            return None if data is None else records.load(Report, data)
        except TypeError as error:
            raise LaunchError(f"{self.path}/report.json is damaged: {error}.") from None

    def final_report(self) -> Report | None:
        report = self.report()
        return report if report and report.final else None

    def write_report(self, report: Report) -> Report:
        """Returns it as it was written, with what the run's events add."""
        self.reserve.unlink(missing_ok=True)  # room for the report, should the disk be full
        with swallow(LaunchError, KeyError, TypeError):  # a damaged file must not cost the report
            report = account.completed(report, self.read_events()[0], self.info())
        write_json(self.path / "report.json", records.dump(report))
        if report.final:
            self.job_file.unlink(missing_ok=True)
        return report

    def reopen(self) -> None:
        """Remove what says that the run has ended, and the requests that were meant for it."""
        for path in (self.path / "report.json", self.left_early, self.collected, self.requeue_file):
            path.unlink(missing_ok=True)
        self.take_requests()

    def note_resumption(self) -> None:
        """The event is the same on every node, so that a client which mirrors them keeps one."""
        info = self.info()
        for moment in info.get("resumed", ())[-1:]:
            self.append_event({"time": moment, "event": "resumed", "run_id": info["id"]})

    def before_resumption(self) -> tuple[list[dict[str, Any]], int]:
        """The events up to the last `resumed`, and the offset of those that follow."""
        data = b""
        with contextlib.suppress(OSError):
            data = self.events.read_bytes()
        last = data.rfind(b'"event": "resumed"')
        return parse_events(data[: data.find(b"\n", last) + 1] if last >= 0 else b"")

    def offset_of_attempt(self, number: int) -> int:
        """That of its `attempt_started` event."""
        offset = 0
        with swallow(OSError), self.events.open("rb") as file:
            for line in file:
                for event in parse_events(line)[0]:
                    if event["event"] == "attempt_started" and event["attempt"] == number:
                        return offset
                offset += len(line)
        return 0

    def append_event(self, event: dict[str, Any]) -> None:
        with self.events.open("a+b") as file:
            line = json.dumps({"format": FORMAT, **event}).encode() + b"\n"
            is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)

    def read_events(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines after `offset`, and the offset to go on from."""
        try:
            with self.events.open("rb") as file:
                file.seek(offset)
                data = file.read()
        except OSError:
            return [], offset
        events, length = parse_events(data)
        return events, offset + length

    def request(self, action: str, **fields: object) -> Path:
        """Ask the running job for something. The file is removed when the job has taken it."""
        path = self.requests / f"{action}-{time.time_ns()}-{secrets.token_hex(2)}"
        write_json(path, fields)
        return path

    def take_requests(self, remove: bool = True) -> list[tuple[str, dict[str, Any]]]:
        taken = []
        with swallow(OSError):
            for name in sorted(os.listdir(self.requests)):
                if not name.startswith("."):
                    fields = None
                    with swallow(LaunchError):
                        fields = read_json(self.requests / name)
                    if remove:
                        os.unlink(self.requests / name)
                    taken.append((name.partition("-")[0], fields or {}))
        return taken
