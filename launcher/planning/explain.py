"""What `launch plan` adds to a plan: what warm start will do, and what will be off."""

import dataclasses
import os
from pathlib import Path

from launcher import command, interpreter, uv_run
from launcher.model.gangs import role_and_replica
from launcher.model.job import Job
from launcher.model.plan import Plan
from launcher.planning import uv, warm
from launcher.planning.cautions import cautions
from launcher.planning.prepare import imports, preview
from launcher.planning.recipe import Cold, Recipe, Shared, direct_recipe
from launcher.planning.rehearsal import rehearse
from launcher.planning.remarks import remarks
from launcher.registry import Registry

_NO_UV_ENVIRONMENT = (
    "uv has not made the program's environment yet, so what is preloaded is decided at the start."
)


class Explainer:
    """The jobs of a sweep mostly run one program, which one of these looks into only once."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.answers: dict[str, tuple[warm.Scan, warm.Preloaded]] = {}

    def plan(self, job: Job) -> Plan:
        plan, lines = preview(job, self.registry), cautions(job, self.registry)
        parts = {
            name: self._explained(job.of_role(role_and_replica(name)[0]), part)
            for name, part in plan.roles.items()
        }
        plan = dataclasses.replace(plan, roles=parts) if parts else self._explained(job, plan)
        return dataclasses.replace(plan, notes=(*remarks([job], os.environ), *lines, *plan.notes))

    def _explained(self, job: Job, plan: Plan) -> Plan:
        lines = []
        used = sorted(imports(job.config.job).intersection(job.frameworks))
        if plan.cold_because is None and not job.shipment:
            try:
                plan = self._with_warm_start(job, plan, used)
            except Cold as reason:
                plan = dataclasses.replace(plan, cold_because=str(reason))
        if plan.cold_because and job.config.job.observe and job.config.job.warm_start != "false":
            lines += [warm.imported_by_each_rank(name, plan.cold_because) for name in used]
        return dataclasses.replace(plan, notes=(*lines, *plan.notes))

    def _with_warm_start(self, job: Job, plan: Plan, used: list[str]) -> Plan:
        """`used` are frameworks that the program is already known to import."""
        shared, notes = _shared(job, plan), plan.notes
        if run := uv_run.parse(plan.ranks[0].command):
            answer = uv.foresee(run, shared)
            if answer is None:
                return dataclasses.replace(plan, notes=(_NO_UV_ENVIRONMENT, *notes))
            environment = Path(answer.words[0]).parent.parent
            notes = (f"This is for {environment} as it is now. uv syncs at the start.", *notes)
            recipe = uv.recipe(run, shared, answer)
        else:
            recipe = direct_recipe(job, plan, shared)
        if not (recipe.python.is_module or Path(recipe.cwd, recipe.python.target).exists()):
            return plan
        scan, preloaded = self._look_into(job, plan, recipe)
        notes = (*_remarks(scan, preloaded, {*used, *scan.frameworks_used}), *notes)
        return dataclasses.replace(plan, preload=tuple(preloaded.statements), notes=notes)

    def _look_into(self, job: Job, plan: Plan, recipe: Recipe) -> tuple[warm.Scan, warm.Preloaded]:
        words, env = warm.scan_request(job, self.registry, recipe, job.frameworks)
        # Not all of `env`, because some of it names the job's own folder.
        question = repr((words, env["LAUNCH_SCAN"], job.config.job.env, recipe.cwd, recipe.varying))
        if question not in self.answers:
            scan = warm.read_scan(interpreter.output_of(words, env, recipe.cwd))
            preloaded = None
            if scan.needs_rehearsal:
                order = warm.Order(job, self.registry, recipe, scan)
                preloaded = rehearse(recipe, plan.ranks[0], order, job.run_dir)
            self.answers[question] = scan, preloaded or _as_read(scan)
        return self.answers[question]


def _shared(job: Job, plan: Plan) -> Shared:
    """Without the variables that tell a rank of its run, since there is none yet."""
    shared = Shared.of(plan, plan, command.environment(job.config.job, os.environ))
    of_the_run = {name for name in plan.ranks[0].env if name.startswith("LAUNCH_")}
    of_the_run -= {"LAUNCH_BOOT", *job.config.job.env}
    env = {name: value for name, value in shared.env.items() if name not in of_the_run}
    return dataclasses.replace(shared, env=env)


def _as_read(scan: warm.Scan) -> warm.Preloaded:
    """What a template preloads if every step goes well."""
    statements = [step["code"] for step in scan.steps if step["action"] == "import"]
    late = [] if scan.late_refused else warm.late_left_to_ranks(scan, scan.packages)
    statements += [f"import {name}" for name in late]
    costly = [*scan.packages, *late]
    return warm.Preloaded(statements, scan.stopped, scan.late_refused, scan.not_installed, costly)


def _remarks(scan: warm.Scan, preloaded: warm.Preloaded, used: set[str]) -> list[str]:
    left_to_ranks = sorted(used.difference(preloaded.costly))
    lines = [warm.imported_by_each_rank(name, preloaded.stopped) for name in left_to_ranks]
    if not left_to_ranks and preloaded.stopped != scan.stopped:
        lines.append(f"Each rank makes the rest of the imports, because {preloaded.stopped}")
    lines += map(warm.not_installed, scan.not_installed)
    for name in warm.late_left_to_ranks(scan, preloaded.costly):
        lines.append(f"{name} is not preloaded, because {preloaded.late_refused}")
    return lines
