"""Set a job up on a node that shares no disk with the client, and start it there."""

import dataclasses
import json
import os
import secrets
import shlex
import subprocess
import sys
import tarfile
from typing import IO

from launcher import shipping
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.job import Job, Shipment
from launcher.model.program import AGENT_COMMAND
from launcher.model.schema import Program
from launcher.node.here import start_in_the_background
from launcher.node.ranks import tree
from launcher.planning import prepare
from launcher.planning.survey import survey
from launcher.registry import installed
from launcher.runs.directory import RunDir, write_file
from launcher.shipping.agent import shipped_copy
from launcher.shipping.order import Order, as_bytes
from launcher.worker import relocation


def stage(run: RunDir, order: Order, code: IO[bytes]) -> Job:
    """Raises LaunchError if the job cannot run here."""
    job = records.load(Job, order.job)
    job = dataclasses.replace(job, run_dir=str(run.path), client_run_dir=job.run_dir)
    try:
        _write_files(run, order)
        if job.shipment and job.shipment.roots:
            job = dataclasses.replace(job, code_prefix=str(run.path / "code"), code={})
            os.makedirs(job.code_prefix + job.config.job.cwd, exist_ok=True)
            with tarfile.open(fileobj=code) as tar:
                tar.extraction_filter = lambda member, path: member
                tar.extractall(job.code_prefix)
    except OSError as error:
        raise LaunchError(f"cannot write {run.path}: {error.strerror}") from None
    return _settle(job, job.shipment) if job.shipment else job


def _write_files(run: RunDir, order: Order) -> None:
    run.requests.mkdir(parents=True, exist_ok=True)
    run.reopen()  # an earlier life of this node may have left it
    for name, text in order.files.items():
        data = as_bytes(text)
        if name == "run.json":
            info = json.loads(data) | {"token": secrets.token_hex(8)}  # no other node shares it
            info.pop("handle", None)
            data = json.dumps(info).encode()
        (run.path / name).parent.mkdir(exist_ok=True)
        write_file(run.path / name, data, private=name.startswith("call/"))
    run.note_resumption()


def _settle(job: Job, shipment: Shipment) -> Job:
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


def leave_a_way_in(run: RunDir) -> None:
    """Write the script with which a client reaches this node again."""
    loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    words = ["env", *(f"{name}={value}" for name, value in loader.items()), *AGENT_COMMAND]
    write_file(run.path / shipping.RELAY_FILE, os.fsencode(f"exec {shlex.join(words)} --relay\n"))


def start(run: RunDir, job: Job) -> "subprocess.Popen[bytes]":
    guard = start_in_the_background(job, job.config.job.cwd if job.shipment else None)
    leave_a_way_in(run)
    return guard
