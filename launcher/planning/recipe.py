"""What a template is made from: the part of the ranks' commands and variables that they share."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher import command, interpreter
from launcher.model.job import Job
from launcher.model.plan import Plan, RankPlan

# These change with the attempt or the nodes present, which must not cost us the template.
_CHANGING = {
    "RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "WORLD_SIZE", "ROLE_WORLD_SIZE",
    "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "LAUNCH_TORCH_STORE",
}  # fmt: skip


class Cold(Exception):
    """The ranks have to start cold, for the reason given."""


@dataclass(frozen=True)
class Shared:
    """What all ranks are started with, in this attempt and the next."""

    env: dict[str, str]
    varying: list[str]
    """The variables that differ between ranks or attempts, which the template goes without."""
    cwd: str
    cpus: tuple[int, ...]

    @classmethod
    def of(cls, plan: Plan, later: Plan, inherited: Mapping[str, str]) -> "Shared":
        if sys.platform != "linux":
            raise Cold("warm start needs Linux")
        everyone = (*plan.ranks, *later.ranks)
        common = dict(set.intersection(*(set(rank.env.items()) for rank in everyone)))
        common = {name: value for name, value in common.items() if name not in _CHANGING}
        varying = sorted({name for rank in everyone for name in rank.env} - common.keys())
        env = {name: value for name, value in inherited.items() if name not in varying} | common
        cpus = tuple(sorted({cpu for rank in plan.ranks for cpu in rank.cpus}))
        return cls(env, varying, plan.cwd, cpus)


@dataclass(frozen=True)
class Recipe(Shared):
    """One template serves every attempt for which this stays the same."""

    python: command.PythonCommand
    words: tuple[str, ...]
    """The template's command, up to the program's own arguments."""
    first_argument: int
    """Where those arguments start in a rank's command."""
    open_files: tuple[int, int] | None = None
    """The limits that `uv run` would have set."""
    installed: interpreter.Stamps = field(default_factory=dict)
    """What `uv run` has installed, which it may change before any attempt."""

    def command_for(self, rank: RankPlan) -> list[str]:
        return [*self.words, *rank.command[self.first_argument :]]


def direct_recipe(job: Job, plan: Plan, shared: Shared) -> Recipe:
    """For a command that starts Python itself, or that is a script with a `#!` line."""
    words = plan.ranks[0].command
    python = command.as_python(words, plan.python, job.shebang)
    if python is None:
        raise Cold(command.NOT_PYTHON)
    if job.shebang and command.read_shebang(words[0], plan.cwd, shared.env) != job.shebang:
        raise Cold(f"{words[0]} is another program on this node")
    first = python.first_argument
    return Recipe(**vars(shared), python=python, words=words[:first], first_argument=first)
