"""What a backend needs to find a job again, and the proof that we stored it ourselves.

A handle holds commands, and a run directory may have come from anyone. So each start is sealed with
a key that only this user has, and a handle without that seal is never given to a backend.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.model import records
from launcher.runs import catalog
from launcher.runs.directory import CONFIG, RunDir
from launcher.runs.files import read_json, write_file, write_json
from launcher.runs.start import Start


@dataclass(frozen=True)
class Submitted:
    backend: str = ""
    is_remote: bool = False
    handle: dict[str, Any] | None = None
    """None until the backend may have been asked for anything."""
    configs: str = ""
    """A digest of those that resuming would run."""


def key_file() -> Path:
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(folder, "launch", "key")


def _seal(start: Start, content: dict[str, Any], key: bytes) -> str:
    """It fits one start of one run, so it is of no use in a directory that someone else made."""
    sealed = [start.run.info().get("token"), start.number, content]
    return hmac.new(key, json.dumps(sealed, sort_keys=True).encode(), "sha256").hexdigest()


def _digest_of_configs(start: Start) -> str:
    run, digest = start.run, hashlib.sha256()
    is_a_sweep = catalog.is_a_sweep(run.path)
    for path in sorted(run.path.glob("trial_*.yaml")) if is_a_sweep else [run.own / CONFIG]:
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def store(start: Start, submitted: Submitted) -> bool:
    """Returns False if it could not be sealed, because this user has nowhere to keep a key."""
    submitted = dataclasses.replace(submitted, configs=_digest_of_configs(start))
    content, seal, path = records.dump(submitted), "", key_file()
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, secrets.token_hex(32).encode(), private=True, keep=True)
        seal = _seal(start, content, path.read_bytes())
    write_json(
        start.submitted_file, {"content": content, "seal": seal}, private=bool(submitted.handle)
    )
    return bool(seal)


def load(start: Start) -> tuple[Submitted, bool]:
    """Also whether it has our seal. If not, its handle must not be used."""
    with contextlib.suppress(LaunchError, KeyError, TypeError):
        if stored := read_json(start.submitted_file):
            submitted = records.load(Submitted, stored["content"])
            with contextlib.suppress(OSError, LaunchError):
                ours = _seal(start, stored["content"], key_file().read_bytes())
                return submitted, hmac.compare_digest(ours, stored["seal"])
            return submitted, False
    return Submitted(is_remote="handle" in start.run.info()), False


def has_started(run: RunDir) -> bool:
    """Whether this user has, on a machine with the same key."""
    return catalog.is_a_run(run.path) and load(Start.latest(run))[1]


def check_may_run(start: Start, name: str, is_trusted: bool) -> None:
    """Call this before running the config that is stored there."""
    submitted, is_ours = load(start)
    if not (is_trusted or (is_ours and submitted.configs == _digest_of_configs(start))):
        raise LaunchError(
            f"nothing shows that you started {name} on this machine, and resuming it runs the "
            f"commands in its config. Read that, and then run `launch resume --trust {name}`."
        )


def accept(start: Start) -> None:
    """The user vouches for a start that has no seal of ours."""
    if start.submitted_file.exists() and not store(start, load(start)[0]):
        raise LaunchError(f"cannot write {key_file()}. Set XDG_STATE_HOME to a folder of yours.")
