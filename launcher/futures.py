"""How a job ends, for a Python caller: a result, a failure, or a future that gives one of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.client import calling, trust
from launcher.client.awaited import Awaited
from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.model.report import Report
from launcher.runs.directory import RunDir


@dataclass(frozen=True)
class Result:
    values: list[Any]
    """What each rank's function returned, by rank; None for a command."""
    report: Report
    run_dir: Path


class JobFailed(Exception):
    """Its message is the verdict, with the culprit's traceback."""

    def __init__(self, report: Report, run_dir: Path) -> None:
        super().__init__(report, run_dir)
        self.report, self.run_dir = report, run_dir

    @property
    def traceback(self) -> str:
        """The culprit's traceback or stack; empty if no rank is to blame."""
        cause = self.report.cause
        own = (g.text for g in cause.stacks if set(g.ranks) & set(cause.ranks)) if cause else ()
        return next(iter(own), "")

    def __str__(self) -> str:
        return f"{render.verdict(self.report, self.run_dir)}\n\n{self.traceback}".rstrip()


class Future:
    """A job that goes on without this process. It holds nothing open, so it can be pickled."""

    def __init__(self, job: Awaited, is_trusted: bool = True) -> None:
        self._job, self._is_trusted = job, is_trusted

    def __repr__(self) -> str:
        return f"<Future of {render.short(self.run_dir)}>"

    @property
    def run_dir(self) -> Path:
        """For a trial that is waiting for its turn, the folder that it will have."""
        return self._job.path

    def done(self) -> bool:
        """Whether the job is known to have ended, well or badly."""
        return self._job.has_ended()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job, and fetch its files. This may be repeated, in any process.

        Raises JobFailed if it has failed or was cancelled, and TimeoutError if it has not ended
        after `timeout` seconds. Neither a timeout nor Ctrl-C ends the job.
        """
        report, run = self._job.wait(timeout), RunDir(self.run_dir)
        is_ours = self._is_trusted or trust.has_started(run)
        if is_ours:
            calling.forget(run)
        if report.state != "succeeded":
            raise JobFailed(report, run.path)
        if not is_ours and calling.has_values(run, report):
            raise LaunchError(
                f"nothing shows that you started {render.short(run.path)} on this machine, and "
                "loading its values can run any code. If you trust it, attach with trust=True."
            )
        return Result([*calling.collect(run, report, keep=True).values()], report, run.path)

    def cancel(self) -> bool:
        """End the job, and wait for that. False if it had ended otherwise, or cannot be reached."""
        return self._job.cancel()
