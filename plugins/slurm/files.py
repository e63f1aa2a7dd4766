"""The files of one submission. They are all in `job.own_dir`, where none of the user's can be."""

import contextlib
import os
import re
from pathlib import Path

from launcher.hookspecs import Job

LOG = "slurm.log"
SCRIPT = "job.sbatch"
"""A copy of the script, for people to read."""
OWNER = "slurm-job"
"""Holds the id of the one Slurm job that may run the script."""
FINISHED = "finished"
"""Holds the script's exit code, once srun has returned and no requeue is to follow."""
START_LINE = "launch: Slurm starts the script. Requeues so far: "
"""With the count after it, this opens each part of the log."""
_MOST_READ = 1 << 20


def script_file(job: Job) -> str:
    """What sbatch is given. Slurm shows this path, and the job is recognised by it.

    The token tells it from an earlier run's in a directory of the same name. No link leads here,
    so a program that writes its own job.sbatch cannot change what a requeued job runs.
    """
    return f"{job.own_dir}/job{job.token[:8]}.sh"


def array_file(first: Job) -> str:
    """What sbatch is given for the array that starts with this job."""
    return f"{first.own_dir}/array{first.token[:8]}.sh"


def log_file(job: Job) -> str:
    return f"{job.own_dir}/{LOG}"


def is_submitted(job: Job) -> bool:
    """Whether the job was given to sbatch, rather than run in the user's own allocation."""
    return os.path.exists(script_file(job))


def write_privately(path: str, text: str) -> None:
    """For this user alone, because setup lines, and what they print, can hold secrets."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "wb") as file:
        file.write(os.fsencode(text))


def link(job: Job, name: str) -> None:
    """Show one of our files in the run directory, unless the user has something of that name."""
    place = Path(job.run_dir, name)
    target = Path(job.own_dir, name).relative_to(job.run_dir)
    # The link is only a convenience: the name may be taken, or the disk may have no links.
    with contextlib.suppress(OSError):
        if place.is_symlink() and place.readlink().parts[:1] == target.parts[:1]:
            place.unlink()  # that of an earlier submission
        place.symlink_to(target)


def read_end(path: Path) -> str:
    """The end of a file, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_READ))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def last_words(log: Path) -> str:
    """The last lines that the latest start of the job has written, on one line."""
    latest = re.split(rf"{re.escape(START_LINE)}\d+\n", read_end(log))[-1]
    return " / ".join(latest.strip().splitlines()[-3:])
