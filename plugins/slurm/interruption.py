"""On a node: find out why Slurm is stopping the job.

A wrong "cancelled" costs the most. It makes the report final, so that a job which Slurm then starts
again does nothing. A wrong "requeued" costs little, since the client sees how the job has ended.
"""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from launcher.hookspecs import Interruption, Job

from . import commands, files
from .options import Options

PATIENCE = 18.0
"""Seconds to wait for the controller, which is slowest just when it preempts many jobs."""
FOR_THE_LOG = 2.0
"""Seconds to wait for Slurm's line in the log where there is no scontrol, as in a container."""
_AFTER_A_WARNING = 1.0
# Slurm writes such a line as it signals the job. One that gives no cause settles nothing: it is
# written for scancel, but also for the TERM that opens a preemption's GraceTime.
_CAUSE = re.compile(
    r"\*\*\* (?:JOB|STEP) .* DUE TO (PREEMPTION|JOB REQUEUE|TIME LIMIT|NODE FAILURE)"
)


def requeues(environ: Mapping[str, str] = os.environ) -> int:
    """How often the job has gone back into the queue so far."""
    return int(environ.get("SLURM_RESTART_COUNT", 0))


def may_requeue(job: Job, options: Options, environ: Mapping[str, str] = os.environ) -> bool:
    return files.is_submitted(job) and requeues(environ) < options.max_requeues


def explain(job: Job, options: Options, warning: bool) -> Interruption | None:
    """See `Backend.interruption`. It returns as soon as the log or the controller has told."""
    stop = _Stop(job, options)
    if warning:
        return stop.after_a_warning()
    fields = _ask(stop.job_id, PATIENCE, give_up=lambda: bool(stop.logged_cause()))
    cause, state = stop.logged_cause(), fields.get("JobState")
    if cause == "NODE FAILURE" or state == "NODE_FAIL":
        requeue = stop.may_requeue and state != "NODE_FAIL"
        return Interruption("node_lost", f"Slurm lost a node of job {stop.job_id}", requeue=requeue)
    if cause == "TIME LIMIT" or state == "TIMEOUT" or fields.get("Reason") == "TimeLimit":
        return Interruption("timeout", f"Slurm job {stop.job_id} reached its time limit")
    if state == "PREEMPTED":  # for good, or it would be on its way back into the queue
        return Interruption("preempted", f"Slurm job {stop.job_id} was preempted", options.signal)
    if cause or _is_preempted(fields):
        return stop.with_a_requeue("preempted", "was preempted")
    if not fields and stop.may_requeue:
        return stop.with_a_requeue("preempted", "was stopped, and Slurm has not said why")
    return None


class _Stop:
    def __init__(self, job: Job, options: Options) -> None:
        self.options = options
        self.log = Path(files.log_file(job))
        self.is_submitted = files.is_submitted(job)
        self.may_requeue = may_requeue(job, options)
        self.job_id = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last element's own id stands for them all
            self.job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"

    def logged_cause(self) -> str:
        """What Slurm has written since the job last started, if it has given a cause."""
        text = files.read_end(self.log)
        if self.is_submitted:
            text = text.partition(f"{files.START_LINE}{requeues()}\n")[2]
        found = _CAUSE.search(text)
        return found[1] if found else ""

    def after_a_warning(self) -> Interruption:
        """What is to be done is settled. The controller is given a moment, for the wording."""
        reply = commands.call("scontrol", "show", "job", self.job_id, timeout=_AFTER_A_WARNING)
        fields = commands.job_fields(reply)
        if _is_preempted(fields):
            return self.with_a_requeue("preempted", "was preempted")
        if fields:
            return self.with_a_requeue("timeout", "is near its time limit")
        return self.with_a_requeue("timeout", "is near its time limit or about to be preempted")

    def with_a_requeue(self, kind: str, what: str) -> Interruption:
        """An interruption after which the job goes on, if it has a requeue left."""
        summary = f"Slurm job {self.job_id} {what}"
        if self.is_submitted and not self.may_requeue:
            summary += f" after {requeues()} requeues (backend.max_requeues)"
        return Interruption(kind, summary, self.options.signal, self.may_requeue)


def _is_preempted(fields: dict[str, str]) -> bool:
    is_requeued = int(fields.get("Restarts", 0)) > requeues()
    return is_requeued or fields.get("PreemptTime", "None") != "None"


def _ask(job_id: str, patience: float, give_up: Callable[[], bool]) -> dict[str, str]:
    """The job's fields, or nothing if the controller has not answered in time."""
    start = time.monotonic()
    while not give_up() and (left := start + patience - time.monotonic()) > 0:
        # While Slurm stops a job it signals this command too, so one failure means little.
        reply = commands.call("scontrol", "show", "job", job_id, timeout=left, give_up=give_up)
        if fields := commands.job_fields(reply):
            return fields
        if not reply.may_pass:  # no answer will come, so only the log is worth waiting for
            patience = min(patience, FOR_THE_LOG)
        if not give_up():
            time.sleep(0.2)
    return {}
