"""Start a job's node on this machine. It imports next to nothing until it has a job to start."""

import dataclasses
import threading
from typing import TYPE_CHECKING

from launcher.node.process import SIGNALS, AgentProcess

if TYPE_CHECKING:
    from launcher.model.job import Job
    from launcher.node.guard import LocalNode

__all__ = ["SIGNALS", "dismiss_early_agent", "start", "start_agent_early"]

_early: list[AgentProcess] = []


def start_agent_early() -> None:
    """So that it loads while the config is being read."""
    _early.append(AgentProcess())


def dismiss_early_agent() -> None:
    while _early:
        _early.pop().dismiss()


def start(job: "Job", detach: bool, guards_here: bool) -> "LocalNode | None":
    """None if it is detached. A process can be the guard of one job at a time."""
    from launcher.node import here
    from launcher.node.guard import Guard

    if detach:
        guard = here.start_in_the_background(dataclasses.replace(job, terminal=()), cwd=None)
        if not guards_here:  # a Python caller lives on, and would be left with a zombie
            threading.Thread(target=guard.wait, daemon=True).start()
        return None
    if guards_here:
        return Guard(job, _early.pop() if _early else AgentProcess())
    return here.GuardProcess(job)
