"""Ask a Python what it has installed, and remember the answer until its files change."""

import contextlib
import glob
import hashlib
import importlib.util
import json
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.worker.debug import swallow

_SCRIPT = str(Path(__file__).parent / "worker" / "inventory.py")
_PATIENCE = 120  # a first start from a shared disk can be very slow
_SHAPES_THE_PATH = ("PYTHON", "HOME")

Stamps = dict[str, list[int] | None]


@dataclass(frozen=True)
class Installed:
    prefix: str
    version: str | None


def stamps(paths: Iterable[str]) -> Stamps:
    """Something for each file that changes when it is written, replaced, made or removed."""
    found: Stamps = {}
    for path in paths:
        try:
            status = os.stat(path)
            found[path] = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            found[path] = None
    return found


def drop_bytecode(source: Path) -> None:
    """Python trusts it by its source's size and second, which an edit may not change."""
    elsewhere = Path(importlib.util.cache_from_source(str(source))).parent
    for cache in {source.with_name("__pycache__"), elsewhere}:
        for compiled in cache.glob(f"{glob.escape(source.stem)}.*.pyc"):
            with swallow(OSError):
                compiled.unlink()


def is_program(path: str) -> bool:
    """Whether this is a compiled program, and not a script that picks one as pyenv's shims do."""
    with swallow(OSError), open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


def last_json(output: bytes) -> dict[str, Any] | None:
    """What a Python answered, after whatever its start-up files printed."""
    with swallow(ValueError):
        answer = json.loads(output.rstrip().rpartition(b"\n")[2])
        return answer if isinstance(answer, dict) else None
    return None


def output_of(command: Sequence[str], environ: Mapping[str, str], cwd: str) -> bytes:
    """Empty if the command cannot be run, or does not end."""
    with swallow(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            env=environ,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
        ).stdout
    return b""


def ask(
    python: Sequence[str], environ: Mapping[str, str], cwd: str, package: str
) -> Installed | None:
    """`python` is the interpreter's path and its flags. None if it does not answer."""
    command = [*python, _SCRIPT, package]
    cache = _cache_file(command, environ, cwd)
    with swallow(OSError, ValueError, KeyError, TypeError), contextlib.suppress(FileNotFoundError):
        known = json.loads(cache.read_bytes())
        if stamps(known["stamps"]) == known["stamps"]:
            return Installed(known["prefix"], known["versions"][package])
    answer = last_json(output_of(command, environ, cwd))
    if answer is None or "versions" not in answer:
        return None
    if is_program(python[0]):
        answer["stamps"] = stamps([python[0], *answer.pop("watched")])
        with swallow(OSError):  # a reader that finds it half written simply asks again
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps(answer))
    return Installed(answer["prefix"], answer["versions"][package])


def _cache_file(command: list[str], environ: Mapping[str, str], cwd: str) -> Path:
    variables = {k: v for k, v in environ.items() if k.startswith(_SHAPES_THE_PATH)}
    entries = variables.pop("PYTHONPATH").split(os.pathsep) if "PYTHONPATH" in variables else []
    key = command, sorted(variables.items()), [os.path.join(cwd, entry) for entry in entries]
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "launch", f"python-{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}")
