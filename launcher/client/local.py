"""What only the `launch` command may do to its own process, for jobs on this machine."""

from launcher.node.process import SIGNALS, AgentProcess

__all__ = ["SIGNALS", "dismiss_early_agent", "guard_in_this_process", "start_agent_early"]


def start_agent_early() -> None:
    """So that it loads while the config is being read."""
    AgentProcess.spare = AgentProcess()


def dismiss_early_agent() -> None:
    if AgentProcess.spare:
        AgentProcess.spare.dismiss()
    AgentProcess.spare = None


def guard_in_this_process(is_so: bool = True) -> None:
    """It can guard one job at a time."""
    AgentProcess.guard_here = is_so
