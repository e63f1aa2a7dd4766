"""Run a job with srun, in an allocation that we are already in."""

import os
import subprocess
from pathlib import Path

from launcher.hookspecs import Job, Status, Submission

from . import files


class Step(Submission):
    """It has no handle. The step has no id until the setup lines have run, so a later command
    could not tell one that is still to come from one that has ended."""

    label = "the srun step"

    def __init__(self, job: Job, script: str, detached: bool) -> None:
        self.detached = detached
        self._log = Path(files.log_file(job))
        self._is_cancelled = False
        files.write_privately(str(self._log), "")
        with self._log.open("ab") as out:
            self._process = subprocess.Popen(
                ["bash", "-c", script],
                env={name: value for name, value in os.environ.items() if name != "LAUNCH_SECRET"},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        files.link(job, files.LOG)

    def poll(self, soon: bool) -> Status:
        if self._process.poll() is None:
            return Status("running")
        reason = f"srun exited with code {self._process.returncode}: {files.last_words(self._log)}"
        return Status("ended", reason, "cancelled" if self._is_cancelled else "start_failed")

    def cancel(self) -> None:
        self._is_cancelled = True
        self._process.terminate()
