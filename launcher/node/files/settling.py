"""Turn a job, as the client sees it, into one that runs this node's Python and copy of the code."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.program import ROLES_HERE
from launcher.model.schema import Program
from launcher.model.shipment import Distribution, Shipment
from launcher.node.ranks import tree
from launcher.planning import prepare
from launcher.planning.survey import survey
from launcher.registry import installed
from launcher.shipping import paths
from launcher.shipping.agent import shipped_copy
from launcher.worker import relocation


def settle(job: Job, shipment: Shipment) -> Job:
    """Do here what the client does for a job on its own machine."""
    registry = installed()
    config = job.config.with_programs(functools.partial(_as_here, job, shipment))
    if roles_here := os.environ.pop(ROLES_HERE, ""):
        config = config.on_nodes_of(tuple(roles_here.split()))
    job = dataclasses.replace(job, config=config)
    try:
        job = prepare.settle(job, registry)
        prepare.check_programs(job, is_here=True)
    except LaunchError as error:
        raise LaunchError(str(error).replace(job.code_prefix, "")) from None
    node, _ = survey(job.config, registry, os.environ)
    tree.check_room(node.processes)
    return job


def _as_here(job: Job, shipment: Shipment, program: Program) -> Program:
    """With this node's Python, and its copy of each path that was sent whole."""
    prefix = job.code_prefix
    copies = {each.written: prefix + each.sent_as for each in shipment.named if each.sent_as}
    program = paths.changed(program, lambda text, is_for_code: copies.get(text))
    command, env = list(program.command), dict(program.env)
    # We run in the job's Python. A role may have another.
    python = sys.executable if program.python == job.config.job.python else program.python
    if command[:1] == [shipment.python]:
        command[0] = sys.executable
    if shipment.roots:
        env[relocation.VARIABLE] = _where_imports_lead(job, shipment)
    if copy := shipped_copy():  # so that ranks can import `launcher`, as they can on the client
        earlier = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [earlier, str(copy / "lib")]))
    cwd = os.path.expanduser(prefix + program.cwd)
    return dataclasses.replace(program, command=command, env=env, python=python, cwd=cwd)


def _where_imports_lead(job: Job, shipment: Shipment) -> str:
    prefix, imports = job.code_prefix, shipment.imports
    folders = [prefix + folder for folder in imports.folders]
    if imports.distributions:
        folders.append(_write_metadata(Path(job.own_dir, "installed"), imports.distributions))
    return relocation.setting(
        copies={root: prefix + root for root in shipment.roots},
        packages={each.name: prefix + each.path for each in imports.packages},
        likely={each.name: prefix + each.path for each in imports.likely},
        folders=folders,
    )


def _write_metadata(top: Path, distributions: Sequence[Distribution]) -> str:
    """Many a package asks `importlib.metadata` for its own version when it is imported."""
    for each in distributions:
        folder = top / f"{re.sub(r'[^A-Za-z0-9]+', '_', each.name)}-0.dist-info"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {each.name}\nVersion: {each.version}\n")
        (folder / "entry_points.txt").write_text(each.entry_points)
    return str(top)
