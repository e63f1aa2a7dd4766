"""Turn a job, as the client sees it, into one that runs this node's Python and copy of the code."""

import dataclasses
import json
import os
import sys

from launcher.errors import LaunchError
from launcher.model.job import Job
from launcher.model.schema import Program
from launcher.model.shipment import Shipment
from launcher.node.ranks import tree
from launcher.planning import prepare
from launcher.planning.survey import survey
from launcher.registry import installed
from launcher.shipping.agent import shipped_copy
from launcher.worker import relocation


def settle(job: Job, shipment: Shipment) -> Job:
    """Do here what the client does for a job on its own machine."""
    registry, program = installed(), _as_here(job.config.job, shipment, job.code_prefix)
    job = dataclasses.replace(job, config=dataclasses.replace(job.config, job=program))
    try:
        job = prepare.settle(job, registry)
        prepare.check_program(job.config.job, is_here=True)
    except LaunchError as error:
        raise LaunchError(str(error).replace(job.code_prefix, "")) from None
    node, _ = survey(job.config, registry, os.environ)
    tree.check_room(node.processes)
    return job


def _as_here(program: Program, shipment: Shipment, prefix: str) -> Program:
    """With this node's Python, and its copy of each path that was sent."""

    def moved(word: str) -> str:
        flag, equals, path = word.partition("=") if word.startswith("-") else ("", "", word)
        is_sent = any(f"{path}/".startswith(f"{root}/") for root in shipment.roots)
        is_there = is_sent and "\0" not in path and os.path.lexists(prefix + path)
        return f"{flag}{equals}{prefix}{path}" if is_there else word

    command = [moved(word) for word in program.command]
    if program.command[0] == shipment.python:
        command[0] = sys.executable
    args = {k: moved(v) if isinstance(v, str) else v for k, v in program.args.items()}
    env = {
        k: v and os.pathsep.join(map(moved, v.split(os.pathsep))) for k, v in program.env.items()
    }
    if shipment.roots:  # a node may have an editable install of another checkout at that path
        env[relocation.VARIABLE] = json.dumps({root: prefix + root for root in shipment.roots})
    if copy := shipped_copy():  # so that ranks can import `launcher`, as they can on the client
        earlier = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [earlier, str(copy / "lib")]))
    return dataclasses.replace(
        program,
        command=command,
        args=args,
        env=env,
        python=sys.executable,
        cwd=os.path.expanduser(prefix + program.cwd),
    )
