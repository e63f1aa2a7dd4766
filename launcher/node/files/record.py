"""The job-wide files of a run directory. Of the nodes that share one, only one writes them."""

from collections.abc import Callable
from typing import Any

from launcher.control.effects import EndedAlone, JobEnded
from launcher.model import records
from launcher.model.evidence import RankEvidence
from launcher.model.plan import Plan
from launcher.node.files.disk import Disk
from launcher.runs import account, presence
from launcher.runs.directory import write_json
from launcher.runs.redact import Redactor


class JobFiles:
    def __init__(self, disk: Disk, redact: Redactor) -> None:
        self.disk, self.run, self.redact = disk, disk.run, redact
        self.are_ours = False

    def record(self, event: dict[str, Any]) -> None:
        if self.are_ours:
            self.disk.submit(lambda: self.run.append_event(event))

    def prepare(self, attempt: int, whole_plan: Callable[[], Plan]) -> None:
        folder = self.run.attempt(attempt)
        self.disk.submit(lambda: (folder / "dumps").mkdir(parents=True, exist_ok=True))
        if self.are_ours:
            plan = self.redact(whole_plan().to_json())
            self.disk.submit(lambda: write_json(folder / "plan.json", plan))

    def keep_evidence(self, attempt: int, ranks: list[RankEvidence]) -> None:
        path = self.run.attempt(attempt) / "evidence.json"
        self.disk.submit(lambda: write_json(path, {"ranks": records.dump(ranks)}))

    # In the disk's thread.

    def requests(self, is_attached: bool) -> list[tuple[str, dict[str, Any]]]:
        """A node that has no coordinator obeys a cancel too, but leaves it for the others."""
        if self.are_ours:
            return self.run.take_requests()
        if is_attached:
            return []
        waiting = self.run.take_requests(remove=False)
        return [(action, fields) for action, fields in waiting if action in ("cancel", "warning")]

    def finish(self, node: str, ending: JobEnded | EndedAlone) -> None:
        if isinstance(ending, EndedAlone):
            return presence.leave(self.run, node, ending.report, ending.job_is_over)
        try:
            if not ending.report.final:
                self._ask_to_be_requeued()
            if self.are_ours or not self.run.final_report():
                self.run.left_early.unlink(missing_ok=True)
                self.run.write_report(ending.report)
        finally:
            presence.leave(self.run, node)

    def _ask_to_be_requeued(self) -> None:
        self.run.requeue_file.touch()
        if self.are_ours:
            avoided = account.health(self.run.read_events()[0]).left_out
            self.run.requeue_file.write_text("".join(f"{bad.host}\n" for bad in avoided))
