"""`launch --help`, `launch help`, and the config reference."""

import dataclasses
import importlib
import json
import textwrap
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.cli.main import SUBCOMMANDS
from launcher.cli.parsers import Parser
from launcher.errors import LaunchError, suggest
from launcher.model import schema
from launcher.model.schema import GROUPS
from launcher.registry import installed

USAGE = """\
usage: launch [JOB.yaml] [+recipe=NAME] [KEY=VALUE ...] [-- COMMAND ...]
       launch --multirun KEY=A,B ...             one job for each combination
       launch --watch ...                        run again on each save
       launch --nproc-per-node 4 train.py ARGS   other launchers' flags
       launch --cfg job ...                      print the config, run nothing

COMMAND is a .py file, `-m module` or any program, and is passed on untouched.

  launch +recipe=cpu_ddp
  launch topology.processes_per_node=4 timeouts.hang=10m -- train.py --lr 0.1
  launch backend=slurm topology.nodes=2 job.yaml      or ssh, or kubernetes

Subcommands, each with its own --help:
  before a run    plan, check, doctor, list, completion
  while it runs   status, wait, top, logs, dump, profile, cancel
  afterwards      report, pull, resume, runs, diff, clean, analyze

  launch help            the subcommands, and the sections of the config
  launch help SECTION    its keys, as in `launch help timeouts`
  launch help KEY        one key; `launch help keys` has them all"""
_WIDTH = 80


class Key(NamedTuple):
    name: str
    default: str
    doc: str
    choices: tuple[str, ...]
    owners: tuple[str, ...]
    """The plugins that have it, with this meaning. None for a key of the core."""


def _keys_of(section: str, kind: Any) -> Iterator[Key]:
    hints = typing.get_type_hints(kind)
    for name, field in schema.keys(kind).items():
        factory = field.default_factory
        value = field.default if factory is dataclasses.MISSING else factory()
        default = value if isinstance(value, str) and value == value.strip() else json.dumps(value)
        kinds = (hints[name], *typing.get_args(hints[name]))
        literals = (each for each in kinds if typing.get_origin(each) is typing.Literal)
        choices = tuple(str(choice) for each in literals for choice in typing.get_args(each))
        yield Key(f"{section}.{name}", default, field.metadata.get("doc", ""), choices, ())


def keys() -> list[Key]:
    """Section by section."""
    registry, found = installed(), []
    for section, kind in registry.sections().items():
        owners: dict[Key, list[str]] = {key: [] for key in _keys_of(section, kind)}
        for name, provider in registry.providers.get(section, {}).items():
            for key in _keys_of(section, provider.options):
                owners.setdefault(key, []).append(name)
        found += [key._replace(owners=tuple(names)) for key, names in owners.items()]
    return [
        *found,
        *_keys_of("roles.NAME", schema.Role),
        *_keys_of("roles.NAME.ready", schema.Ready),
    ]


def _wrapped(text: str, indent: int) -> str:
    return textwrap.indent(textwrap.fill(text.replace("`", ""), _WIDTH - indent), " " * indent)


def _describe(key: Key) -> str:
    owners = f"  ({', '.join(key.owners)})" if key.owners else ""
    choices = f" One of: {', '.join(key.choices)}." if key.choices else ""
    return f"{key.name}={key.default}{owners}\n{_wrapped(key.doc + choices, 4)}"


def _overview() -> str:
    sections = _wrapped(", ".join([*installed().sections(), "roles"]), 2)
    return "\n".join(
        [
            "subcommands:",
            *(f"  {name:<12}{doc}" for name, doc in SUBCOMMANDS.items()),
            f"\nsections of the config, for `launch help SECTION`:\n{sections}",
            "\nHydra's --cfg job, --config-name, --config-dir and --config-path work.",
            "LAUNCH_DEBUG=1 prints the errors that launch catches and carries on after.",
        ]
    )


def main(arguments: list[str]) -> int:
    parser = Parser("help")
    parser.add_argument("topic", nargs="?", metavar="KEY | SECTION | SUBCOMMAND | keys")
    topic = parser.parse_args(arguments).topic
    if topic is None:
        print(_overview())
        return 0
    topic = topic.partition("=")[0].lstrip("+~").rstrip(".")
    every = keys()
    # A key inside a mapping, such as job.args.lr, is explained by the mapping.
    found = [
        key
        for key in every
        if topic == "keys"
        or f"{key.name}.".startswith(f"{topic}.")
        or topic.startswith(f"{key.name}.")
    ]
    lines = list(map(_describe, found))
    if topic in GROUPS:
        providers = installed().providers[topic].values()
        lines[:0] = [f"{topic}={each.name}\n{_wrapped(each.summary, 4)}" for each in providers]
    if lines and topic in SUBCOMMANDS:
        lines.append(f"\nFor the subcommand, see `launch {topic} --help`.")
    if lines:
        print("\n".join(lines))
        return 0
    if topic in (*SUBCOMMANDS, "recipe", "recipes"):
        name, words = (topic, ["--help"]) if topic in SUBCOMMANDS else ("list", [])
        return int(importlib.import_module(f"launcher.cli.{name}").main(words))
    names = {key.name for key in every}
    same = sorted(name for name in names if name.endswith(f".{topic}"))
    known = [*names, *installed().sections(), *SUBCOMMANDS]
    hint = (
        f"Did you mean {' or '.join(same)}?"
        if same
        else suggest(topic, known, "See `launch help`.")
    )
    raise LaunchError(f"there is no key, section or subcommand {topic}. {hint}")
