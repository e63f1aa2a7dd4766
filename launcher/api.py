"""Launch from Python. See docs/python.md."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import embedded
from launcher.client import calling
from launcher.config.interpolate import escape
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model import values
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.model.report import Report
from launcher.planning.explain import Explainer
from launcher.registry import installed

__all__ = ["JobFailed", "LaunchError", "Result", "plan", "run"]

Target = Callable[..., Any] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


@dataclass(frozen=True)
class Result:
    values: list[Any]
    """What each rank's function returned, by rank; None for a command."""
    report: Report
    run_dir: Path


class JobFailed(Exception):
    """Its message is the verdict, with the culprit's traceback."""

    def __init__(self, report: Report, run_dir: Path) -> None:
        super().__init__(report, run_dir)
        self.report, self.run_dir = report, run_dir

    @property
    def traceback(self) -> str:
        """The culprit's traceback or stack; empty if no rank is to blame."""
        cause = self.report.cause
        own = (g.text for g in cause.stacks if set(g.ranks) & set(cause.ranks)) if cause else ()
        return next(iter(own), "")

    def __str__(self) -> str:
        return f"{render.verdict(self.report, self.run_dir)}\n\n{self.traceback}".rstrip()


def _job(
    target: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    overrides: Sequence[str],
    recipe: str | None,
) -> tuple[Job, dict[str, bytes]]:
    if callable(target):
        packed = calling.pack(
            {"function": target, "args": tuple(args), "kwargs": dict(kwargs or {})}
        )
        implied = {
            "job.name": getattr(target, "__name__", "function"),
            "job.env.PYTHONPATH": escape(embedded.search_path()),
        }
        command = [embedded.GENERATED_MAIN]
        return embedded.configure(command, overrides, recipe, implied, packed.modules), packed.files
    if kwargs or (target is None and args):
        raise LaunchError("args need a function or a command, and kwargs a function. Give one.")
    if isinstance(target, str) and not os.path.exists(target):
        try:
            target = values.words(target)
        except ValueError as error:
            raise LaunchError(f"cannot split the command: {error}") from None
    words = [target] if isinstance(target, str | os.PathLike) else target or []
    command = [os.fspath(word) for word in words] + [str(arg) for arg in args]
    if any("\0" in word for word in command):
        raise LaunchError("a command cannot hold a NUL character. Remove it.")
    return embedded.configure(command, overrides, recipe), {}


def plan(
    function_or_command: Target = None,
    args: Sequence[Any] = (),
    overrides: Sequence[str] = (),
    recipe: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Plan:
    """What `run` would start, given the same arguments."""
    job, _ = _job(function_or_command, args, kwargs, overrides, recipe)
    return Explainer(installed()).plan(job)


def run(
    function_or_command: Target = None,
    args: Sequence[Any] = (),
    overrides: Sequence[str] = (),
    recipe: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Result:
    """Run a function or a command in every rank, and wait for it.

    Raises LaunchError for bad input, before anything starts, and JobFailed if the job fails.
    """
    running = embedded.Running(*_job(function_or_command, args, kwargs, overrides, recipe))
    report = running.wait()
    (running.run.own / "call" / "call.pkl").unlink(missing_ok=True)
    if report.state != "succeeded":
        raise JobFailed(report, running.run.path)
    return Result([*calling.collect(running.run, report).values()], report, running.run.path)
