"""Make a job's run directory."""

import dataclasses
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.client import resume
from launcher.client.stored import for_a_rerun
from launcher.errors import LaunchError
from launcher.hookspecs import Backend
from launcher.model import records
from launcher.model.job import Job
from launcher.model.program import RECORD
from launcher.runs import catalog, code
from launcher.runs.directory import RunDir, write_file, write_json
from launcher.runs.redact import Redactor
from launcher.shipping import CODE_FILE

_RESERVE = 256 * 1024
_IGNORE_ALL = b"# Written by launch.\n*\n"


def check_free(job: Job) -> None:
    config = job.config
    if config.job.snapshot and not job.shipment:
        code.checkout(config.job)
    if config.run.dir is None or config.run.reopen:
        return
    run = RunDir(job.run_dir)
    # The nodes of one job may share a directory, so for them only a finished run is in the way.
    shared = config.topology.all_nodes > 1 and config.store.endpoint
    if shared and run.left_early.exists():
        return  # a node that has left may come back
    if os.path.exists(run.path / ("report.json" if shared else "run.json")):
        raise LaunchError(
            f"{config.run.dir} holds another run. Name a new run.dir, or leave it out to get one. "
            f"`launch resume {config.run.dir}` goes on with that run."
        )


def fresh_name(name: str) -> str:
    stem = re.sub(r"[^\w.-]+", "_", name).strip("._-")[:40] or "job"
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def make_ignored_by_git(folder: Path) -> None:
    """The folder above it ignores itself too, unless it has anything else of the user's."""
    root = folder.parent
    root.mkdir(parents=True, exist_ok=True)
    if (root / ".gitignore").exists():
        is_ours = (root / ".gitignore").read_bytes() == _IGNORE_ALL
    else:
        is_ours = all(map(catalog.is_ours, root.iterdir()))
    folder.mkdir()
    write_file((root if is_ours else folder) / ".gitignore", _IGNORE_ALL, keep=True)


def create(job: Job, backend: Backend, files: Mapping[str, bytes]) -> Job:
    """Returns the job with its directory, id and secret. `files` go into its `call` folder."""
    config, remote = job.config, backend.remote
    fresh = fresh_name(config.job.name or "")
    run = RunDir(job.run_dir if config.run.dir else Path(job.run_dir).with_name(fresh))
    try:
        if config.run.dir:
            run.requests.mkdir(parents=True, exist_ok=True)
        else:
            make_ignored_by_git(run.path)
            run.requests.mkdir()
        (run.path / RECORD / f"start-{job.resumed}").mkdir(parents=True, exist_ok=True)
        state = code.state(config.job, with_changes=remote)
        facts = {
            "name": config.job.name,
            "backend": config.backend.name,
            "code": state,
            "queues": backend.queues(job),
            "log_limit": config.logs.max_size,
            "overrides": Redactor(config)(list(job.overrides)),
        }
        if job.resumed:
            resume.reopen(run, facts, for_a_rerun(job))
        elif run.left_early.exists() or config.run.reopen:
            run.reopen()
        info: dict[str, Any] = {
            "id": config.run.id or fresh,
            "token": secrets.token_hex(8),  # tells nodes whether they share this directory
            "created": time.time(),
            **({"sweep": os.path.relpath(job.sweep, run.path)} if job.sweep else {}),
        }
        write_json(run.path / "run.json", info | facts, keep=True)
        write_file(run.path / "config.yaml", for_a_rerun(job).encode(), keep=True)
        write_file(run.reserve, os.urandom(_RESERVE))
        if job.shipment:
            from launcher.shipping.code import archive

            write_file(run.path / CODE_FILE, archive(job.shipment), private=True)
        elif config.job.snapshot:
            config = dataclasses.replace(config, job=code.snapshot(config.job, run.path))
        secret = os.environ.get("LAUNCH_SECRET") or (secrets.token_hex(32) if remote else "")
        info = run.info()
        job = dataclasses.replace(job, config=config, run_id=info["id"], run_dir=str(run.path))
        job = dataclasses.replace(job, secret=secret, code=state, token=info.get("token", ""))
        for name, data in files.items():
            (run.path / "call").mkdir(exist_ok=True)
            write_file(run.path / "call" / name, data, private=True)
    except OSError as error:
        raise LaunchError(
            f"cannot write the run directory {run.path}: {error.strerror}. Set run.root or "
            "run.dir to a place that can be written."
        ) from None
    return job


def store_for_nodes(job: Job) -> None:
    write_json(RunDir(job.run_dir).job_file, records.dump(job), private=True)
