"""A config as the job file that a run directory keeps."""

import dataclasses
import re
from typing import Any

import yaml

from launcher import command
from launcher.config import roles
from launcher.config.interpolate import escape
from launcher.config.withheld import HEADER
from launcher.model import records
from launcher.model.job import Job
from launcher.model.schema import GROUPS, Config, Program
from launcher.model.values import REDACTED, placeholder
from launcher.runs.redact import Redactor

_VARIABLE = "_withheld_variable_"


def as_tree(config: Config) -> dict[str, Any]:
    """It has no secrets. When it is used, they come from the user's defaults or the environment,
    or else are asked for."""
    tree: dict[str, Any] = records.dump(config)
    parts = tree.pop("roles")
    del tree["roles_here"]
    for each in (tree, *parts.values()):
        for group in each.keys() & GROUPS:
            each[group] |= each[group].pop("extra")
    if parts:
        tree["roles"] = {name: roles.as_tree(name, config, parts[name], tree) for name in parts}
    tree |= tree.pop("listeners")
    tree["job"]["watch"] = False  # which belongs to one command, and not to `launch resume`
    tree["run"] |= {"dir": None, "reopen": False}
    tree = dict(_escaped(Redactor(config, stand_in=_stand_in)(tree)))
    tree["logs"]["prefix"] = config.logs.prefix
    for name, stored in tree.get("roles", {}).items():
        if "prefix" in stored.get("logs", {}):
            stored["logs"]["prefix"] = config.roles[name].logs.prefix
    return tree


def _stand_in(name: str) -> str:
    """A variable goes through `escape` as a placeholder, since `${oc.env:` would be escaped."""
    if re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
        return placeholder(f"{_VARIABLE}{name}")
    return REDACTED


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, str):
        return escape(value).replace(f"${{{_VARIABLE}", "${oc.env:")
    return value


def for_a_rerun(job: Job) -> str:
    def as_it_was_asked_for(program: Program) -> Program:
        if program.command and command.is_left_to_path(program.command[0], program.python):
            return dataclasses.replace(program, python=None)
        return program

    return as_yaml(job.config if job.shipment else job.config.with_programs(as_it_was_asked_for))


def as_yaml(config: Config) -> str:
    return HEADER + yaml.safe_dump(as_tree(config), sort_keys=False, allow_unicode=True)
