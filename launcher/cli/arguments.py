"""Sort a command line into overrides, a job file, other launchers' flags and the program."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.cli import hydra as hydras_flags
from launcher.cli import torchrun
from launcher.cli.main import SUBCOMMANDS
from launcher.config.overrides import Override, expand, is_override
from launcher.errors import LaunchError, suggest
from launcher.model.job import Job
from launcher.model.schema import Config
from launcher.planning.prepare import prepare
from launcher.planning.survey import Shortage
from launcher.registry import installed
from launcher.runs import catalog

SWITCHES_OF_A_RUN = ("--multirun", "--watch")


@dataclass
class Invocation:
    words: list[str] = field(default_factory=list)
    file: Path | None = None
    command: list[str] = field(default_factory=list)
    program_words: int = 0
    """How many of the words that were typed, at the end, are the program's."""
    completion_for: str | None = None
    """The shell that torchrun's --print-completion names."""
    switches: set[str] = field(default_factory=set)
    values: dict[str, str] = field(default_factory=dict)
    """Of a subcommand's own flags."""
    translated: list[Override] = field(default_factory=list)
    """What the flags of torchrun, Accelerate or DeepSpeed mean."""
    on_backend: dict[str, list[Override]] = field(default_factory=dict)
    """What else they mean, by the backend on which they do."""
    hydra: hydras_flags.Flags = field(default_factory=hydras_flags.Flags)

    def configs(self) -> Iterator[tuple[list[Override], Config]]:
        from launcher.config.compose import compose

        folders = self.hydra.folders()
        if "config-name" in self.hydra.given and self.file:
            folders.append(self.file.parent)
        trials = expand(self.words, "--multirun" in self.switches)
        if "--multirun" in self.switches and len(trials) == 1:
            _refuse_a_sweep_in(self.command)
        for overrides in trials:
            given = installed(), overrides, self.file, self.command
            config = compose(*given, self.translated, folders)
            if more := self.on_backend.get(config.backend.name):
                config = compose(*given, [*self.translated, *more], folders)
            yield overrides, config

    def jobs(self) -> list[tuple[list[Override], Job]]:
        jobs = []
        for overrides, config in self.configs():
            if config.job.watch and "--multirun" in self.switches:
                raise LaunchError("--watch follows one job. Leave out --multirun.")
            job = prepare(config, installed())
            typed = (*self._typed_flags(), *overrides)
            jobs.append((overrides, replace(job, overrides=tuple(map(str, typed)))))
        return jobs

    def _typed_flags(self) -> list[Override]:
        """What torchrun's flags have changed, without what their style always implies."""
        implied = torchrun.Flags({}).translate([])[0] if self.translated else []
        return [each for each in self.translated if each not in implied]

    def config_text(self) -> str:
        """For --cfg: a document for each job."""
        import yaml

        from launcher.client.stored import as_tree

        trees: list[Any] = [as_tree(config) for _, config in self.configs()]
        if "package" in self.hydra.given:
            for key in self.hydra.given["package"].split("."):
                if not isinstance(trees[0], dict) or key not in trees[0]:
                    raise LaunchError(f"the config has no section {key}. `launch help` lists them.")
                trees = [tree[key] for tree in trees]
        return yaml.safe_dump_all(trees, sort_keys=False, allow_unicode=True)


def parse(
    arguments: list[str], switches: tuple[str, ...], takes_values: tuple[str, ...] = ()
) -> Invocation:
    """Everything from the program's name on is the program's."""
    found, flags = Invocation(), torchrun.Flags(os.environ)
    rest, after_dashes = list(arguments), False
    foreign = None
    while rest:
        word = rest[0]
        if word == "--":
            del rest[0]
            after_dashes = True
            break
        if word in switches:
            found.switches.add(rest.pop(0))
        elif word.partition("=")[0] in takes_values:
            name, has_its_value, value = rest.pop(0).partition("=")
            found.values[name] = value if has_its_value or not rest else rest.pop(0)
        elif word.startswith("-"):
            if not found.hydra.take(rest) and not flags.take(rest):
                from launcher.cli.foreign.flags import Flags

                foreign = foreign or Flags()
                foreign.take(rest, (*switches, *takes_values, *hydras_flags.FLAGS))
        elif is_override(word) and not os.path.isfile(word):
            found.words.append(rest.pop(0))
        elif word.lower().endswith((".yaml", ".yml")) and not (flags.given or foreign):
            if found.file:
                raise LaunchError(f"{found.file} and {word} are two job files. Name one.")
            found.file = Path(rest.pop(0))
        else:
            break
    if rest:
        _refuse_a_run(rest[0])
    if found.file and "config-name" in found.hydra.given:
        raise LaunchError(f"{found.file} and --config-name are two job files. Name one.")
    found.file = found.file or found.hydra.job_file()
    if rest and not (after_dashes or foreign or flags.names_program(rest[0])):
        hint = suggest(rest[0], SUBCOMMANDS, f"To run a program, write `launch -- {rest[0]}`.")
        raise LaunchError(f"{rest[0]} is not a subcommand, a KEY=VALUE or a file. {hint}")
    found.command, found.program_words = rest, len(rest)
    found.completion_for = flags.given.get("print-completion")
    ours = found.words or found.file or found.hydra.given or after_dashes
    if flags.given or foreign or (rest and not ours):
        if rest[1:2] == ["--"] and not after_dashes:
            del rest[1]  # torchrun's parser takes it for the end of its own flags
        if foreign:
            found.translated, found.command = foreign.translate(flags, rest)
            found.on_backend = foreign.on_backend
        else:
            found.translated, found.command = flags.translate(rest)
    elif flags.inherited:  # an operator's variables hold, whatever else is asked for
        found.translated = flags.translate([])[0]
    if "--watch" in found.switches:
        found.words.append("job.watch=true")
    return found


def _refuse_a_sweep_in(command: list[str]) -> None:
    """For a --multirun with nothing of ours to sweep over."""
    if "--multirun" in command or "-m" in command[2:]:
        return  # the program sweeps by itself
    for word in command[1:]:
        if re.fullmatch(r"\+{0,2}\w[\w./@]*=([^\[{'\"]*,.*|(range|choice|interval)\(.*)", word):
            instead = shlex.quote(f"job.args.{word}")
            raise LaunchError(
                f"{word} comes after the program's name, so --multirun does not sweep over it. "
                f"Write `job.arg_style=hydra {instead}` before that name."
            )


def _refuse_a_run(word: str) -> None:
    if catalog.is_a_run(Path(word)) or catalog.is_a_sweep(Path(word)):
        name = shlex.quote(word)
        raise LaunchError(
            f"{word} is a run directory, not a program. `launch resume {name}` goes on with it, "
            f"and `launch report {name}` says how it ended."
        )


def with_ways_out(shortage: Shortage, arguments: list[str]) -> LaunchError:
    """The exact commands that work without the hardware."""
    end = len(arguments) - parse(arguments, (*SWITCHES_OF_A_RUN, "--json")).program_words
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
