"""A config as the job file that a run directory keeps."""

import dataclasses
from typing import Any

import yaml

from launcher import command
from launcher.config.interpolate import escape
from launcher.model import records
from launcher.model.job import Job
from launcher.model.schema import GROUPS, Config
from launcher.model.values import REDACTED
from launcher.runs.redact import Redactor


def as_tree(config: Config) -> dict[str, Any]:
    """Secrets are read from the environment when it is used, or else asked for."""
    tree: dict[str, Any] = records.dump(config)
    for group in GROUPS:
        tree[group] |= tree[group].pop("extra")
    tree |= tree.pop("listeners")
    tree["run"] |= {"dir": None, "reopen": False}
    redact = Redactor(config)

    def written(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: written(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [written(item) for item in value]
        if not isinstance(value, str):
            return value
        if (name, value) in redact.named:
            return withheld(redact.names.get(value, name))
        return redact.text(
            redact.pattern.sub(lambda m: withheld(redact.names[m[0]]), escape(value))
        )

    def withheld(name: str) -> str:
        return f"${{oc.env:{name}}}" if name.isupper() else REDACTED

    tree = dict(written(tree))
    tree["logs"]["prefix"] = config.logs.prefix
    return tree


def for_a_rerun(job: Job) -> str:
    config, program = job.config, job.config.job
    if not job.shipment and command.is_left_to_path(program.command[0], program.python):
        config = dataclasses.replace(config, job=dataclasses.replace(program, python=None))
    return as_yaml(config)


def as_yaml(config: Config) -> str:
    return "# format: 1\n" + yaml.safe_dump(as_tree(config), sort_keys=False, allow_unicode=True)
