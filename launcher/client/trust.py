"""What a backend needs to find a job again, and the proof that we stored it ourselves.

A handle holds commands, and a run directory may have come from anyone. So each start is sealed with
a key that only this user has, and a handle without that seal is never given to a backend.
"""

import contextlib
import hmac
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.model import records
from launcher.runs.files import read_json, write_file, write_json
from launcher.runs.start import Start

_FILE = "submitted.json"


@dataclass(frozen=True)
class Submitted:
    backend: str = ""
    is_remote: bool = False
    handle: dict[str, Any] | None = None
    """None until the backend may have been asked for anything."""


def key_file() -> Path:
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(folder, "launch", "key")


def _seal(content: dict[str, Any], key: bytes) -> str:
    return hmac.new(key, json.dumps(content, sort_keys=True).encode(), "sha256").hexdigest()


def store(start: Start, submitted: Submitted) -> bool:
    """Returns False if it could not be sealed, because this user has nowhere to keep a key."""
    content, seal, path = records.dump(submitted), "", key_file()
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, secrets.token_hex(32).encode(), private=True, keep=True)
        seal = _seal(content, path.read_bytes())
    write_json(
        start.path / _FILE, {"content": content, "seal": seal}, private=bool(submitted.handle)
    )
    return bool(seal)


def load(start: Start) -> tuple[Submitted, bool]:
    """Also whether it has our seal. If not, its handle must not be used."""
    with contextlib.suppress(LaunchError, KeyError, TypeError):
        if stored := read_json(start.path / _FILE):
            submitted = records.load(Submitted, stored["content"])
            with contextlib.suppress(OSError):
                ours = _seal(stored["content"], key_file().read_bytes())
                return submitted, hmac.compare_digest(ours, stored["seal"])
            return submitted, False
    return Submitted(is_remote="handle" in start.run.info()), False


def check_may_run(start: Start, name: str, is_trusted: bool) -> None:
    """Call this before running the config that is stored there."""
    if not (is_trusted or load(start)[1]):
        raise LaunchError(
            f"nothing shows that you started {name} on this machine, and resuming it runs the "
            f"commands in its config. Read that, and then run `launch resume --trust {name}`."
        )


def accept(start: Start) -> None:
    """The user vouches for a start that has no seal of ours."""
    if (start.path / _FILE).exists() and not store(start, load(start)[0]):
        raise LaunchError(f"cannot write {key_file()}. Set XDG_STATE_HOME to a folder of yours.")
