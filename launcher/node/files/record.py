"""The job-wide files of a run directory. Of the nodes that share one, only one writes them."""

from collections.abc import Callable

from launcher.control.effects import EndedAlone, JobEnded
from launcher.model import protocol as p
from launcher.model import records
from launcher.model.events import Event
from launcher.model.evidence import RankEvidence
from launcher.model.plan import Layout, Plan
from launcher.node.files.disk import Disk
from launcher.runs import account
from launcher.runs.files import write_json
from launcher.runs.redact import Redactor
from launcher.transport.mailbox import Mailbox


class JobFiles:
    def __init__(self, disk: Disk, redact: Redactor) -> None:
        self.disk, self.run, self.start, self.redact = disk, disk.run, disk.start, redact
        self.mailbox = Mailbox(self.start.mail)
        self.are_ours = False
        self.has_a_coordinator = False
        self.obeyed: set[str] = set()
        """The standing requests that this node has taken."""

    def record(self, event: Event) -> None:
        self.has_a_coordinator = True
        if self.are_ours:
            self.disk.submit(lambda: self.disk.append_event(event))

    def prepare(self, layout: Layout, whole_plan: Callable[[], Plan] | None) -> None:
        """`whole_plan` is given unless the layout has no ranks of its own."""
        folder = self.run.attempt(layout.attempt, layout.gang)
        self.disk.submit(lambda: (folder / "dumps").mkdir(parents=True, exist_ok=True))
        if whole_plan and (self.are_ours or layout.gang):  # the writer may not be one of a gang's
            plan = self.redact(whole_plan().to_json())
            self.disk.submit(lambda: write_json(folder / "plan.json", plan))

    def keep_evidence(self, attempt: int, ranks: list[RankEvidence], gang: str) -> None:
        path = self.run.attempt(attempt, gang) / "evidence.json"
        self.disk.submit(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        self.disk.submit(lambda: write_json(path, {"ranks": records.dump(ranks)}))

    def answer(self, answer: p.Answer) -> None:
        self.disk.submit(lambda: self.mailbox.answer(answer))

    # In the disk's thread.

    @property
    def reads_the_mail(self) -> bool:
        """One node reads it for all. A node that is on its own has to look for itself."""
        return self.are_ours or not self.has_a_coordinator

    def requests(self) -> list[p.Request]:
        taken = []
        if self.reads_the_mail:
            for ask in self.mailbox.waiting():
                if p.is_standing(ask) and ask.id not in self.obeyed:
                    self.obeyed.add(ask.id)
                    taken.append(ask)
                elif self.are_ours and not p.is_standing(ask):
                    self.mailbox.withdraw(ask)
                    taken.append(ask)
        return taken

    def is_warned(self) -> bool:
        if not (self.reads_the_mail and self.start.warning_file.exists()):
            return False
        if self.are_ours:
            self.start.warning_file.unlink(missing_ok=True)
        return True

    def finish(self, node: str, ending: JobEnded | EndedAlone) -> None:
        start, self.disk.has_left = self.start, True
        if isinstance(ending, EndedAlone):
            return start.leave(node, ending.report, ending.job_is_over)
        try:
            if not ending.report.final:
                self._ask_to_be_requeued()
            if self.are_ours or not start.final_report():
                start.left_early.unlink(missing_ok=True)
                start.write_report(ending.report)
        finally:
            start.leave(node)

    def _ask_to_be_requeued(self) -> None:
        self.start.requeue_file.touch()
        if self.are_ours:
            avoided = account.health(self.run.read_events()[0]).left_out
            self.start.requeue_file.write_text("".join(f"{bad.host}\n" for bad in avoided))
