"""Talk to Slurm about jobs that were submitted, gently."""

import functools
import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from launcher.hookspecs import Status, Submission

from .script import UNSEEN

_PENDING = (
    "PENDING", "CONFIGURING", "EXPEDITING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED",
    "RESV_DEL_HOLD", "REVOKED", "SPECIAL_EXIT",
)  # fmt: skip
_PLAIN_REASONS = {
    "REVOKED": "it has been moved to another cluster of the federation",
    "SPECIAL_EXIT": "it was requeued and held; `scontrol release` lets it run",
}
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
    if env is None:  # these variables filter the jobs, and could hide ours
        env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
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


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def has_none_of_ours() -> bool:
    done = call("squeue", "-h", "--all", f"--user={os.getuid()}", "-o", "%i")
    return done.returncode == 0 and not done.stdout.strip()


def show(job_id: str, timeout: float = 30, cluster: str | None = None) -> dict[str, str]:
    for _ in range(5):  # while Slurm stops a job, it signals this command along with the rest
        done = call("scontrol", *_on(cluster), "show", "job", job_id, timeout=timeout)
        if done.returncode >= 0:
            break
    text = done.stdout
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", text.partition("\n")[2]))  # past the job's name


def last_words(log: Path) -> str:
    try:
        return " / ".join(log.read_text(errors="replace").strip().splitlines()[-3:])
    except OSError:
        return ""


class _Queue:
    """What one cluster says of our jobs. One squeue call serves all the jobs of a sweep."""

    def __init__(self, cluster: str | None) -> None:
        self.cluster = cluster
        self.states: dict[str, tuple[str, str] | None] = {}
        self.asked_at, self.interval = -float("inf"), 0.5

    def state(self, job_id: str, soon: bool) -> tuple[str, str] | None:
        """The state and its reason, or None if Slurm has forgotten the job."""
        if time.monotonic() - self.asked_at >= (0.25 if soon else self.interval):
            self._ask()
        return self.states.get(job_id)

    def _ask(self) -> None:
        ids = ",".join(dict.fromkeys(each.partition("_")[0] for each in self.states))
        words = ["-h", "--states=all", "--array", "-o", "%i|%T|%r", "-j", ids]
        done = call("squeue", *_on(self.cluster), *words)
        self.asked_at, self.interval = time.monotonic(), min(self.interval * 1.5, 20)
        if done.returncode == 0 or "Invalid job id" in done.stderr:  # else: controller is away
            rows = [line.split("|", 2) for line in done.stdout.splitlines() if line.count("|") >= 2]
            found = {job: (state, why) for job, state, why in rows}
            self.states = {job: found.get(job) for job in self.states}


_queue_of = functools.cache(_Queue)


class QueuedJob(Submission):
    def __init__(
        self, job_id: str, log: Path, detached: bool = False, cluster: str | None = None
    ) -> None:
        self.id, self.log, self.detached, self.cluster = job_id, log, detached, cluster
        self.handle = {"job_id": job_id, "log": str(log)} | (
            {"cluster": cluster} if cluster else {}
        )
        self.label = f"Slurm job {job_id}" + (f" on {cluster}" if cluster else "")
        self.ended: Status | None = None
        self.queue = _queue_of(cluster)
        self.queue.states[job_id], self.queue.interval = ("PENDING", ""), 0.5

    def poll(self, soon: bool) -> Status:
        if self.ended:
            return self.ended
        state, reason = self.queue.state(self.id, soon) or (None, "")
        if state in _PENDING:
            return Status("pending", _PLAIN_REASONS.get(state, "" if reason == "None" else reason))
        if state is not None and state not in _ENDINGS and not (soon and state == "COMPLETING"):
            return Status("running")
        self.queue.states.pop(self.id, None)
        self.ended = Status("ended") if soon else self._explain(state)
        return self.ended

    def _explain(self, state: str | None) -> Status:
        if state is None and "_" in self.id and not self.log.exists():
            # Slurm keeps no record of an array's element that is cancelled while it waits.
            return Status("ended", f"{self.label} left the queue without running", "cancelled")
        if state is None:
            return Status("ended", f"Slurm has forgotten job {self.id}, which left no report")
        reason = f"{self.label} ended as {state} and left no report"
        kind = _ENDINGS[state]
        if state == "FAILED" and show(self.id, 30, self.cluster).get("ExitCode") == f"{UNSEEN}:0":
            reason = (
                f"the nodes of {self.label} cannot see {self.log.parent}. Set run.root to a folder "
                "on a file system that they share with this machine"
            )
        elif said := last_words(self.log):
            reason += f": {said}"
            kind = "out_of_memory" if re.search("oom.kill", said) else kind
        return Status("ended", reason, kind)

    def cancel(self) -> None:
        call("scancel", *_on(self.cluster), self.id)
        self.queue.interval = 0.5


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
