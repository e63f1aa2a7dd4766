"""The runs in a folder. There may be thousands, so this reads two files of each and no more."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.model.program import RECORD
from launcher.runs.directory import INFO, REPORT
from launcher.runs.files import FORMAT
from launcher.runs.sweep import SWEEP_FILE

_REPORT_STATES = ("succeeded", "failed", "cancelled")


def is_a_run(path: Path) -> bool:
    """Whether it is meant to be one, though it may be damaged."""
    if path.resolve().name == RECORD:
        return False
    return any(os.path.exists(path / name) for name in (f"{RECORD}/{INFO}", INFO, REPORT))


def holds_a_run(path: Path) -> bool:
    """Whether it surely is one. A run.json of the user's own does not make it so."""
    if os.path.exists(path / RECORD / INFO):
        return True
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"id", "created", "backend"} <= set(_read(f"{path}/{INFO}") or ())
    return False


def is_a_sweep(path: Path) -> bool:
    return os.path.exists(path / SWEEP_FILE) and not holds_a_run(path)


def is_ours(path: Path) -> bool:
    return is_a_run(path) or is_a_sweep(path) or path.name.startswith(".gitignore")


@dataclass(slots=True)
class Entry:
    path: str
    state: str | None = None
    """None if it has no final report, so that only a `Run` can tell."""
    cause: str = ""
    name: str = ""
    backend: str = ""
    created: float = 0
    started: float = 0
    """When it was created, or last resumed."""
    duration: float | None = None
    exit_code: int | None = None
    attempts: int | None = None
    overrides: tuple[str, ...] = ()
    sweep: str | None = None
    last_heard: float | None = None
    """Only of a run whose state is unknown."""


def entries(root: str) -> list[Entry]:
    """The newest first. A run whose files cannot be read has the state `damaged`."""
    try:
        names = os.listdir(root)
    except OSError:
        return []
    found = filter(None, (entry(f"{root}/{name}") for name in names if name != RECORD))
    return sorted(found, key=lambda each: each.started, reverse=True)


def entry(path: str) -> Entry | None:
    found = Entry(path)
    try:
        if info := _read(f"{path}/{RECORD}/{INFO}"):
            report_file = f"{path}/{RECORD}/start-{int(info.get('start', 0))}/{REPORT}"
        elif info := _read(f"{path}/{INFO}"):
            report_file = f"{path}/{REPORT}"
        else:
            return None
        found.created = float(info["created"])
        found.started = float(max(info.get("resumed") or [found.created]))
        found.name, found.backend = str(info["name"]), str(info["backend"])
        found.overrides = tuple(map(str, info.get("overrides", ())))
        if "sweep" in info:
            found.sweep = os.path.normpath(f"{path}/{info['sweep']}")
        report = _read(report_file)
        if report and report["state"] in _REPORT_STATES:
            _add_report(found, report, report_file)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        found.state, found.cause = "damaged", getattr(error, "strerror", None) or str(error)
    return found


def _add_report(found: Entry, report: dict[str, Any], path: str) -> None:
    found.state, found.exit_code = report["state"], int(report["exit_code"])
    found.attempts = int(report["attempts"])
    found.cause = str(report["cause"]["summary"]) if report["cause"] else ""
    if spent := report.get("time"):
        found.duration = sum(spent.values()) - spent.get("queued", 0)
    else:
        found.duration = max(0, os.stat(path).st_mtime - found.created)


def _read(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data: dict[str, Any] = json.loads(text)
        is_newer = data["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{os.path.basename(path)} cannot be read") from None
    if is_newer:
        raise ValueError("a later release of launch wrote it")
    return data
