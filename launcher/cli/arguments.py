"""Sort a command line into overrides, a job file, torchrun's flags and the program."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from launcher.cli import torchrun
from launcher.cli.main import SUBCOMMANDS
from launcher.config.overrides import Override, expand, is_override
from launcher.errors import LaunchError, suggest
from launcher.model.job import Job
from launcher.planning.prepare import prepare
from launcher.planning.survey import Shortage
from launcher.registry import installed


@dataclass
class Invocation:
    words: list[str] = field(default_factory=list)
    file: Path | None = None
    command: list[str] = field(default_factory=list)
    switches: set[str] = field(default_factory=set)
    translated: list[Override] = field(default_factory=list)
    """What torchrun's flags mean."""

    def jobs(self) -> list[tuple[list[Override], Job]]:
        from launcher.config.compose import compose

        registry, jobs = installed(), []
        for overrides in expand(self.words, "--multirun" in self.switches):
            config = compose(registry, overrides, self.file, self.command, self.translated)
            jobs.append((overrides, prepare(config, registry)))
        return jobs


def parse(arguments: list[str], switches: tuple[str, ...]) -> Invocation:
    """Everything from the program's name on is the program's."""
    found, flags = Invocation(), torchrun.Flags(os.environ)
    rest, after_dashes = list(arguments), False
    while rest:
        word = rest[0]
        if word == "--":
            del rest[0]
            after_dashes = True
            break
        if word in switches:
            found.switches.add(rest.pop(0))
        elif word.startswith("-"):
            flags.take(rest, switches)
        elif is_override(word) and not os.path.isfile(word):
            found.words.append(rest.pop(0))
        elif word.lower().endswith((".yaml", ".yml")) and not flags.given:
            if found.file:
                raise LaunchError(f"{found.file} and {word} are two job files. Name one.")
            found.file = Path(rest.pop(0))
        else:
            break
    if rest and not after_dashes and not flags.names_program(rest[0]):
        hint = suggest(rest[0], SUBCOMMANDS, f"To run a program, write `launch -- {rest[0]}`.")
        raise LaunchError(f"{rest[0]} is not a subcommand, a KEY=VALUE or a file. {hint}")
    found.command = rest
    ours = found.words or found.file or after_dashes
    if flags.given or (rest and not ours):
        found.translated, found.command = flags.translate(rest)
    elif flags.inherited:  # an operator's variables hold, whatever else is asked for
        found.translated = flags.translate([])[0]
    return found


def with_ways_out(shortage: Shortage, arguments: list[str]) -> LaunchError:
    """The exact commands that work without the hardware."""
    command = parse(arguments, ("--multirun", "--json")).command
    end = len(arguments) - len(command)
    if arguments[end - 1 : end] == ["--"]:
        end -= 1
    head = [word for word in arguments[:end] if word != "--json"]
    plan = ["launch", "plan", *head, f"accelerator.count={shortage.needed}", *arguments[end:]]
    kept = [w for w in head if not w.startswith(("accelerator=", "accelerator.", "+accelerator."))]
    rehearsal = ["launch", *kept, "accelerator=cpu", *arguments[end:]]
    return LaunchError(
        f"{shortage}\n  To see the plan:    {shlex.join(plan)}\n"
        f"  To rehearse on CPU: {shlex.join(rehearsal)}"
    )
