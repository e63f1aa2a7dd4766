"""What a pyxis container must be shown. It sees only the folders that it is told to mount."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from launcher.hookspecs import Job, LaunchError


def is_used(srun: Mapping[str, Any]) -> bool:
    """`srun` holds the user's options, by their long names."""
    named = srun.get("container-image") or srun.get("container-name")
    return bool(named or os.environ.get("PYXIS_CONTAINER_IMAGE"))


def mounts(job: Job, srun: Mapping[str, Any], agent_copy: str | None) -> str:
    """The value of --container-mounts: the user's own, and each folder that the job needs."""
    # pyxis reads its variable only when the option is not given, and we are about to give it.
    given = srun.get("container-mounts") or os.environ.get("PYXIS_CONTAINER_MOUNTS", "")
    entries = [entry for entry in str(given).split(",") if entry]
    for folder in sorted(_needed(job, agent_copy)):
        if any(_shows(entry, folder) for entry in entries):
            continue
        if re.search(r"[\s,:\\]", folder):
            raise LaunchError(
                f"pyxis cannot be told to mount {folder!r}, because of the characters in its name. "
                "Rename it, or mount a folder above it with backend.srun.container-mounts."
            )
        entries.append(f"{folder}:{folder}")
    # A mount hides any earlier one below it.
    return ",".join(sorted(entries, key=lambda entry: len(_target(entry).parts)))


def _needed(job: Job, agent_copy: str | None) -> set[str]:
    folders = {job.run_dir, job.config.job.cwd}
    if agent_copy:
        folders.add(agent_copy)
    for program in job.config.programs:
        folders.add(program.cwd)
        for word in program.command:
            path = os.path.normpath(os.path.join(program.cwd, word))
            # A script that is not on this machine is one in the image.
            if word.endswith((".py", ".sh")) and os.path.isfile(path):
                folders.add(os.path.dirname(path))
    return folders - {"/"}  # which would hide the whole image


def _target(entry: str) -> PurePath:
    """An entry is SOURCE, SOURCE:TARGET or SOURCE:TARGET:FLAGS."""
    return PurePath(entry.split(":")[:2][-1])


def _shows(entry: str, folder: str) -> bool:
    """Whether this mount makes the folder's own unnecessary, or takes its place on purpose."""
    source, target = PurePath(entry.partition(":")[0]), _target(entry)
    if target == PurePath(folder):
        return True
    is_read_only = "ro" in "".join(entry.split(":")[2:]).split("+")
    return source == target and PurePath(folder).is_relative_to(target) and not is_read_only
