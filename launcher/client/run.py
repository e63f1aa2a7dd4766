"""A handle on one run, whoever started it: its state, its events and logs, and requests to it."""

import dataclasses
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launcher.diagnosis.quiet import circumstance
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.evidence import Cause
from launcher.model.job import Status, Submission
from launcher.model.live import Profile, RankView
from launcher.model.report import Report, make_report
from launcher.registry import installed
from launcher.runs import account, presence
from launcher.runs.directory import RunDir, read_json
from launcher.worker.debug import swallow

_FOR_A_CANCEL_TO_BE_READ = 10
_FOR_A_DUMP = 60
_FOR_A_LOOK = 20


class Run:
    def __init__(self, directory: RunDir, submission: Submission | None, is_new: bool) -> None:
        self.directory, self.submission = directory, submission
        self.is_mirrored = False
        self._events: list[dict[str, Any]] = []
        self._offset = 0
        if submission and submission.routes() and not directory.final_report():
            from launcher.client.mirror import Mirrored  # it loads asyncio, which takes a while

            self.submission = mirrored = Mirrored(submission, directory, is_new)
            self.is_mirrored = True
            # A new job's nodes have nothing to do until they have been reached.
            if submission.detached or not is_new:
                mirrored.catch_up()

    @classmethod
    def open(cls, directory: RunDir) -> "Run":
        info, submission = directory.info(), None
        if "handle" in info and info["backend"] in installed().providers["backend"]:
            submission = installed().backend(info["backend"]).attach(info["handle"])
        return cls(directory, submission, is_new=False)

    def events(self) -> list[dict[str, Any]]:
        new, self._offset = self.directory.read_events(self._offset)
        self._events += new
        return self._events

    def latest_attempt(self) -> dict[str, Any]:
        """Its `attempt_started` event, or nothing."""
        return next((e for e in reversed(self.events()) if e["event"] == "attempt_started"), {})

    def elapsed(self) -> float | None:
        """Since the first attempt started, without any time for which the run had ended."""
        events = self.events()
        if not self.is_over():
            events = [*events, {"event": "now", "time": time.time()}]
        spans = account.timeline(events, {}) if self.latest_attempt() else []
        return sum(span.end - span.start for span in spans) if spans else None

    def require_running(self) -> None:
        if (state := self.state()[0]) not in ("running", "unknown"):
            hint = (
                "See `launch status`" if state == "pending" else "`launch report` has its verdict"
            )
            raise LaunchError(f"{short(self.directory.path)} is not running ({state}). {hint}.")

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
        earlier = self.directory.report()
        if earlier and earlier.excluded and status.kind == "start_failed":
            note = "not restarted: the scheduler has too few other nodes"
            ended = dataclasses.replace(earlier, state="failed", notes=(*earlier.notes, note))
            with swallow(OSError):
                return self.directory.write_report(ended)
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
            return directory.write_report(report)
        return report

    def cancel(self) -> bool:
        """End the job, and wait for that. False if nothing has read the request so far."""
        request = self._request("cancel")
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

    def views(self, patience: float = _FOR_A_LOOK) -> list[RankView] | None:
        """The ranks as they are now, or None if no answer comes."""
        if (found := self._look({}, patience)) is None:
            return None
        views = {view.rank: view for view in (records.load(RankView, each) for each in found)}
        nodes = self.latest_attempt().get("nodes", ())
        hosts = (node["host"] for node in nodes for _ in range(node["processes"]))
        return [views.get(n) or RankView(n, host, "unreachable") for n, host in enumerate(hosts)]

    def profiles(self, ranks: Sequence[int], seconds: float) -> list[Profile] | None:
        found = self._look({"ranks": list(ranks), "seconds": seconds}, 2 * seconds + _FOR_A_DUMP)
        return None if found is None else [records.load(Profile, each) for each in found]

    def _look(self, fields: dict[str, Any], patience: float) -> list[dict[str, Any]] | None:
        deadline = time.monotonic() + min(patience, _FOR_A_LOOK)  # for a job that is starting
        while not self.latest_attempt() and time.monotonic() < deadline and not self.is_over():
            time.sleep(0.05)
        attempt, token = self.latest_attempt().get("attempt"), secrets.token_hex(4)
        if attempt is None:
            return None
        path = self.directory.live_file(attempt, is_profile=bool(fields))
        earlier = (read_json(path) or {}).get("id")
        request, deadline = self._request("look", id=token, **fields), time.monotonic() + patience
        while time.monotonic() < deadline and not self.is_over():
            with swallow(OSError):
                os.listdir(path.parent)  # or NFS may go on showing the file that was replaced
            answer = read_json(path) or {}
            # Any new view will do, and another client's may have replaced ours.
            if answer.get("id") == token or (not fields and answer.get("id") != earlier):
                return list(answer["ranks"])
            if self.latest_attempt().get("attempt") != attempt:
                break
            time.sleep(0.1)
        request.unlink(missing_ok=True)
        return None

    def _request(self, action: str, **fields: object) -> Path:
        try:
            return self.directory.request(action, **fields)
        except OSError as error:
            path = self.directory.path
            raise LaunchError(f"cannot write to {path}: {error.strerror}. Is it yours?") from None

    def dump(self, is_over: Callable[[], object] | None = None) -> tuple[int, Cause] | None:
        """The attempt and what its ranks are doing, or None if no answer comes."""
        directory, is_over = self.directory, is_over or self.is_over
        offset, token = directory.read_events()[1], secrets.token_hex(4)
        request, deadline = self._request("dump", id=token), time.monotonic() + _FOR_A_DUMP
        while time.monotonic() < deadline and not is_over():
            events, offset = directory.read_events(offset)
            for event in events:
                if event["event"] == "dumped" and event["id"] == token:
                    return event["attempt"], records.load(Cause, event["cause"])
            time.sleep(0.05)
        request.unlink(missing_ok=True)
        return None
