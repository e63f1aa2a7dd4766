"""`launch plan`: show what would run, and start nothing."""

import dataclasses
import json
import shlex

from launcher.cli import arguments as command_line
from launcher.config.overrides import Override
from launcher.model.gangs import role_and_replica
from launcher.model.job import Job
from launcher.model.plan import Plan, RankPlan
from launcher.planning.explain import Explainer
from launcher.planning.survey import Shortage
from launcher.registry import installed
from launcher.runs.redact import Redactor
from launcher.worker.ranges import compress

_ROWS = 32
_PLUMBING = {
    "LAUNCH_OBSERVERS",
    "LAUNCH_AGENT",
    "LAUNCH_BOOT",
    "LAUNCH_TORCH_STORE",
    "LAUNCH_RANK_DIR",
    "LAUNCH_LOG_DIR",
    "TORCHELASTIC_ERROR_FILE",
    "ROLE_RANK",
    "RANK",
}


def main(arguments: list[str]) -> int:
    switches = (*command_line.SWITCHES_OF_A_RUN, "--json", "--help", "-h")
    invocation = command_line.parse(arguments, switches)
    if invocation.switches & {"--help", "-h"}:
        print("usage: launch plan [--json] ARGUMENTS\n\nShows what `launch ARGUMENTS` would run.")
        return 0
    if invocation.hydra.shows_config:
        print(invocation.config_text(), end="")
        return 0
    explainer = Explainer(installed())
    try:
        jobs = invocation.jobs()
        if (first := jobs[0][1]).config.job.watch:
            from launcher.cli.watch import refuse_what_cannot_be_watched

            refuse_what_cannot_be_watched(first)
        plans = [(o, Redactor(job.config), explainer.plan(job)) for o, job in jobs]
    except Shortage as shortage:
        raise command_line.with_ways_out(shortage, arguments) from None
    together = None if "--json" in invocation.switches else _one_request([job for _, job in jobs])
    for overrides, redact, plan in plans:
        if "--json" in invocation.switches:
            print(json.dumps(redact(plan.to_json())))  # a line for each job of a sweep
            continue
        if invocation.translated:
            print(
                redact.text(
                    f"The same as: launch {_words([*invocation.translated, *overrides])} -- ...\n"
                )
            )
        elif len(plans) > 1:
            print(redact.text(f"\n== {_words(overrides)}"))
        _print(dataclasses.replace(plan, request=None) if together else plan, redact)
    if together:
        for _, redact, _ in plans:
            together = redact.text(together)
        print(f"\nWhat backend={plans[0][2].backend} submits for the sweep:\n\n{together}")
    return 0


def _one_request(jobs: list[Job]) -> str | None:
    """That of a sweep whose jobs are all submitted at once."""
    names = {job.config.backend.name for job in jobs}
    backend = installed().backend(names.pop())
    if names or len(jobs) == 1 or not all(map(backend.queues, jobs)):
        return None
    numbered = [
        dataclasses.replace(job, run_id=f"{job.run_id}_{number}", run_dir=f"{job.run_dir}_{number}")
        for number, job in enumerate(jobs)
    ]
    return backend.render_request(numbered).text


def _words(overrides: list[Override]) -> str:
    return shlex.join(map(str, overrides))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _devices(rank: RankPlan) -> str:
    devices = ",".join(map(str, rank.devices)) or "-"
    return f"{devices} (CPUs {compress(rank.cpus)})" if rank.cpus else devices


def _print(plan: Plan, redact: Redactor) -> None:
    print(f"{_count(plan.world_size, 'rank')} on {_count(len(plan.hosts), 'node')}")
    if plan.roles:
        _print_roles(plan, redact)
    else:
        _print_ranks(plan, redact)
    if plan.request:
        print(f"\nWhat backend={plan.backend} submits:\n\n{redact.text(plan.request)}")
    print("\n" + "\n".join(plan.notes))


def _print_roles(plan: Plan, redact: Redactor) -> None:
    from launcher.present.tables import show

    def devices(part: Plan) -> str:
        first = (rank for rank in part.ranks if rank.node == 0)
        return ",".join(str(each) for rank in first for each in rank.devices) or "-"

    def ports(part: Plan) -> str:
        return " ".join(f"{name}={number}" for name, number in part.ports.items()) or "-"

    rows = [
        (name, part.world_size, ",".join(part.hosts), devices(part), ports(part))
        for name, part in plan.roles.items()
    ]
    show(("role", "ranks", "nodes", "devices", "ports"), rows)
    for name, part in plan.roles.items():
        if role_and_replica(name)[1] == 0:  # --json has the other replicas
            print(f"\n== {name}")
            _print_ranks(part, redact)
            for note in part.notes:
                print(note)


def _print_ranks(plan: Plan, redact: Redactor) -> None:
    from launcher.present.tables import show

    print(
        f"backend {plan.backend}, accelerator {plan.accelerator}, "
        f"framework {'+'.join(plan.frameworks) or 'none'}, store {plan.store}"
    )
    print(f"python: {plan.python or 'whichever the command itself starts'}")
    print(f"start:  {f'cold, because {plan.cold_because}' if plan.cold_because else 'warm'}")
    for statement in plan.preload:
        print(f"          {statement}")
    print(f"cwd:    {plan.cwd}\n")
    shown = plan.ranks if len(plan.ranks) <= _ROWS else (*plan.ranks[: _ROWS - 1], plan.ranks[-1])
    first = plan.ranks[0].env
    common = {k: v for k, v in first.items() if all(rank.env.get(k) == v for rank in plan.ranks)}

    def assignments(env: dict[str, str]) -> list[str]:
        return [f"{k}={shlex.quote(v)}" for k, v in redact(env).items() if k not in _PLUMBING]

    rows: list[tuple[object, ...]] = [
        (
            rank.rank,
            rank.node,
            rank.local_rank,
            _devices(rank),
            shlex.join(redact(rank.command)),
            " ".join(assignments({k: v for k, v in rank.env.items() if k not in common})),
        )
        for rank in shown
    ]
    if len(shown) < len(plan.ranks):
        rows.insert(
            -1, ("...", "", "", "", f"{len(plan.ranks) - len(shown)} more; --json has all", "")
        )
    show(("rank", "node", "local", "devices", "command", "its own variables"), rows)
    print("\nVariables of every rank:")
    print(
        "\n".join(f"  {line}" for line in assignments(common) + [f"unset {n}" for n in plan.unset])
    )
