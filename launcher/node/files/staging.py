"""Set a job up on a node that shares no disk with the client, and start it there."""

import dataclasses
import json
import os
import secrets
import shlex
import subprocess
from typing import IO

from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.events import Resumed
from launcher.model.job import Job
from launcher.model.program import AGENT_COMMAND
from launcher.model.protocol import Order
from launcher.node.files import code, settling
from launcher.node.files.leftovers import code_folder
from launcher.node.here import start_in_the_background
from launcher.registry import BROUGHT_PLUGINS, installed
from launcher.runs.directory import CONFIG, INFO, REPORT
from launcher.runs.earlier import adopt
from launcher.runs.files import write_file
from launcher.runs.start import Start


def stage(start: Start, order: Order, archive: IO[bytes]) -> Job:
    """Raises LaunchError if the job cannot run here."""
    run, job = start.run, records.load(Job, order.job)
    job = dataclasses.replace(job, run_dir=str(run.path), client_run_dir=job.run_dir)
    os.environ.update(order.environ)
    try:
        _write_files(start, order)
        if job.shipment and job.shipment.roots:
            job = dataclasses.replace(job, code_prefix=str(code_folder(run)), code={})
            _unpack(start, archive)
            os.makedirs(job.code_prefix + job.config.job.cwd, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot write {run.path}: {error.strerror}") from None
    if (start.path / "plugins").is_dir():
        os.environ[BROUGHT_PLUGINS] = str(start.path / "plugins")
    installed().check_has(job.plugins)
    return settling.settle(job, job.shipment) if job.shipment else job


def _write_files(start: Start, order: Order) -> None:
    run = start.run
    adopt(run)
    info = json.loads(order.files[INFO])
    info.pop("handle", None)
    # No other node shares this directory, and the token says so.
    info["token"] = run.info().get("token") or secrets.token_hex(8)
    if start.number and info.get("resumed") != run.info().get("resumed"):
        run.append_events(Resumed(time=info["resumed"][-1], run_id=info["id"]))
    run.withdraw(REPORT)
    run.write_info(info)
    run.write(CONFIG, order.files[CONFIG])
    for name in order.files.keys() - {INFO, CONFIG}:
        (run.own / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(run.own / name, order.files[name], private=True)


def _unpack(start: Start, archive: IO[bytes]) -> None:
    run = start.run
    # Earlier releases unpacked at the top, and a job may have saved its checkpoints in there.
    was_at_the_top = start.number > 0 and Start.all(run)[0].number == start.number
    earlier = run.path / "code" if was_at_the_top else None
    lines = code.unpack(archive, code_folder(run), earlier)
    with start.agent_log.open("a") as log:
        log.writelines(f"launch: {line}\n" for line in lines)


def leave_a_way_in(start: Start) -> None:
    """Write the script with which a client reaches this node again."""
    loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    words = ["env", *(f"{name}={value}" for name, value in loader.items()), *AGENT_COMMAND]
    write_file(start.way_in, os.fsencode(f"exec {shlex.join(words)} --relay\n"))


def start(job: Job) -> "subprocess.Popen[bytes]":
    return start_in_the_background(job, job.config.job.cwd if job.shipment else None)
