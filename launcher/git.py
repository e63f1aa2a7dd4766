"""Ask git, without taking its locks."""

import os
import subprocess


def ask(folder: str | os.PathLike[str], *words: str, patience: float | None = 20) -> bytes | None:
    """None if that is no checkout, or there is no git."""
    command = ["git", "--no-optional-locks", "-C", os.fspath(folder), *words]
    try:
        done = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, timeout=patience
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def names(folder: str | os.PathLike[str], *words: str) -> list[str]:
    """For a command that lists files, and has been given -z."""
    listed = ask(folder, *words, patience=None) or b""
    return [os.fsdecode(name) for name in listed.split(b"\0") if name]


def top(folder: str) -> str | None:
    """That of the checkout, by the same links as `folder`."""
    up = ask(folder, "rev-parse", "--show-cdup")
    return None if up is None else os.path.normpath(os.path.join(folder, os.fsdecode(up).strip()))
