"""Talk to Slurm about jobs that were submitted, gently."""

import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from launcher.hookspecs import Status, Submission

from .script import UNSEEN

_PENDING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_ENDINGS = {
    "COMPLETED": "start_failed",
    "FAILED": "start_failed",
    "BOOT_FAIL": "start_failed",
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_lost",
    "OUT_OF_MEMORY": "out_of_memory",
}


def call(
    *command: str, env: Mapping[str, str] | None = None, timeout: float | None = 30
) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # Ctrl-C must not leave it unknown whether a job was queued
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def show(job_id: str, timeout: float = 30) -> dict[str, str]:
    for _ in range(5):  # while Slurm stops a job, it signals this command along with the rest
        if (done := call("scontrol", "show", "job", job_id, timeout=timeout)).returncode >= 0:
            break
    text = done.stdout
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", text.partition("\n")[2]))  # past the job's name


def last_words(log: Path) -> str:
    try:
        return " / ".join(log.read_text(errors="replace").strip().splitlines()[-3:])
    except OSError:
        return ""


class QueuedJob(Submission):
    # One squeue call serves all the jobs of a sweep.
    states: ClassVar[dict[str, tuple[str, str] | None]] = {}
    asked_at: ClassVar[float] = -float("inf")
    interval: ClassVar[float] = 0.5

    def __init__(self, job_id: str, log: Path, detached: bool = False) -> None:
        self.id, self.log, self.detached = job_id, log, detached
        self.handle = {"job_id": job_id, "log": str(log)}
        self.label = f"Slurm job {job_id}"
        self.ended: Status | None = None
        QueuedJob.states[job_id] = ("PENDING", "")
        QueuedJob.interval = 0.5

    @classmethod
    def _ask(cls) -> None:
        done = call("squeue", "-h", "--states=all", "-o", "%i|%T|%r", "-j", ",".join(cls.states))
        cls.asked_at, cls.interval = time.monotonic(), min(cls.interval * 1.5, 20)
        if done.returncode == 0 or "Invalid job id" in done.stderr:  # else: controller is away
            rows = [line.split("|", 2) for line in done.stdout.splitlines() if line.count("|") >= 2]
            cls.states = dict.fromkeys(cls.states) | {job: (state, why) for job, state, why in rows}

    def poll(self, soon: bool) -> Status:
        if self.ended:
            return self.ended
        if time.monotonic() - QueuedJob.asked_at >= (0.25 if soon else QueuedJob.interval):
            self._ask()
        state, reason = QueuedJob.states.get(self.id) or (None, "")
        if state in _PENDING:
            return Status("pending", "" if reason == "None" else reason)
        if state is not None and state not in _ENDINGS and not (soon and state == "COMPLETING"):
            return Status("running")
        QueuedJob.states.pop(self.id, None)
        self.ended = Status("ended") if soon else self._explain(state)
        return self.ended

    def _explain(self, state: str | None) -> Status:
        if state is None:
            return Status("ended", f"Slurm has forgotten job {self.id}, which left no report")
        reason = f"{self.label} ended as {state} and left no report"
        kind = _ENDINGS[state]
        if state == "FAILED" and show(self.id).get("ExitCode") == f"{UNSEEN}:0":
            reason = (
                f"the nodes of {self.label} cannot see {self.log.parent}. Set run.root to a folder "
                "on a file system that they share with this machine"
            )
        elif said := last_words(self.log):
            reason += f": {said}"
            kind = "out_of_memory" if re.search("oom.kill", said) else kind
        return Status("ended", reason, kind)

    def cancel(self) -> None:
        call("scancel", self.id)
        QueuedJob.interval = 0.5


class Step(Submission):
    """An `srun` in an allocation that we are already in."""

    def __init__(self, process: "subprocess.Popen[bytes]", log: Path, detached: bool) -> None:
        self.process, self.log, self.detached = process, log, detached
        self.label = "the srun step"
        self.cancelled = False

    def poll(self, soon: bool) -> Status:
        if self.process.poll() is None:
            return Status("running")
        reason = f"srun exited with code {self.process.returncode}: {last_words(self.log)}"
        return Status("ended", reason, "cancelled" if self.cancelled else "start_failed")

    def cancel(self) -> None:
        self.cancelled = True
        self.process.terminate()
