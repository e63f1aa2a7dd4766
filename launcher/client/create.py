"""Make a job's run directory."""

import dataclasses
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.config.interpolate import escape
from launcher.errors import LaunchError
from launcher.hookspecs import Backend
from launcher.model import records
from launcher.model.job import Job
from launcher.model.schema import GROUPS, Config
from launcher.runs import code
from launcher.runs.directory import RunDir, write_file, write_json
from launcher.runs.redact import REDACTED, Redactor
from launcher.shipping import CODE_FILE

_RESERVE = 256 * 1024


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
            f"{config.run.dir} holds another run. Name a new run.dir, or leave it out to get one."
        )


def create(job: Job, backend: Backend, files: Mapping[str, bytes]) -> Job:
    """Returns the job with its directory, id and secret. `files` go into its `call` folder."""
    config, remote = job.config, backend.remote
    stem = re.sub(r"[^\w.-]+", "_", config.job.name or "").strip("._-")[:40] or "job"
    fresh = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    run = RunDir(job.run_dir if config.run.dir else Path(job.run_dir).with_name(fresh))
    try:
        run.requests.mkdir(parents=True, exist_ok=True)
        if run.left_early.exists() or config.run.reopen:
            run.reopen()
        state = code.state(config.job, with_changes=remote)
        info = {
            "id": config.run.id or fresh,
            "token": secrets.token_hex(8),  # tells nodes whether they share this directory
            "name": config.job.name,
            "created": time.time(),
            "backend": config.backend.name,
            "code": state,
            "queues": backend.queues(job),
            "log_limit": config.logs.max_size,
        }
        write_json(run.path / "run.json", info, keep=True)
        write_file(run.path / "config.yaml", as_yaml(config).encode(), keep=True)
        write_file(run.reserve, os.urandom(_RESERVE))
        if job.shipment:
            from launcher.shipping.code import archive

            write_file(run.path / CODE_FILE, archive(job.shipment), private=True)
        elif config.job.snapshot:
            config = dataclasses.replace(config, job=code.snapshot(config.job, run.path))
        secret = os.environ.get("LAUNCH_SECRET") or (secrets.token_hex(32) if remote else "")
        job = dataclasses.replace(
            job, config=config, run_id=run.info()["id"], run_dir=str(run.path)
        )
        job = dataclasses.replace(job, secret=secret, code=state)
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


def as_yaml(config: Config) -> str:
    """A job file that gives this config again. Secrets are read from the environment then."""
    tree = records.dump(config)
    for group in GROUPS:
        tree[group] |= tree[group].pop("extra")
    tree |= tree.pop("listeners")
    tree["run"] |= {"dir": None, "reopen": False}
    redact = Redactor(config)

    def written(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: written(item) for key, item in value.items()}
        if isinstance(value, list):
            return [written(item) for item in value]
        if not isinstance(value, str):
            return value
        return redact.text(redact.pattern.sub(lookup, escape(value)))

    def lookup(secret: re.Match[str]) -> str:
        name = redact.names[secret[0]]
        return f"${{oc.env:{name}}}" if name.isupper() else REDACTED

    prefix, env = config.logs.prefix, tree["job"]["env"]
    tree = written(tree)
    tree["logs"]["prefix"] = prefix
    for name, value in env.items():
        if (name, value) in redact.short or (value in redact.names and name.isupper()):
            tree["job"]["env"][name] = f"${{oc.env:{redact.names.get(value, name)}}}"
    return "# format: 1\n" + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
