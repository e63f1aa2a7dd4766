"""What `launch plan` adds to a plan: what warm start will do, and what will be off."""

import dataclasses
import os
from pathlib import Path

from launcher import command, interpreter
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.planning import boot, warm
from launcher.planning.cautions import cautions
from launcher.planning.prepare import imports, preview
from launcher.registry import Registry


class Explainer:
    """The jobs of a sweep mostly run one program, which one of these scans only once."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.answers: dict[str, bytes] = {}

    def plan(self, job: Job) -> Plan:
        plan, lines = preview(job, self.registry), cautions(job, self.registry)
        used = tuple(sorted(imports(job.config.job).intersection(job.frameworks)))
        scan = None
        try:
            if plan.cold_because is None and not job.shipment:
                scan = self._scan(job, plan, used)
        except warm.Cold as reason:
            plan = dataclasses.replace(plan, cold_because=str(reason))
        if scan:
            plan = dataclasses.replace(plan, preload=_statements(scan))
            lines += _remarks(scan)
        elif plan.cold_because and job.config.job.warm_start != "false":
            lines += [warm.imported_by_each_rank(name, plan.cold_because) for name in used]
        return dataclasses.replace(plan, notes=(*lines, *plan.notes))

    def _scan(self, job: Job, plan: Plan, frameworks_used: tuple[str, ...]) -> warm.Scan | None:
        """None if the script does not exist yet."""
        python = command.as_python(plan.ranks[0].command, plan.python, job.shebang)
        if python is None or not (python.is_module or Path(plan.cwd, python.target).exists()):
            return None
        environ = command.environment(job.config.job, os.environ)
        environ |= boot.variables(environ.get("PYTHONPATH", ""))
        words, env = warm.scan_request(job, self.registry, python, environ, frameworks_used)
        question = repr((words, env, plan.cwd))
        if question not in self.answers:
            self.answers[question] = interpreter.output_of(words, env, plan.cwd)
        return warm.read_scan(self.answers[question])


def _statements(scan: warm.Scan) -> tuple[str, ...]:
    statements = [step["code"] for step in scan.steps if step["action"] == "import"]
    if not scan.late_refused:
        statements += [f"import {name}" for name in scan.late]
    return tuple(statements)


def _remarks(scan: warm.Scan) -> list[str]:
    lines = [warm.imported_by_each_rank(name, scan.stopped) for name in scan.left_to_ranks]
    lines += map(warm.not_installed, scan.not_installed)
    if scan.late_refused:
        lines += [f"{name} is not preloaded, because {scan.late_refused}" for name in scan.late]
    return lines
