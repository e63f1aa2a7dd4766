"""Before an attempt: whether this node is fit to run it."""

import asyncio
import os

from launcher import command
from launcher.hookspecs import Accelerator
from launcher.model.job import Job
from launcher.model.messages import Checked
from launcher.model.plan import Node
from launcher.model.report import signal_name
from launcher.node.ranks.aside import in_a_process, in_a_thread
from launcher.node.ranks.children import Children
from launcher.registry import installed

_NOT_RUN_BY_THE_SHELL = (126, 127)


def has_checks(job: Job, node: Node) -> bool:
    accelerator = type(installed().accelerator(node.accelerator))
    can_check = accelerator.check_health is not Accelerator.check_health
    return bool(job.config.restart.check) or (can_check and job.config.accelerator.check_health)


async def check(job: Job, node: Node, attempt: int, children: Children) -> Checked:
    found = await _devices(job, node, attempt)
    if found.verdict != "unfit" and job.config.restart.check:
        own = await _users_own(job, attempt, children)
        return found if own.verdict == "fit" else own
    return found


async def _devices(job: Job, node: Node, attempt: int) -> Checked:
    config, accelerator = job.config, installed().accelerator(node.accelerator)
    if not config.accelerator.check_health:
        return Checked(attempt)
    used = node.devices[: config.devices_for(node.processes)]
    limit = config.restart.check_timeout
    try:
        faults = await in_a_thread(lambda: list(accelerator.check_health(config, used)), limit)
    except asyncio.TimeoutError:
        problem = f"its devices gave no answer within restart.check_timeout ({limit:g} s)"
        return Checked(attempt, problem, "unfit")
    except Exception as error:  # which says more about the plugin than about the node
        return Checked(attempt, f"its devices could not be checked: {error!r}", "doubtful")
    if certain := [fault.text for fault in faults if fault.is_certain]:
        return Checked(attempt, "; ".join(certain[:4]), "unfit")
    if faults:
        return Checked(attempt, "; ".join(fault.text for fault in faults[:4]), "doubtful")
    return Checked(attempt)


async def _users_own(job: Job, attempt: int, children: Children) -> Checked:
    program, policy = job.config.job, job.config.restart
    env = command.environment(program, os.environ)
    env.pop("LAUNCH_SECRET", None)
    env |= {"LAUNCH_RUN_DIR": job.files_dir or job.run_dir, "LAUNCH_ATTEMPT": str(attempt)}
    try:
        done = await in_a_process(children, policy.check, env, program.cwd, policy.check_timeout)
    except OSError as error:
        problem = f"restart.check cannot be run: {policy.check[0]}: {error.strerror}"
        return Checked(attempt, problem, "cannot check")
    if done.code == 0:
        return Checked(attempt)
    lines = (done.err.strip() or done.out.strip()).decode(errors="replace").splitlines()
    said = f": {' / '.join(lines[-2:])[-200:]}" if lines else ""
    if done.code in _NOT_RUN_BY_THE_SHELL:
        return Checked(attempt, f"restart.check cannot be run{said}", "cannot check")
    if done.code is None:
        how = f"took more than restart.check_timeout ({policy.check_timeout:g} s)"
    elif done.code < 0:
        how = f"died of {signal_name(-done.code)}"
    else:
        how = f"exited with code {done.code}"
    return Checked(attempt, f"restart.check {how}{said}", "unfit")
