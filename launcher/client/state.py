"""How a run is doing, from its directory and, if it was queued, from its scheduler."""

from launcher.client.attend import conclude
from launcher.model.job import Submission
from launcher.registry import installed
from launcher.runs.directory import RunDir


class RunState:
    def __init__(self, run: RunDir) -> None:
        self.run, info = run, run.info()
        self.submission: Submission | None = None
        if "handle" in info and info["backend"] in installed().providers["backend"]:
            self.submission = installed().backend(info["backend"]).attach(info["handle"])
        self.queued = bool(info.get("handle"))

    def now(self) -> tuple[str, str]:
        """A report's state; or pending, running, died or unknown. Then a few words on it."""
        held = self.run.is_held()  # before the report is read: the other order races with the end
        report = self.run.final_report()
        if not report and not held and self.submission:
            status = self.submission.poll(soon=False)
            if status.state != "ended":
                return status.state, f"{self.submission.label} {status.reason}".strip()
            report = conclude(self.run, status)
        if report:
            return report.state, report.cause.summary if report.cause else ""
        if held:
            return "running", self.submission.label if self.submission else ""
        if held is None or self.queued:
            return "unknown", "there is no report yet, and this machine cannot tell whether it runs"
        return "died", "the launcher died before it could write a report"

    def is_over(self) -> bool:
        return self.now()[0] not in ("pending", "running", "unknown")
