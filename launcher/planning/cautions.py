"""What will not work as the user may expect, as far as is known before the job starts."""

import os
from collections.abc import Iterator

from launcher import command
from launcher.model.job import Job
from launcher.planning.prepare import imports
from launcher.registry import Registry


def not_observed(ranks: str, reason: str) -> str:
    return f"{ranks} not observed, so timeouts.hang and timeouts.stall cannot work: {reason}"


def cautions(job: Job, registry: Registry) -> list[str]:
    """Lines for the console, and for `launch plan`."""
    if job.roles:
        return list(dict.fromkeys(line for part in job.parts for line in cautions(part, registry)))
    found = [*filter(None, [deaf_python(job), None if job.shipment else _other_environment(job)])]
    if not job.config.job.observe:
        found += _left_undone(job)
    found += registry.cautions()
    found += registry.backend(job.config.backend.name).cautions(job.config)
    if job.config.accelerator.name != "auto":
        found += registry.accelerator(job.config.accelerator.name).cautions(job.config)
    for name in job.frameworks:
        found += registry.framework(name).cautions(job.config)
    return found


def deaf_python(job: Job) -> str | None:
    program = job.config.job
    if not program.observe:
        return not_observed("ranks are", "job.observe is false")
    python = command.as_python(command.assemble(program), program.python, job.shebang)
    if python and python.deaf_flag:
        return not_observed("ranks are", f"{python.deaf_flag} makes Python skip our start-up hook")
    return None


def _left_undone(job: Job) -> Iterator[str]:
    """What the config asks for, and only the observer can do."""
    asked = {
        "timeouts.barrier": job.config.timeouts.barrier,
        "job.check_training": job.config.job.check_training,
        "job.stop_after_steps": job.config.job.stop_after_steps,
    }
    for key in filter(asked.get, asked):
        yield f"with job.observe=false, {key} has no effect"
    if "hydra" in imports(job.config.job):
        yield (
            "with job.observe=false, a Hydra app keeps its own output folder, which other trials "
            "may share. Give it 'hydra.run.dir=${oc.env:LAUNCH_RUN_DIR}/outputs'"
        )
    if job.config.job.snapshot or job.shipment:
        yield (
            "with job.observe=false, a package that is installed as editable is imported from "
            "where it is installed, and not from the job's copy of the code"
        )


def _other_environment(job: Job) -> str | None:
    active = os.environ.get("VIRTUAL_ENV")
    # conda activates its base environment in every shell, whether or not anyone means to use it.
    if not active and os.environ.get("CONDA_DEFAULT_ENV") != "base":
        active = os.environ.get("CONDA_PREFIX")
    if not active or not os.path.isdir(active):
        return None
    package = job.frameworks[-1] if job.frameworks else "launcher"  # any will do; this is cached
    used = command.ask_ranks_python(job.config.job, package)
    if used is None or os.path.realpath(used.prefix) == os.path.realpath(active):
        return None
    return (
        f"the environment {active} is active, but the ranks run in {used.prefix}. To use the "
        f"active one, set job.python={active}"
    )
