"""Ask the ranks' Python what warm start can do for a program. `launch plan` and agents share this.

The answer comes from worker/warm/scan.py, through the same start-up hook that a template needs. So
an answer also proves that a template would not go on to run the program.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher import interpreter
from launcher.command import PythonCommand, which
from launcher.model import records
from launcher.model.job import Job
from launcher.registry import Registry


class Cold(Exception):
    """The ranks have to start cold, for the reason given."""


@dataclass(frozen=True)
class Scan:
    steps: list[dict[str, Any]]
    """Imports, and changes of variables or the path, that the template may make in this order."""
    stopped: str | None
    """Why there are no more steps, if the program has more."""
    packages: list[str]
    """The installed packages that the steps import."""
    folder: str
    standard_site: bool
    late: list[str]
    """Late imports that the program is likely to need."""
    late_refused: str | None
    variables_set: dict[str, str]
    left_to_ranks: list[str]
    """The frameworks that no step can import."""
    not_installed: list[str]
    """Names in job.preload."""
    files: list[str] = field(default_factory=list)


def vouched_for(job: Job, registry: Registry) -> dict[str, list[str]]:
    """What both the scan and the template are told about packages."""
    preloads = registry.preloads()
    late = {name.partition(".")[0] for name in _late_imports(job, registry)}
    return {
        "packages": sorted(late.union(*(each.packages for each in preloads))),
        "bystanders": sorted({name for each in preloads for name in each.bystanders}),
        "observers": [str(each.observer) for each in preloads if each.observer],
        "preload": job.config.job.preload,
    }


def _late_imports(job: Job, registry: Registry) -> dict[str, str]:
    frameworks = map(registry.framework, job.frameworks)
    return {name: when for each in frameworks for name, when in each.late_imports.items()}


def scan_request(
    job: Job,
    registry: Registry,
    command: PythonCommand,
    environ: Mapping[str, str],
    frameworks_used: tuple[str, ...] = (),
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that print a scan. `environ` is what the ranks share."""
    if sys.platform != "linux":
        raise Cold("warm start needs Linux")
    python = which(command.python, job.config.job.cwd, environ)
    if not python or not interpreter.is_program(python):
        raise Cold(f"{command.python} is a script, not the interpreter itself")
    question = {
        "target": command.target,
        "is_module": command.is_module,
        "is_command": command.by_shebang,
        "late": _late_imports(job, registry),
        "ask": frameworks_used,
        **vouched_for(job, registry),
    }
    return [python, *command.flags, "-c", ""], {**environ, "LAUNCH_SCAN": json.dumps(question)}


def read_scan(output: bytes) -> Scan:
    try:
        return records.load(Scan, interpreter.last_json(output))
    except TypeError:
        raise Cold(
            "its Python did not run our start-up hook (LAUNCH_DEBUG=1 may say why)"
        ) from None


def imported_by_each_rank(package: str, reason: str | None) -> str:
    """The line for the console, and for `launch plan`."""
    reason = reason or "it is not among the imports at the top of the program"
    return f"{package} is imported by each rank, not once for all, because {reason}"


def not_installed(name: str) -> str:
    return f"job.preload names {name}, which the ranks' Python cannot find. Give the import name."
