"""Submit jobs, and stay with one until it has ended. The command line and the API share this."""

import shutil
import signal
import threading
import time

from launcher.client.follow import Follower
from launcher.diagnosis.verdict import circumstance
from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.model.job import Job, Status, Submission
from launcher.model.report import Report, make_report
from launcher.model.schema import Logs
from launcher.registry import Registry
from launcher.runs.directory import STREAMS, RunDir, write_json
from launcher.runs.routing import streams_for
from launcher.worker.debug import swallow

_LINGER = 15  # how long a job may stay with its scheduler after its report


def submit(job: Job, registry: Registry, earlier: list[Submission]) -> Submission:
    run, backend = RunDir(job.run_dir), registry.backend(job.config.backend.name)
    try:
        submission = backend.submit(job, earlier)
    except LaunchError:
        if job.config.run.dir is None:
            shutil.rmtree(run.path, ignore_errors=True)
        else:  # the user's folder: take back only what we put there
            for name in ("run.json", "config.yaml", run.reserve.name, run.job_file.name):
                (run.path / name).unlink(missing_ok=True)
        raise
    if backend.remote:
        write_json(run.path / "run.json", run.info() | {"handle": dict(submission.handle)})
    return submission


def conclude(run: RunDir, status: Status) -> Report:
    """The report of a job that has ended, written on its behalf if it left none."""
    if report := run.final_report():
        return report
    summary = status.reason or "the launcher died before it could write a report"
    advice = "" if status.kind == "cancelled" else "The logs hold what the ranks had written."
    code = {"cancelled": 143, "timeout": 124}.get(status.kind, 1)
    cause = circumstance(status.kind, summary, advice, code)
    report = make_report(cause, len(run.attempts()), run.info().get("id", ""))
    with swallow(OSError):
        run.write_report(report)
    return report


class Attendant:
    """Polls one submission. The console has a thread of its own, because it may block."""

    def __init__(self, run: RunDir, submission: Submission, follower: Follower | None) -> None:
        self.run, self.submission, self.follower = run, submission, follower
        self.status = Status("running")
        self.report: Report | None = None
        self.stopped_by: int | None = None
        self.reported_at: float | None = None
        self.over = threading.Event()
        self.printer = threading.Thread(target=self._print, daemon=True)
        try:
            self.printer.start()
        except RuntimeError:
            submission.cancel()
            raise LaunchError(f"{NO_MORE_PROCESSES}.") from None

    def _print(self) -> None:
        pause = 0.01
        while self.follower and not self.over.is_set():
            pause = 0.01 if self.follower.step() else min(pause * 1.2, 0.2)
            if not self.follower.behind:
                self.over.wait(pause + len(self.follower.tails) / 5000)
        if self.follower:
            self.follower.step(final=True)

    def say(self, message: str) -> None:
        if self.follower:
            self.follower.messages.append(message)

    def poll(self, timeout: float) -> Report | None:
        """Wait up to `timeout` for the end."""
        if self.report:
            return self.report
        self.submission.pause(timeout)
        if self.submission.label and self.reported_at is None and self.run.final_report():
            self.reported_at = time.monotonic()
        status = self.submission.poll(soon=self.reported_at is not None)
        for message in self.submission.messages():
            self.say(message)
        if status != self.status and status.state == "pending" and not self.reported_at:
            self.say(f"{self.submission.label} is pending: {status.reason or 'no reason yet'}")
        self.status = status
        if status.state != "ended" and self.reported_at is not None:
            if status.state == "pending" or time.monotonic() - self.reported_at > _LINGER:
                self.submission.cancel()
                status = Status("ended")
        if status.state == "ended":
            if self.stopped_by and status.kind == "cancelled" and not self.run.final_report():
                self._write_cancelled(self.stopped_by)
            self.report = self.submission.report() or conclude(self.run, status)
            self.over.set()
        return self.report

    def _write_cancelled(self, number: int) -> None:
        summary = f"cancelled by {signal.Signals(number).name}"
        cause = circumstance("cancelled", summary, "", 128 + number)
        self.run.write_report(make_report(cause, len(self.run.attempts()), self.run.info()["id"]))

    def stop(self, number: int) -> None:
        """Ask the job to end. A second Ctrl-C kills it."""
        again, self.stopped_by = self.stopped_by is not None, number
        if again and number == signal.SIGINT:
            self.submission.cancel()
        elif not self.submission.signal(number):
            if self.run.is_held():
                self.run.request("cancel", signal=number)
            else:  # no agent is there yet to read a request
                self.submission.cancel()

    def pass_on(self, number: int) -> None:
        if not self.submission.signal(number):
            self.run.request("signal", signal=number)


def discard_unwanted_logs(run: RunDir, logs: Logs, node: str | None) -> None:
    """The console reads the files, so a stream that is routed to it alone is removed afterwards."""
    started = [event for event in run.read_events()[0] if event["event"] == "attempt_started"]
    for event in started if logs.file != "all" else []:
        first = 0
        for each in event["nodes"]:
            for local in range(each["processes"] if node in (None, each["id"]) else 0):
                kept = streams_for(logs.file, first + local if logs.by == "rank" else local)
                for stream in (stream for stream in STREAMS if not kept & stream):
                    run.log(event["attempt"], first + local, stream).unlink(missing_ok=True)
            first += each["processes"]
