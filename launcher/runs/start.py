"""One start of a run: its first, or one by `launch resume`. Each has a folder in the record.

Nothing of one start is ever taken for news of another. A job that has waited in a queue while its
run was given up and resumed finds no job in its own folder, and does not run.
"""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.job import Job
from launcher.model.program import WAY_IN
from launcher.model.report import Report
from launcher.runs import account
from launcher.runs.directory import REPORT, RunDir
from launcher.runs.files import as_json, names_in, read_json, write_file
from launcher.runs.presence import Presence
from launcher.worker.debug import swallow

FIRST_GUARD = "starting"
"""Among the nodes, it stands for a guard that has been started and has yet to arrive."""
_LEAVING = ".leaving"


class Start:
    def __init__(self, run: RunDir, number: int) -> None:
        self.run, self.number = run, number
        self.path = run.own / f"start-{number}"
        self.nodes = Presence(self.path / "nodes")
        self.starters = Presence(self.path / "starters")
        """The processes that are submitting the job, or giving it to this node."""
        self.mail = self.path / "mail"
        self.report_file = self.path / REPORT
        self.submitted_file = self.path / "submitted.json"
        """Which backend has the job, and how it finds that again."""
        self.job_file = self.path / "job.json"
        """For the agents, until the run has ended. It holds the job's secret."""
        self.code_file = self.path / "code.tar.gz"
        """For as long as a node may still need it."""
        self.way_in = self.path / WAY_IN
        self.agent_log = self.path / "agent.log"
        self.reserve = self.path / "reserve"
        """It keeps room for the report, should the disk fill up."""
        self.left_early = self.path / "left"
        """Exists if the report is that of a node which left a job that may have gone on."""
        self.collected = self.path / "collected"
        """On a node that shares no disk: exists once a client has fetched everything."""
        self.warning_file, self.requeue_file = self.path / "warning", self.path / "requeue"
        """See `Job`."""

    @classmethod
    def of(cls, job: Job) -> "Start":
        return cls(RunDir(job.run_dir), job.resumed)

    @classmethod
    def at(cls, path: str) -> "Start":
        folder = Path(path)
        return cls(RunDir(folder.parent.parent), int(folder.name.removeprefix("start-")))

    @classmethod
    def latest(cls, run: RunDir) -> "Start":
        info = run.info()
        number = info.get("start", len(info.get("resumed", ())))
        if not isinstance(number, int):
            raise LaunchError(f"{run.record}/run.json is damaged. Copy it again from the run.")
        start = cls(run, number)
        if run.is_of_an_earlier_release:
            start.report_file, start.nodes = run.path / REPORT, Presence(run.path / ".nodes")
            start.mail = run.path / "requests"  # which is there, though nobody will answer
        return start

    @classmethod
    def all(cls, run: RunDir) -> list["Start"]:
        """Those that have a folder, the oldest first."""
        suffixes = (name.removeprefix("start-") for name in names_in(run.own))
        return [cls(run, number) for number in sorted(int(s) for s in suffixes if s.isdecimal())]

    def claim(self, starter: str) -> bool:
        """Make its folder, with this process in it as a starter. Of several that try at once,
        exactly one succeeds, because no folder can be renamed onto one that has anything in it."""
        draft = self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}")
        try:
            (draft / self.mail.name).mkdir(parents=True)
            Presence(draft / self.starters.folder.name).arrive(starter, [os.getpid()])
            try:
                draft.rename(self.path)
            except OSError:
                if not self.path.exists():
                    raise
            return starter in self.starters.names()  # NFS may say that a rename failed, wrongly
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def may_be_live(self) -> bool:
        return self.starters.life().may_be_at_work or self.nodes.life().may_be_at_work

    def is_live(self) -> bool:
        return self.starters.life().is_at_work or self.nodes.life().is_at_work

    # Its end.

    def report(self) -> Report | None:
        data = read_json(self.report_file)
        try:
            return None if data is None else records.load(Report, data)
        except TypeError as error:
            raise LaunchError(f"{self.report_file} is damaged: {error}.") from None

    def final_report(self) -> Report | None:
        report = self.report()
        return report if report and report.final else None

    def write_report(self, report: Report, keep: bool = False) -> Report:
        """Returns the report that the run then has: this one with what its events add, or with
        `keep`, a final one that was there first."""
        self.reserve.unlink(missing_ok=True)
        with swallow(LaunchError, TypeError):  # a damaged file must not cost the report
            report = account.completed(report, self.run.read_events()[0], self.run.info())
        data = as_json(records.dump(report))
        keep = keep and (self.final_report() is not None or not self.report_file.exists())
        self.report_file.parent.mkdir(parents=True, exist_ok=True)
        if not write_file(self.report_file, data, keep=keep):
            return self.final_report() or report
        if report.final:
            self.job_file.unlink(missing_ok=True)
        if self.number >= max(start.number for start in (self, *Start.all(self.run))):
            if not self.run.is_of_an_earlier_release:
                self.run.show(REPORT, data)
        return report

    def leave(self, node: str, account: Report | None = None, job_is_over: bool = True) -> None:
        """`account` is a report that the node has written for itself, without a coordinator.

        It becomes the run's report if there is no other, unless the job may still be going on in
        this same directory. So the last node to leave writes it.
        """
        self.nodes.rename(node, f"{node}{_LEAVING}")
        try:
            others = [n for n in self.nodes.names() if not n.endswith((_LEAVING, FIRST_GUARD))]
            is_due = job_is_over or not self.nodes.life(others).is_at_work
            if account and is_due and not self.final_report():
                if not job_is_over:
                    self.left_early.touch()
                self.write_report(account, keep=True)
        finally:
            self.nodes.leave(f"{node}{_LEAVING}")

    def reopen(self) -> None:
        """For a node that comes back to this same start: remove what says that it has ended."""
        has_ended = self.report_file.exists()
        for path in (self.report_file, self.left_early, self.collected, self.requeue_file):
            path.unlink(missing_ok=True)
        self.run.withdraw(REPORT)
        if has_ended:
            with contextlib.suppress(OSError):
                shutil.rmtree(self.mail)
