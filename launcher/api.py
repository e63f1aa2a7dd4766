"""Launch from Python. See docs/python.md."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher import embedded
from launcher.client import awaited, calling, submitting, sweeps
from launcher.config.interpolate import escape
from launcher.config.overrides import MAX_SWEEP, Override
from launcher.embedded import Overrides
from launcher.errors import LaunchError
from launcher.futures import Future, JobFailed, Result
from launcher.model import values
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.planning.explain import Explainer
from launcher.registry import installed
from launcher.shipping import code

__all__ = ["Future", "JobFailed", "LaunchError", "Result", "attach", "map", "plan", "run", "submit"]

File = str | os.PathLike[str]
Target = Callable[..., Any] | File | Sequence[File] | None


def _command(target: File | Sequence[File] | None, args: Sequence[Any]) -> list[str]:
    if isinstance(target, str) and not os.path.exists(target):
        try:
            target = values.words(target)
        except ValueError as error:
            raise LaunchError(f"cannot split the command: {error}") from None
    words = [target] if isinstance(target, str | os.PathLike) else target or []
    command = [os.fspath(word) for word in words] + [str(arg) for arg in args]
    if any("\0" in word for word in command):
        raise LaunchError("a command cannot hold a NUL character. Remove it.")
    return command


def _is_a_job_file(target: Target) -> bool:
    if not isinstance(target, str | os.PathLike):
        return False
    name = os.fspath(target)
    return name.lower().endswith((".yaml", ".yml")) and (" " not in name or os.path.isfile(name))


def _job(
    target: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    overrides: Sequence[Override],
    job_file: File | None,
) -> tuple[Job, dict[str, bytes]]:
    if isinstance(target, str | os.PathLike) and _is_a_job_file(target):
        if job_file:
            raise LaunchError(f"{target} and {job_file} are two job files. Name one.")
        target, job_file = None, target
    file = Path(job_file) if job_file else None
    if callable(target):
        packed = calling.pack(
            {"function": target, "args": tuple(args), "kwargs": dict(kwargs or {})}
        )
        implied = {
            "job.name": getattr(target, "__name__", "function"),
            "job.env.PYTHONPATH": escape(embedded.search_path()),
        }
        command = [embedded.GENERATED_MAIN]
        return embedded.job_for(command, overrides, implied, packed.modules, file), packed.files
    if kwargs or (target is None and args):
        raise LaunchError("args need a function or a command, and kwargs a function. Give one.")
    return embedded.job_for(_command(target, args), overrides, job_file=file), {}


def _one_job(
    target: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    overrides: Overrides,
    recipe: str | None,
    job_file: File | None,
) -> tuple[Job, dict[str, bytes]]:
    (only,) = embedded.read_overrides(overrides, recipe)
    code.look_afresh()
    return _job(target, args, kwargs, only, job_file)


def plan(
    function_or_command: Target = None,
    args: Sequence[Any] = (),
    overrides: Overrides = (),
    recipe: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    job_file: File | None = None,
) -> Plan:
    """What `run` would start, given the same arguments."""
    job, _ = _one_job(function_or_command, args, kwargs, overrides, recipe, job_file)
    return Explainer(installed()).plan(job)


def run(
    function_or_command: Target = None,
    args: Sequence[Any] = (),
    overrides: Overrides = (),
    recipe: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    job_file: File | None = None,
) -> Result:
    """Run a function or a command in every rank, and wait for it.

    Raises LaunchError for bad input, before anything starts, and JobFailed if the job fails.
    """
    job, files = _one_job(function_or_command, args, kwargs, overrides, recipe, job_file)
    is_typed = any(each.key == "backend.detach" for each in embedded.read_overrides(overrides)[0])
    if is_typed and job.config.backend.extra.get("detach"):
        raise LaunchError(
            "launcher.run waits for its job, and backend.detach is true. Call launcher.submit, "
            "which returns at once, or set backend.detach=false."
        )
    running = embedded.Running(sweeps.with_detach(job, False), files)
    report = running.wait()
    calling.forget(running.run)
    if report.state != "succeeded":
        raise JobFailed(report, running.run.path)
    return Result([*calling.collect(running.run, report).values()], report, running.run.path)


def submit(
    function_or_command: Target = None,
    args: Sequence[Any] = (),
    overrides: Overrides = (),
    recipe: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    job_file: File | None = None,
) -> Future:
    """Start what `run` would, and return as soon as the job can do without this process.

    Raises LaunchError for bad input, before anything starts.
    """
    job, files = _one_job(function_or_command, args, kwargs, overrides, recipe, job_file)
    return Future(submitting.one(job, files))


def map(
    function_or_command: Target = None,
    *iterables: Iterable[Any],
    overrides: Overrides = (),
    recipe: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    job_file: File | None = None,
) -> list[Future]:
    """Submit a sweep, with a trial for each item. Like the built-in `map`, it takes one argument
    from each iterable. Overrides that are words may sweep too, as they do after `--multirun`.

    Raises LaunchError if any trial is bad input, before anything starts.
    """
    calls, choices = _calls(iterables), embedded.read_overrides(overrides, recipe, multirun=True)
    if len(calls) * len(choices) > MAX_SWEEP:
        raise LaunchError(f"this sweep has more than the limit of {MAX_SWEEP} jobs. Split it.")
    code.look_afresh()
    jobs, files = [], []
    for (number, args), chosen in itertools.product(enumerate(calls), choices):
        job, call = _job(function_or_command, args, kwargs, chosen, job_file)
        # The arguments themselves may be large, or secret.
        shown = [f"item={number}"] if iterables else []
        jobs.append(dataclasses.replace(job, overrides=(*shown, *(str(each) for each in chosen))))
        files.append(call)
    if not jobs:
        return []
    return [Future(trial) for trial in submitting.in_the_background(jobs, files)]


def _calls(iterables: Sequence[Iterable[Any]]) -> list[tuple[Any, ...]]:
    """The arguments of each trial. An endless iterable is read only to just past the limit."""
    columns = []
    for each in iterables:
        if isinstance(each, str | bytes) or not isinstance(each, Iterable):
            raise LaunchError(
                f"launcher.map takes lists of arguments, and one is of type {type(each).__name__}. "
                "Put it in a list."
            )
        columns.append(list(itertools.islice(each, MAX_SWEEP + 1)))
    if len({len(column) for column in columns}) > 1:
        raise LaunchError("the lists of arguments differ in length. Give each trial one from each.")
    return list(zip(*columns, strict=True)) if columns else [()]


def attach(run_dir: File, *, trust: bool = False) -> Future:
    """The future of a run, whichever process or command has started it.

    Loading the values that ranks returned can run any code. For a run that this user has not
    started, `result` therefore does so only with `trust`.
    """
    return Future(awaited.find(os.fspath(run_dir)), is_trusted=trust)
