"""Settle what a config leaves open by looking at this machine, and refuse what cannot run."""

import contextlib
import dataclasses
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher import command, uv_run
from launcher.errors import LaunchError, suggest
from launcher.model import gangs, values
from launcher.model.job import Job, RoleFacts
from launcher.model.plan import Layout, Plan
from launcher.model.schema import ROLE_SECTIONS, Config, Program, StoreChoice
from launcher.model.shipment import Shipment
from launcher.planning import uv
from launcher.planning.plan import build_plan, ports_needed
from launcher.planning.survey import imagine, lacks_devices, survey
from launcher.registry import Registry

STAND_IN_ID = "RUN_ID"
STAND_IN_PORT = 29500
_RUNNER = re.compile(
    r"python[\d.]*|uvx?|poetry|pdm|hatch|pipenv|pixi|conda|(micro)?mamba|env|(ba|z|da)?sh|nice|"
    r"numactl|taskset|time|accelerate|deepspeed|torchrun|apptainer|singularity"
)
_IMPORT = re.compile(
    r"(?:^|;)[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import|import[ \t]+([\w., ]+))", re.M
)


def prepare(config: Config, registry: Registry, modules: frozenset[str] = frozenset()) -> Job:
    """A job without a run directory yet. Nothing is written or started. `modules` are those that
    the program is known to import, should it not exist yet."""
    backend = registry.backend(config.backend.name)
    code_limit = backend.code_limit(config)
    if not config.programs[0].command:
        raise LaunchError(
            "there is nothing to run. Put a command after `--`, as in `launch -- train.py`, or "
            "try `launch +recipe=hello`."
        )
    name = _name(config)
    config = config.with_programs(lambda each: _located(each, name, needs_cwd=code_limit != 0))
    config = dataclasses.replace(config, store=_store(config))
    roles = {
        name: RoleFacts(
            _frameworks(config.of_role(name), registry, modules, role.is_a_plain_server)
        )
        for name, role in config.roles.items()
    }
    frameworks = tuple(dict.fromkeys(name for each in roles.values() for name in each.frameworks))
    frameworks = frameworks if roles else _frameworks(config, registry, modules)
    run_id = config.run.id or STAND_IN_ID
    run_dir = _absolute(config.run.dir or os.path.join(config.run.root, STAND_IN_ID))
    job = Job(config, run_id, run_dir, frameworks, roles=roles)
    if code_limit is None:
        job = settle(job, registry, is_elsewhere=backend.remote)
    else:
        _check(job, registry)
        job = dataclasses.replace(job, shipment=ship(config, registry, modules))
    if config.accelerator.name == "auto":
        return job
    resource = registry.accelerator(config.accelerator.name).resource(config)
    return dataclasses.replace(job, resource=resource)


def ship(config: Config, registry: Registry, modules: frozenset[str] = frozenset()) -> Shipment:
    """Choose the code for a backend that sends it."""
    from launcher.shipping import code

    limit = registry.backend(config.backend.name).code_limit(config) or 0
    modules = modules.union(*map(imports, config.programs))
    return code.choose(config.programs[0], limit, modules, config.programs[1:])


def frameworks_have_changed(job: Job, registry: Registry) -> bool:
    """Whether its programs' imports are no longer those that it was prepared for."""
    for part in job.parts:
        is_a_server = part.role is not None and part.role.is_a_plain_server
        if part.frameworks != _frameworks(part.config, registry, frozenset(), is_a_server):
            return True
    return False


def _frameworks(
    config: Config, registry: Registry, modules: frozenset[str], joins_no_group: bool = False
) -> tuple[str, ...]:
    if config.framework.name != "auto":
        return (config.framework.name,)
    if joins_no_group:
        return ()
    modules |= imports(config.job)
    names = registry.providers["framework"]
    return tuple(name for name in names if registry.framework(name).detect(modules))


@contextlib.contextmanager
def about_role(name: str) -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        raise LaunchError(f"in the role {name}, {error}") from None


def _settle_roles(job: Job, registry: Registry, is_elsewhere: bool) -> Job:
    roles, facts = dict(job.config.roles), dict(job.roles)
    for name in job.config.roles_here or job.roles:
        with about_role(name):
            part = settle(job.of_role(name), registry, is_elsewhere)
        own = {section: getattr(part.config, section) for section in ROLE_SECTIONS}
        roles[name] = dataclasses.replace(roles[name], **own)
        facts[name] = RoleFacts(part.frameworks, part.shebang)
    program = _with_python(job.config.job, is_elsewhere)
    config = dataclasses.replace(job.config, job=program, roles=roles)
    job = dataclasses.replace(job, config=config, roles=facts)
    _check(job, registry)
    return job


def settle(job: Job, registry: Registry, is_elsewhere: bool = False) -> Job:
    """The part that depends on the ranks' Python. `is_elsewhere`: that may exist only where they
    run, in a container for instance."""
    if job.roles:
        return _settle_roles(job, registry, is_elsewhere)
    is_elsewhere |= bool(job.config.job.wrapper) and not job.code_prefix
    if not os.path.isdir(job.config.job.cwd):
        raise _no_such_cwd(job.config.job.cwd)
    program = _with_env_files(_with_python(job.config.job, is_elsewhere))
    config = dataclasses.replace(job.config, job=program)
    for name in job.frameworks:
        config = registry.framework(name).adapt(config)
    job = dataclasses.replace(job, config=config)
    _check(job, registry)
    environ = command.environment(config.job, os.environ)
    shebang = command.read_shebang(command.assemble(config.job)[0], config.job.cwd, environ)
    if config.job.warm_start == "true" and (reason := command.why_cold(config.job, shebang)):
        raise LaunchError(f"job.warm_start=true cannot be met: {reason}. Use job.warm_start=auto.")
    return dataclasses.replace(job, shebang=shebang)


def _check(job: Job, registry: Registry) -> None:
    config = job.config
    for _, of_those_nodes in job.kinds_of_node():
        registry.backend(config.backend.name).check(of_those_nodes.config)
    for provider in (
        registry.store(config.store.name),
        *map(registry.framework, () if job.roles else job.frameworks),
        *registry.listeners.values(),
    ):
        provider.check(config)
    if config.accelerator.name != "auto":
        registry.accelerator(config.accelerator.name).check(config)


def preview(job: Job, registry: Registry, to_run: bool = False) -> Plan:
    """The first attempt's plan, with stand-ins for what is chosen when the job starts. Unless it
    is `to_run`, `accelerator.count` stands in for devices that are not here."""
    config = job.config
    backend = registry.backend(config.backend.name)
    if backend.remote or (not to_run and lacks_devices(config, registry, os.environ)):
        node, notes = imagine(config, registry, {} if backend.remote else os.environ)
        notes.append("The devices are assumed; each node looks for its own when the job starts.")
    else:
        node, notes = survey(config, registry, os.environ)
    host, port = "127.0.0.1", STAND_IN_PORT
    count = config.topology.max_nodes
    if config.store.endpoint and "/" not in config.store.endpoint:
        host, port = values.endpoint(config.store.endpoint)
    elif count > 1:
        host = "node0"
    ports, free = {}, STAND_IN_PORT + 1
    for key, needed in ports_needed(job, node, registry).items():
        ports[key], free = tuple(range(free, free + needed)), free + needed
    node = dataclasses.replace(node, id="NODE_ID", ports=ports, interface="lo")
    nodes = tuple(
        dataclasses.replace(node, host=f"node{i}", address=f"node{i}", interface="")
        for i in range(count)
    )
    layout = Layout(job.run_id, 0, nodes if count > 1 else (node,), host, port)
    layout = dataclasses.replace(layout, store_ports=gangs.store_ports(config, node))
    notes.append("The run's id, free ports and other nodes' names are filled in when it starts.")
    planned = job
    if job.shipment:
        notes.append("Each node chooses its own Python, and decides what to preload.")
        planned = dataclasses.replace(job, config=config.with_programs(_with_some_python))
    environ = {} if job.shipment else os.environ
    plan = (_plan_of_roles if job.roles else build_plan)(planned, layout, registry, environ)
    return dataclasses.replace(plan, request=backend.render_request([job]).text, notes=tuple(notes))


def _with_some_python(program: Program) -> Program:
    return dataclasses.replace(program, python=program.python or "python3")


def _plan_of_roles(job: Job, whole: Layout, registry: Registry, environ: Mapping[str, str]) -> Plan:
    plans = {}
    for gang in gangs.gangs_of(job.config):
        layout = gangs.layout_of(job.config, whole, gang, whole.attempt)
        with about_role(gang.role):
            plans[gang.name] = build_plan(job.of_role(gang.role), layout, registry, environ)
    ranks = tuple(rank for plan in plans.values() for rank in plan.ranks)
    return Plan(
        len(ranks),
        ranks,
        whole.run_id,
        hosts=tuple(node.host for node in whole.nodes),
        backend=job.config.backend.name,
        accelerator=whole.nodes[0].accelerator,
        frameworks=job.frameworks,
        store=job.config.store.name,
        cwd=job.config.job.cwd,
        roles=plans,
    )


def check_runnable(job: Job, registry: Registry) -> None:
    """What `launch plan` can do without, and a run cannot."""
    config = job.config
    remote = registry.backend(config.backend.name).remote
    if config.topology.all_nodes > 1 and not (config.store.endpoint or remote):
        topology = config.topology
        asked = f"spares={topology.spares}" if topology.spares else f"nodes={topology.nodes}"
        raise LaunchError(
            f"topology.{asked} needs a place to meet. Run this on each node "
            "with store.endpoint=HOST:PORT, or add a backend: slurm, ssh or kubernetes."
        )
    if not job.shipment or job.shipment.roots:
        check_programs(job, is_here=not remote)
    # One node's plan shows up everything that a plugin would refuse.
    if remote or config.topology.all_nodes == 1:
        preview(job, registry, to_run=True)
    else:
        survey(config, registry, os.environ)


def check_programs(job: Job, is_here: bool) -> None:
    for name in job.config.roles_here or job.roles:
        with about_role(name):
            _check_program(job.config.roles[name].job, is_here)
    if not job.roles:
        _check_program(job.config.job, is_here)


def _check_program(program: Program, is_here: bool) -> None:
    words = command.assemble(program)
    python = command.as_python(words, str(program.python))
    # A whole path may be one in an image, or on another machine.
    if (
        python
        and not python.is_module
        and not program.wrapper
        and (program.python or not os.path.isabs(python.target))
    ):
        _check_file(python.target, program.cwd)
    first = [*program.wrapper, *words][0]
    environ = command.environment(program, os.environ)
    if is_here and "\0" not in first and not command.which(first, program.cwd, environ):
        if os.path.exists(os.path.join(program.cwd, first)):
            fix = f"chmod +x {first}" if "/" in first else f"write ./{first}"
            raise LaunchError(f"{first} cannot be executed as it is: {fix}.")
        if "/" in first:
            _check_file(first, program.cwd)
        raise LaunchError(f"there is no program {first} on PATH. Check its name, or give its path.")


def _check_file(name: str, cwd: str) -> None:
    path = Path(cwd, name)
    if "\0" not in name and not os.path.exists(path):
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        hint = suggest(path.name, beside, f"Paths start from {cwd} (job.cwd).")
        raise LaunchError(f"there is no file {name}. {hint}")


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _no_such_cwd(cwd: str) -> LaunchError:
    return LaunchError(f"job.cwd is {cwd}, which is not a folder. Create it, or name another.")


def _name(config: Config) -> str:
    if config.job.name:
        return config.job.name
    if config.roles:
        return next(name for name, role in config.roles.items() if not role.service)
    return values.PLACEHOLDER.sub("", _program_name(config.job.command))


def _located(program: Program, name: str, needs_cwd: bool) -> Program:
    cwd = _absolute(program.cwd) if needs_cwd or program.cwd[:1] != "~" else program.cwd
    if needs_cwd and not os.path.isdir(cwd):
        raise _no_such_cwd(cwd)
    return dataclasses.replace(program, name=name, cwd=cwd)


def _program_name(words: list[str]) -> str:
    """That of the script or the module, behind whatever runs it."""
    if not (words[0].startswith("-") or _RUNNER.fullmatch(Path(words[0]).name)):
        return Path(words[0]).stem
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-c":
            break
        if word == "-m" and following:
            return following
        if word.endswith((".py", ".sh", ".pyz")):
            return Path(word).stem
    if words[1:2] == ["run"] and words[2:] and not words[2].startswith("-"):
        return Path(words[2]).stem
    return Path(words[0]).stem


def _with_env_files(program: Program) -> Program:
    run = uv_run.parse(program.command)
    if run is None:
        return program
    found = uv.hidden_by_ours(run, program.cwd, command.environment(program, os.environ))
    return dataclasses.replace(program, env={**found, **program.env})


def _with_python(program: Program, is_elsewhere: bool) -> Program:
    asked = program.python or os.environ.get("PYTHON_EXEC")
    # Symlinks stay as they are: a venv's python is one, and resolving it would leave the venv.
    python = asked or sys.executable
    if os.path.isdir(python):
        python = os.path.join(python, "bin", "python")
    found = shutil.which(os.path.expanduser(python)) if asked else python
    if not found and not is_elsewhere:
        source = "job.python" if program.python else "PYTHON_EXEC"
        raise LaunchError(f"{source} is {asked}, which is not a program. Give a Python's path.")
    python, words = os.path.abspath(found) if found else python, list(program.command)
    if program.python and words and command.is_python(words[0]) and "/" not in words[0]:
        words[0] = python
    return dataclasses.replace(program, command=words, python=python)


def _store(config: Config) -> StoreChoice:
    endpoint = config.store.endpoint
    if endpoint == "env://":
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if not os.environ.get(name):
                raise LaunchError(f"store.endpoint=env:// needs {name}, which is not set. Set it.")
        host, port = os.environ["MASTER_ADDR"].strip("[]"), os.environ["MASTER_PORT"]
        try:
            endpoint = values.meeting_point(f"[{host}]:{port}")
        except ValueError as error:
            raise LaunchError(f"MASTER_PORT is {port}. {error}") from None
    elif endpoint and "/" in endpoint:
        endpoint = _absolute(endpoint)
        if not os.path.isdir(os.path.dirname(endpoint)):
            raise LaunchError(f"the folder for store.endpoint={endpoint} is missing. Create it.")
    many = config.topology.all_nodes > 1
    if many and endpoint and "/" not in endpoint and endpoint.endswith(":0"):
        raise LaunchError("nodes cannot find each other on port 0. Give store.endpoint a port.")
    return dataclasses.replace(config.store, endpoint=endpoint)


def imports(program: Program) -> frozenset[str]:
    """Top-level modules that the program names, also through the user's own modules."""
    return own_files(program)[0]


def own_files(program: Program) -> tuple[frozenset[str], set[Path]]:
    """Those modules, and the user's files that were read to find them."""
    cwd = Path(program.cwd)
    todo = [cwd / word for word in program.command if word.endswith(".py") and "\0" not in word]
    roots = [cwd, *(path.parent for path in todo)]
    modules: set[str] = set()

    def reach(module: str, beside: Path) -> None:
        modules.add(module.partition(".")[0])
        for root in [beside] if module.startswith(".") else roots:
            base = root.joinpath(*module.split("."))
            todo.extend([Path(f"{base}.py"), base / "__init__.py", base / "__main__.py"])

    if "-m" in program.command[:-1]:
        reach(program.command[program.command.index("-m") + 1], cwd)
    seen: set[Path] = set()
    while todo and len(seen) < 200:
        path = todo.pop()
        if path not in seen and os.path.isfile(path) and os.access(path, os.R_OK):
            seen.add(path)
            for source, names in _IMPORT.findall(path.read_text(errors="replace")):
                for name in filter(str.strip, [source, *names.split(",")]):
                    reach(name.split()[0], path.parent)
    return frozenset(modules), seen
