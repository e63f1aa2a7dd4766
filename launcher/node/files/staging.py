"""Set a job up on a node that shares no disk with the client, and start it there."""

import dataclasses
import hashlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import IO

from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.events import Resumed
from launcher.model.job import Job
from launcher.model.program import AGENT_COMMAND, RECORD
from launcher.model.protocol import Order
from launcher.node.files import code, earlier, settling
from launcher.node.files.workspace import Workspace
from launcher.node.here import start_in_the_background
from launcher.registry import BROUGHT_PLUGINS, installed
from launcher.runs.directory import CONFIG, INFO, REPORT
from launcher.runs.earlier import adopt
from launcher.runs.files import write_file
from launcher.runs.lock import locked
from launcher.runs.start import Start


def stage(start: Start, order: Order, archive: IO[bytes]) -> Job:
    """Raises LaunchError if the job cannot run here."""
    run, job = start.run, records.load(Job, order.job)
    workspace = Workspace(run)
    job = dataclasses.replace(
        job, run_dir=str(run.path), client_run_dir=job.run_dir, files_dir=str(workspace.files)
    )
    os.environ.update(order.environ)
    try:
        workspace.make(_project(job))
        _write_files(start, order, workspace)
        if job.shipment and job.shipment.roots:
            job = dataclasses.replace(job, code_prefix=str(workspace.code), code={})
        with locked(workspace.stash):
            _set_up_once(start, job, workspace, archive)
    except OSError as error:
        raise LaunchError(f"cannot write {run.path}: {error.strerror}") from None
    if (start.path / "plugins").is_dir():
        os.environ[BROUGHT_PLUGINS] = str(start.path / "plugins")
    installed().check_has(job.plugins)
    return settling.settle(job, job.shipment) if job.shipment else job


def _project(job: Job) -> str:
    """The folder that was sent and has the working directory in it, or else that itself."""
    cwd, roots = job.config.job.cwd, job.shipment.roots if job.shipment else ()
    return next((root for root in roots if Path(cwd).is_relative_to(root)), cwd)


def _write_files(start: Start, order: Order, workspace: Workspace) -> None:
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
        # The command of a function's job names its files by $LAUNCH_RUN_DIR.
        path = (workspace.files / RECORD if name.startswith("call/") else run.own) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, order.files[name], private=True)


def _set_up_once(start: Start, job: Job, workspace: Workspace, archive: IO[bytes]) -> None:
    """Another node may share the workspace, and its ranks may be running there already."""
    mark, submission = workspace.top / "set-up", _digest_of_the_submission(start, job)
    if mark.exists() and mark.read_text() == submission:
        return
    old_code = earlier.take_over(workspace, job.earlier_folders) if job.resumed else None
    if job.code_prefix:
        lines = code.unpack(archive, workspace.code, old_code)
        for program in (job.config.job, *job.config.programs):
            os.makedirs(job.code_prefix + program.cwd, exist_ok=True)
        archive.seek(0)
        with workspace.archive.open("wb") as kept:
            shutil.copyfileobj(archive, kept)
        earlier.set_replaced_code_aside(workspace)
        with start.agent_log.open("a") as log:
            log.writelines(f"launch: {line}\n" for line in lines)
    write_file(mark, submission.encode())


def _digest_of_the_submission(start: Start, job: Job) -> str:
    return hashlib.sha256(ascii((job.secret, start.run.info().get("resumed"))).encode()).hexdigest()


def leave_a_way_in(start: Start) -> None:
    """Write the script with which a client reaches this node again."""
    loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    words = ["env", *(f"{name}={value}" for name, value in loader.items()), *AGENT_COMMAND]
    write_file(start.way_in, os.fsencode(f"exec {shlex.join(words)} --relay\n"))


def start(job: Job) -> "subprocess.Popen[bytes]":
    return start_in_the_background(job, job.config.job.cwd if job.shipment else None)
