"""`launch check`: rehearse a job for some steps, with every check on."""

import dataclasses

from launcher.cli import arguments as command_line
from launcher.cli.session import Session
from launcher.client import starting
from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.planning.survey import Shortage

_STEPS, _FEWEST_STEPS = 100, 20
_USAGE = f"""\
usage: launch check [--steps N] [JOB.yaml] [KEY=VALUE ...] [-- COMMAND ...]

Run the job with every check on, stop it after N steps ({_STEPS} by default, at least
{_FEWEST_STEPS}), and say what is wrong and where a step's time goes. It takes what `launch` takes.

It exits with 1 if the training is wrong, with 2 if it saw no steps, and with the job's own code if
that fails. The job is not restarted."""


def main(arguments: list[str]) -> int:
    invocation = command_line.parse(arguments, ("--help", "-h"), takes_values=("--steps",))
    if not arguments or invocation.switches:
        print(_USAGE)
        return 0 if arguments else 2
    steps = invocation.values.get("--steps", str(_STEPS))
    if not steps.isdecimal() or int(steps) < _FEWEST_STEPS:
        raise LaunchError(f"--steps cannot be {steps!r}. Give a number from {_FEWEST_STEPS} up.")
    ours = ["job.check_training=true", f"job.stop_after_steps={steps}", "restart.max=0"]
    ours.append("job.watch=false")
    invocation.words += ours
    _, job = invocation.jobs()[0]  # without --multirun there is one
    if not all(program.observe for program in job.config.programs):
        raise LaunchError("with job.observe=false there is nothing to check. Leave that out.")
    try:
        starting.check(job)
    except Shortage as shortage:
        raise LaunchError(f"{shortage} To check it on the CPU, add accelerator=cpu.") from None
    session = Session(is_a_check=True)
    code = session.single(_followed(job))
    report = session.runs[0].report
    if code or report is None:
        return code
    if any(each.is_wrong for each in report.findings):
        return 1
    return 0 if report.step_times else 2


def _followed(job: Job) -> Job:
    """Its result is what was asked for, whatever the user's defaults say of detaching."""
    if not job.config.backend.extra.get("detach"):
        return job
    return dataclasses.replace(job, config=job.config.with_backend_keys({"detach": False}))
