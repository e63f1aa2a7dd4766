"""`launch --help`, and the config reference, both from the schema."""

import dataclasses
import json
import textwrap
from typing import Any

from launcher.cli.main import SUBCOMMANDS
from launcher.config.sources import recipes
from launcher.model.schema import GROUPS
from launcher.registry import installed

_USAGE = """\
usage: launch [JOB.yaml] [+recipe=NAME] [KEY=VALUE ...] [-- COMMAND ...]
       launch --multirun KEY=A,B ...               one job for each combination
       launch --nproc-per-node 4 train.py ARGS     any torchrun command line
       launch SUBCOMMAND [--help]

COMMAND is a .py file, `-m module` or any program, and is passed on untouched.
LAUNCH_DEBUG=1 prints the errors that launch catches and carries on after.

examples:
  launch +recipe=cpu_ddp
  launch topology.processes_per_node=4 timeouts.hang=10m -- train.py --lr 0.1
  launch backend=slurm topology.nodes=2 job.yaml
"""


def keys() -> list[tuple[str, str, str]]:
    """Each key's name, default and documentation, section by section."""

    def default(field: "dataclasses.Field[Any]") -> str:
        factory = field.default_factory
        value = field.default if factory is dataclasses.MISSING else factory()
        return value if isinstance(value, str) and value == value.strip() else json.dumps(value)

    rows = [
        (k, default(field), field.metadata.get("doc", ""))
        for k, field in installed().config_keys().items()
    ]
    sections = list(dict.fromkeys(key.partition(".")[0] for key, _, _ in rows))
    return sorted(rows, key=lambda row: sections.index(row[0].partition(".")[0]))


def text() -> str:
    registry = installed()
    lines = [_USAGE, "subcommands:", *(f"  {name:<12}{doc}" for name, doc in SUBCOMMANDS.items())]
    lines += ["", "groups:"]
    for group in GROUPS:
        auto = ["auto"] if group in ("accelerator", "framework") else []
        lines.append(f"  {group}={'|'.join([*auto, *registry.providers[group]])}")
    names = ", ".join(sorted(recipes(registry)))
    lines += ["", "recipes:", textwrap.indent(textwrap.fill(names, 96), "  "), "", "keys:"]
    for key, default, doc in keys():
        lines.append(f"  {key}={default}\n      {doc.replace('`', '')}")
    return "\n".join(lines)
