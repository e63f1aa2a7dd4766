"""A handle on one run, whoever started it: its state, its events and logs, and requests to it."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from launcher.diagnosis.quiet import circumstance
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.evidence import Cause
from launcher.model.job import Status, Submission
from launcher.model.report import Report, make_report
from launcher.registry import installed
from launcher.runs import presence
from launcher.runs.directory import RunDir
from launcher.worker.debug import swallow

_FOR_A_CANCEL_TO_BE_READ = 10
_FOR_A_DUMP = 60


class Run:
    def __init__(self, directory: RunDir, submission: Submission | None, is_new: bool) -> None:
        self.directory, self.submission = directory, submission
        self.is_mirrored = False
        if submission and submission.routes() and not directory.final_report():
            from launcher.client.mirror import Mirrored  # it loads asyncio, which takes a while

            self.submission = mirrored = Mirrored(submission, directory, is_new)
            self.is_mirrored = True
            # A new job's nodes have nothing to do until they have been reached.
            if submission.detached or not is_new:
                mirrored.catch_up()

    @classmethod
    def find(cls, name: str | None) -> "Run":
        """By default, the latest one under ./runs."""
        directory = RunDir.find(name)
        info, submission = directory.info(), None
        if "handle" in info and info["backend"] in installed().providers["backend"]:
            submission = installed().backend(info["backend"]).attach(info["handle"])
        return cls(directory, submission, is_new=False)

    def events(self) -> list[dict[str, Any]]:
        return self.directory.read_events()[0]

    def state(self) -> tuple[str, str]:
        """A report's state; or pending, running, died or unknown. Then a few words on it."""
        directory, submission = self.directory, self.submission
        # Before the report is read: the other order would race with the job's end.
        is_at_work = presence.is_anyone_at_work(directory)
        report = directory.final_report()
        if not report and submission and (not is_at_work or self.is_mirrored):
            status = submission.poll(soon=False)
            if status.state != "ended":
                return status.state, f"{submission.label} {status.reason}".strip()
            report = self._conclude(status)
        if report:
            return report.state, report.cause.summary if report.cause else ""
        if is_at_work:
            return "running", submission.label if submission else ""
        if directory.info().get("handle"):
            return "unknown", "there is no report yet, and this machine cannot tell whether it runs"
        return "died", "the launcher died before it could write a report"

    def is_over(self) -> bool:
        return self.state()[0] not in ("pending", "running", "unknown")

    def _conclude(self, status: Status) -> Report:
        """The report of a job that has ended, written on its behalf if it left none."""
        if report := self.directory.final_report():
            return report
        summary = status.reason or "the launcher died before it could write a report"
        advice = "" if status.kind == "cancelled" else "The logs hold what the ranks had written."
        code = {"cancelled": 143, "timeout": 124}.get(status.kind, 1)
        if status.kind == "start_failed" and self.is_mirrored:
            advice, code = "", 2
        return self._write_report(circumstance(status.kind, summary, advice, code))

    def _write_report(self, cause: Cause) -> Report:
        directory = self.directory
        report = make_report(cause, len(directory.attempts()), directory.info().get("id", ""))
        with swallow(OSError):
            directory.write_report(report)
        return report

    def cancel(self) -> bool:
        """End the job, and wait for that. False if nothing has read the request so far."""
        try:
            request = self.directory.request("cancel")
        except OSError as error:
            path = self.directory.path
            raise LaunchError(f"cannot write to {path}: {error.strerror}. Is it yours?") from None
        deadline, scheduler = time.monotonic() + _FOR_A_CANCEL_TO_BE_READ, self.submission
        while not self.is_over():
            is_late = time.monotonic() > deadline
            is_unread = request.exists() and (is_late or self.state()[0] == "pending")
            if is_unread and scheduler:
                scheduler.cancel()
                scheduler, deadline = None, float("inf")
            elif is_unread and is_late:
                return False
            time.sleep(0.1)
        return True

    def dump(self, is_over: Callable[[], object] | None = None) -> tuple[int, Cause] | None:
        """The attempt and what its ranks are doing, or None if no answer comes."""
        directory, is_over = self.directory, is_over or self.is_over
        offset, token = directory.read_events()[1], secrets.token_hex(4)
        request, deadline = directory.request("dump", id=token), time.monotonic() + _FOR_A_DUMP
        while time.monotonic() < deadline and not is_over():
            events, offset = directory.read_events(offset)
            for event in events:
                if event["event"] == "dumped" and event["id"] == token:
                    return event["attempt"], records.load(Cause, event["cause"])
            time.sleep(0.05)
        request.unlink(missing_ok=True)
        return None
