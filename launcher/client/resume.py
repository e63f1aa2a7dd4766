"""Continue a run that has ended, as its next attempt."""

import dataclasses
from collections.abc import Sequence

from launcher.client.run import Run
from launcher.command import is_left_to_path
from launcher.config.interpolate import escape
from launcher.config.overrides import Override
from launcher.errors import LaunchError
from launcher.model.files import CODE
from launcher.model.job import Job
from launcher.model.schema import Config
from launcher.model.values import placeholder
from launcher.planning.prepare import prepare
from launcher.registry import installed
from launcher.runs.directory import CONFIG
from launcher.runs.files import read_json


def job_for(run: Run, overrides: Sequence[Override], command: Sequence[str]) -> Job:
    """For a run that has been observed. Nothing is changed yet."""
    from launcher.config.compose import compose

    directory, state, name, info = run.directory, run.state, run.name, run.directory.info()
    if state.name == "unknown":
        raise LaunchError(
            f"{name} may still be going: {state.detail.rstrip('.')}. If its nodes are gone for "
            f"good, run `launch cancel --force {name}` first."
        )
    if not state.has_ended:
        raise LaunchError(
            f"{name} is still {state.name}. Wait for it, or run `launch cancel {name}`."
        )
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
    config = compose(installed(), overrides, directory.record / CONFIG, command, implied)
    refuse_a_function(config, name)
    numbers = [*directory.attempts(), *directory.attempt_folders()]
    attempts = max(state.report.attempts if state.report else 0, max(numbers, default=-1) + 1)
    return dataclasses.replace(
        prepare(config, installed()),
        resumed=run.start.number + 1,
        first_attempt=attempts,
        overrides=merged(info.get("overrides", ()), overrides),
    )


def runs_a_function(config: Config) -> bool:
    generated = (word for word in config.job.command if word.startswith(placeholder("run_dir")))
    return any(word.endswith("/call/main.py") for word in generated)


def refuse_a_function(config: Config, name: str) -> None:
    if runs_a_function(config):
        raise LaunchError(f"{name} ran a Python function, which it does not keep. Call that again.")


def merged(earlier: Sequence[str], overrides: Sequence[Override]) -> tuple[str, ...]:
    words = [*earlier, *map(str, overrides)]
    return tuple({word.partition("=")[0].lstrip("~+"): word for word in words}.values())


def with_its_files(run: Run, job: Job) -> Job:
    """Fetch what the earlier nodes still have, and tell the job what to wait for."""
    if not (job.shipment or run.files.submissions):
        return job
    from launcher.client.files import home
    from launcher.client.files.push import Push

    if not run.fetch_files() and not run.memory.is_given_up:
        raise LaunchError(
            f"{run.name} is not resumed, because its newest files may be on a node that has not "
            f"answered. Try again, or do without them with `launch pull --give-up {run.name}`."
        )
    if run.files.tally.has_lost_files and not run.memory.is_given_up:
        raise LaunchError(
            f"{run.name} is not resumed, because it lacks whatever was only on a disk that is "
            f"gone. To go on with the files that it has, run `launch pull --give-up {run.name}`."
        )
    known = home.load(run.directory)
    if not job.shipment and (left := run.files.left()):
        raise LaunchError(
            f"{run.name} lacks {left}. Fetch them with `launch pull {run.name}`, or do "
            f"without them with `launch pull --give-up {run.name}`."
        )
    if not job.shipment and any(each.name.startswith(f"{CODE}/") for each in known.round.versions):
        run.say(
            f"what the job wrote in its working directory is in {run.name}/code, and it now runs "
            f"in {job.config.job.cwd}. Copy what it needs there."
        )
    unfetched = tuple(run.files.unfetched_starts())
    is_needed = bool(unfetched) or Push(run.directory, job.resumed).is_needed
    return dataclasses.replace(job, is_sent_its_files=is_needed, starts_with_files=unfetched)
