"""Run Slurm's commands, and read what `scontrol show job` says."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

RETRY_PAUSES = (1.0, 2.0, 4.0, 8.0)
"""Seconds before each further try of a call that has failed for a passing reason."""
_PASSING = re.compile(
    r"timed out|Unable to contact slurm controller|Zero Bytes were transmitted|standby mode|"
    r"Connection (refused|reset)|Communication \w+ failure|Message \w+ failure|"
    r"Transport endpoint|Unexpected message received",
    re.IGNORECASE,
)
_NO_SUCH_JOB = re.compile(r"Invalid job id|^Job \S+ not found", re.MULTILINE)
# These would filter the jobs or choose another cluster, and so could hide our job.
_MISLEADING = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")


@dataclass(frozen=True)
class Reply:
    code: int
    """Negative if the command was killed, by Slurm or because it took too long."""
    out: str
    err: str

    @property
    def complaint(self) -> str:
        """Why it failed, on one line."""
        return " ".join(self.err.split())[-300:] or f"exit code {self.code}"

    @property
    def may_pass(self) -> bool:
        """Whether it failed for want of an answer, and not because the answer was no."""
        return self.code < 0 or (self.code != 0 and bool(_PASSING.search(self.err)))


def call(
    *command: str,
    env: Mapping[str, str] | None = None,
    timeout: float = 30,
    give_up: Callable[[], bool] = lambda: False,
) -> Reply:
    """Run a command, and never raise. It is killed after `timeout`, or once `give_up` says so."""
    if env is None:
        env = {k: v for k, v in os.environ.items() if not k.startswith(_MISLEADING)}
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not leave it unknown whether a job was queued
        )
    except OSError as error:
        return Reply(127, "", f"{command[0]}: {error.strerror}")
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not give_up():
        with contextlib.suppress(subprocess.TimeoutExpired):
            out, err = process.communicate(timeout=0.1)
            # Decoded as paths are, because a job is known by the path of its script.
            return Reply(process.returncode, os.fsdecode(out), err.decode(errors="replace"))
    # Leaving this block closes the pipes and reaps the process. A site's wrapper has children.
    with process, contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return Reply(-signal.SIGKILL, "", f"{command[0]} gave no answer in {timeout:.0f} s")


def call_patiently(*command: str) -> Reply:
    """Like `call`, but tried again after a passing failure. Only for what is safe to repeat."""
    reply = call(*command)
    for pause in RETRY_PAUSES:
        if not reply.may_pass:
            break
        time.sleep(pause)
        reply = call(*command)
    return reply


def job_fields(reply: Reply) -> dict[str, str]:
    """The fields in a reply of `scontrol show job`. Empty if it shows no job."""
    # The first line has the job's name, and the last ones have paths. Any of those may look like
    # a field, so the first line is skipped, and the first value of each field wins.
    fields: dict[str, str] = {}
    for name, value in re.findall(r"(?:^|\s)(\w+)=(\S*)", reply.out.partition("\n")[2]):
        fields.setdefault(name, value)
    return fields


def denies_the_job(reply: Reply) -> bool:
    """Whether a reply of `scontrol show job` is the controller's word that it has no such job."""
    return reply.code > 0 and bool(_NO_SUCH_JOB.search(f"{reply.out}\n{reply.err}"))
