"""Slurm's compressed host lists: `gpu[01-03,07],login`."""

import re

from launcher.hookspecs import LaunchError


def first_host(hostlist: str) -> str:
    entry = re.match(r"(?:[\w.-]|\[[0-9]+[0-9,-]*\])+(?=,|\Z)", hostlist)
    if not entry:
        raise LaunchError(f"cannot read Slurm's host list {hostlist!r}. Set store.endpoint.")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", entry[0])
