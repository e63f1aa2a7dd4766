"""Run a run that has ended on, as its next attempt."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.client.run import Run
from launcher.command import is_left_to_path
from launcher.config.interpolate import escape
from launcher.config.overrides import Override
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.values import placeholder
from launcher.planning.prepare import prepare
from launcher.registry import installed
from launcher.runs.directory import RunDir, read_json, write_file, write_json

_CHANGED = ("run.json", "config.yaml", "report.json", "events.jsonl")
_NO_LIMIT = 1 << 62


def job_for(run: Run, overrides: Sequence[Override], command: Sequence[str]) -> Job:
    """Nothing is changed yet."""
    from launcher.config.compose import compose

    directory, (state, detail) = run.directory, run.state()
    name, info = short(directory.path), directory.info()
    if state == "unknown":
        raise LaunchError(f"{name} may still be going: {detail}. Resume it where it was started.")
    if not run.is_over():
        raise LaunchError(f"{name} is still {state}. Wait for it, or run `launch cancel {name}`.")
    if fixed := [each.key for each in overrides if each.key.partition(".")[0] == "run"]:
        raise LaunchError(f"a resumed run keeps its directory and its id. Leave {fixed[0]} out.")
    same: dict[str, object] = {
        "run.dir": escape(str(directory.path.absolute())),
        "run.reopen": True,
    }
    plan = read_json(directory.attempt(0) / "plan.json") or {}
    if "queues" not in info and is_left_to_path(plan.get("python") or "", None):
        same["job.python"] = None  # which the first release stored though it was not set
    implied = [Override(key, value) for key, value in same.items()]
    config = compose(installed(), overrides, directory.path / "config.yaml", command, implied)
    if f"{placeholder('run_dir')}/call/main.py" in config.job.command:
        raise LaunchError(f"{name} ran a Python function, which it does not keep. Call that again.")
    report = directory.report()
    attempts = max(report.attempts if report else 0, max(directory.attempts(), default=-1) + 1)
    return dataclasses.replace(
        prepare(config, installed()),
        resumed=len(info.get("resumed", ())) + 1,
        first_attempt=attempts,
        overrides=merged(info.get("overrides", ()), overrides),
    )


def merged(earlier: Sequence[str], overrides: Sequence[Override]) -> tuple[str, ...]:
    words = [*earlier, *map(str, overrides)]
    return tuple({word.partition("=")[0].lstrip("~"): word for word in words}.values())


def reopen(run: RunDir, facts: dict[str, Any], config: str) -> None:
    """How it had ended, and the config that it had, stay with its last attempt."""
    info, now = run.info(), time.time()
    for number in run.attempts()[-1:]:
        for name in ("report.json", "config.yaml"):
            if (run.path / name).exists():
                write_file(run.attempt(number) / name, (run.path / name).read_bytes(), keep=True)
    info.pop("handle", None)
    if info.get("log_limit") and not facts["log_limit"]:  # its earlier logs are still rotated
        facts = facts | {"log_limit": _NO_LIMIT}
    write_json(run.path / "run.json", info | facts | {"resumed": [*info.get("resumed", ()), now]})
    write_file(run.path / "config.yaml", config.encode())
    run.reopen()
    run.note_resumption()


def files_of(job: Job) -> dict[Path, bytes]:
    """For putting a run back as it was, should it not be started after all."""
    paths = (Path(job.run_dir, name) for name in _CHANGED if job.resumed)
    return {path: path.read_bytes() for path in paths if path.exists()}
