"""Write and read the files of a run directory, which several machines may be using at once."""

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.model import records

FORMAT = 1


def write_file(path: Path, data: bytes, private: bool = False, keep: bool = False) -> bool:
    """Readers see all of it or none. With `keep`, a file that exists already wins, and the result
    is then False."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        with open(fd, "wb") as file:
            file.write(data)
        if keep:
            try:
                os.link(temporary, path)
                return True
            except OSError:  # it exists, or the file system has no hard links
                if os.path.lexists(path):
                    return False
        os.replace(temporary, path)
        return True
    finally:
        temporary.unlink(missing_ok=True)


def as_json(data: dict[str, Any]) -> bytes:
    is_small = len(data.get("ranks", ())) <= 64  # indenting is many times slower
    return json.dumps({"format": FORMAT, **data}, indent=1 if is_small else None).encode() + b"\n"


def write_json(path: Path, data: dict[str, Any], **how: bool) -> bool:
    return write_file(path, as_json(data), **how)


def write_record(path: Path, record: Any) -> None:
    """For one that may list many thousands of files. `read_json` reads it too."""
    data = {"format": FORMAT, **records.as_plain(record)}
    write_file(path, json.dumps(data, default=records.as_plain).encode(), private=True)


def read_json(path: Path) -> dict[str, Any] | None:
    """None if there is no such file. Raises LaunchError if it is not one that we can read."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"cannot read {path}: {error}. Copy it again from the run.") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise LaunchError(f"{path} was not written by launch. Name a run directory.")
    if data["format"] > FORMAT:
        raise LaunchError(f"{path} has format {data['format']}. Upgrade launch to read it.")
    return data


def is_a_real_folder(path: Path) -> bool:
    """A link to a folder is not."""
    return not path.is_symlink() and path.is_dir()


def names_in(folder: Path) -> list[str]:
    """Sorted, and without files that are still being written. Listing a folder also has NFS look
    at it afresh."""
    with contextlib.suppress(OSError):
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    return []
