"""Ask the ranks' Python what warm start can do for a program. `launch plan` and agents share this.

The answer comes from worker/warm/scan.py, through the same start-up hook that a template needs. So
an answer also proves that a template would not go on to run the program.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher import interpreter
from launcher.command import which
from launcher.model import records
from launcher.model.job import Job
from launcher.planning.recipe import Cold, Recipe
from launcher.registry import Registry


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
    frameworks_used: list[str]
    """Of those asked about, the ones that the program imports, itself or through a package."""
    needs_rehearsal: bool
    """Whether only taking the steps can show how much of those frameworks they import."""
    not_installed: list[str]
    """Names in job.preload."""
    files: list[str] = field(default_factory=list)


def differs_only_in_lines(one: Scan, other: Scan) -> bool:
    """Whether a template that was made for one of them serves the other."""

    def essence(scan: Scan) -> object:
        steps = [{key: step[key] for key in step.keys() - {"line"}} for step in scan.steps]
        late = [] if scan.late_refused else scan.late
        return steps, late, scan.folder, scan.standard_site, sorted(scan.variables_set)

    return essence(one) == essence(other)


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
    recipe: Recipe,
    frameworks: tuple[str, ...] = (),
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that print a scan, which says which `frameworks` are used."""
    command, environ = recipe.python, recipe.env
    python = which(command.python, recipe.cwd, environ)
    if not python or not interpreter.is_program(python):
        raise Cold(f"{command.python} is a script, not the interpreter itself")
    question = {
        "target": command.target,
        "is_module": command.is_module,
        "is_command": command.by_shebang,
        "late": _late_imports(job, registry),
        "frameworks": frameworks,
        "changers": [pattern for each in registry.preloads() for pattern in each.changers],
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


@dataclass(frozen=True)
class Preloaded:
    statements: list[str]
    stopped: str | None
    """Why no more of the program's imports were made."""
    late_refused: str | None = None
    """Why a late import that the program needs was not."""
    not_installed: Sequence[str] = ()
    costly: Sequence[str] = ()
    """The frameworks and late imports that are preloaded, by whichever statement."""


class Order:
    """What a template is told to do. Each time that one backs out, the next is told to do less."""

    def __init__(self, job: Job, registry: Registry, recipe: Recipe, scan: Scan) -> None:
        self.scan = scan
        self.steps, self.stopped = scan.steps, scan.stopped
        self.late = [] if scan.late_refused else scan.late
        self.late_refused = scan.late_refused
        late_imports = _late_imports(job, registry)
        self.always_imports = {
            package: [name for name in names if name in late_imports]
            for each in registry.preloads()
            for package, names in each.always_imports.items()
        }
        self.settled = vouched_for(job, registry) | {
            "varying": recipe.varying,
            "warning_signs": {
                name: what
                for each in registry.preloads()
                for name, what in each.warning_signs.items()
            },
            "open_files": recipe.open_files,
            "main_module": recipe.python.target if recipe.python.is_module else None,
            "costly": [*job.frameworks, *late_imports],
            "folder": scan.folder,
            "standard_site": scan.standard_site,
            "variables_set": scan.variables_set,
            "is_watched": job.config.job.watch,
        }

    def content(self) -> dict[str, Any]:
        to_do = {"steps": self.steps, "late": self.late, "always_imports": self.always_imports}
        return self.settled | to_do

    def take(self, reply: dict[str, Any]) -> Preloaded | None:
        """Take in a template's last word. None means that it is gone, and another is needed."""
        if reply["type"] == "ready":
            return self._preloaded(reply)
        if reply["type"] == "unfit":
            raise Cold(reply["why"])
        if reply["late"]:
            self.late, self.always_imports, self.late_refused = [], {}, reply["why"]
            return None
        self.steps, dropped = self.steps[: reply["steps"]], self.steps[reply["steps"] :]
        self.stopped = reply["why"]
        if any(step["action"] != "import" for step in dropped):
            self.late = []  # they would miss what the program sets there
        return None

    def _preloaded(self, reply: dict[str, Any]) -> Preloaded:
        statements, costly = reply["preloaded"], reply["costly"]
        stopped = reply["stopped"] or self.stopped
        modules = {statement.split()[1] for statement in statements}
        named = modules | {module.partition(".")[0] for module in modules}
        # These came as a late import, or with another package, or with one that ranks finish.
        statements += [f"import {name}" for name in costly if name not in named]
        late_refused = None
        if late_left_to_ranks(self.scan, costly):
            late_refused = self.late_refused or stopped
        return Preloaded(statements, stopped, late_refused, self.scan.not_installed, costly)


def late_left_to_ranks(scan: Scan, costly: Sequence[str]) -> list[str]:
    """The late imports that the program needs and that are not preloaded, though their framework
    is. `costly` is what has been preloaded."""
    return [name for name in scan.late if name not in costly and name.partition(".")[0] in costly]


def imported_by_each_rank(package: str, reason: str | None) -> str:
    """The line for the console, and for `launch plan`."""
    reason = reason or "it is not among the imports at the top of the program"
    return f"{package} is imported by each rank, not once for all, because {reason}"


def not_installed(name: str) -> str:
    return f"job.preload names {name}, which the ranks' Python cannot find. Give the import name."
