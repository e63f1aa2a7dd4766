"""Hand jobs to sbatch: a sweep as job arrays where that can be done, and otherwise in chains."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from launcher.hookspecs import Job, LaunchError

from . import allocation, queue, script
from .options import Options

_LARGEST_ARRAY = 1000  # by Slurm's default
_NO_ROOM = re.compile(r"\w*(Max|Grp)SubmitJob\w*|Resource temporarily unavailable")
_NO_ARRAY = re.compile(r"Invalid job array specification")
_NOT_PASSED_ON = ("LAUNCH_SECRET", "SBATCH_ARRAY_INX", "SBATCH_WAIT")


class Refused(LaunchError):
    def __init__(self, stderr: str) -> None:
        reason = "; ".join(re.sub(r"(?m)^sbatch: (error: )?", "", stderr).strip().split("\n"))
        super().__init__(
            f"Slurm rejected the job: {reason}. `launch plan` with the same arguments shows what "
            "was asked for."
        )
        found = _NO_ROOM.search(stderr)
        self.limit = found[0] if found else None
        self.is_about_the_array = bool(found or _NO_ARRAY.search(stderr))


def make_an_array(jobs: Sequence[Job], options: Sequence[Options]) -> bool:
    """The elements of an array all get the same resources."""
    flags = {tuple(script.sbatch_flags(*each)) for each in zip(jobs, options, strict=True)}
    return len(jobs) > 1 and len(flags) == 1


def batches(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    return (jobs[at : at + _LARGEST_ARRAY] for at in range(0, len(jobs), _LARGEST_ARRAY))


class Submitter:
    def __init__(
        self, jobs: Sequence[Job], options: Sequence[Options], wait: Callable[[str], None] | None
    ) -> None:
        self.jobs, self.options, self.wait = jobs, options, wait
        self.env = allocation.left_behind(
            {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
        )

    def submit(self, earlier: Sequence[str] = ()) -> Iterator[queue.QueuedJob]:
        """`earlier` are the ids of the jobs before these in the same sweep."""
        for job, options in zip(self.jobs, self.options, strict=True):
            Path(script.script_file(job)).write_bytes(os.fsencode(script.batch(job, options)))
        done, last_array = 0, None
        for batch in batches(self.jobs) if make_an_array(self.jobs, self.options) else ():
            try:
                last_array, cluster = self._array(batch, last_array)
            except Refused as refusal:
                if not refusal.is_about_the_array:
                    raise
                break  # each element counts towards a limit, so they have to go one by one
            for index in range(len(batch)):
                yield self._queued(done, f"{last_array}_{index}", cluster)
                done += 1
        chained = list(earlier)
        for index in range(done, len(self.jobs)):
            width = self.options[index].max_parallel
            job_id, cluster = self._one(
                index, chained[-width] if chained[width - 1 :] else last_array
            )
            chained.append(job_id)
            yield self._queued(index, job_id, cluster)

    def _queued(self, index: int, job_id: str, cluster: str | None) -> queue.QueuedJob:
        log = Path(script.log_file(self.jobs[index]))
        return queue.QueuedJob(job_id, log, self.options[index].detach, cluster)

    def _array(self, batch: Sequence[Job], after: str | None) -> tuple[str, str | None]:
        path, options = Path(batch[0].run_dir, "array.sbatch"), self.options[0]
        path.write_bytes(os.fsencode(script.array(batch, options)))
        try:
            return self._sbatch(script.array_flags(batch, options), str(path), after)
        except Refused:
            path.unlink()
            raise

    def _one(self, index: int, after: str | None) -> tuple[str, str | None]:
        job, was_idle = self.jobs[index], False
        while True:
            try:
                flags = script.sbatch_flags(job, self.options[index])
                return self._sbatch(flags, script.script_file(job), after)
            except Refused as refusal:
                if not (refusal.limit and self.wait) or was_idle:
                    raise
                # A limit on the user that is reached with no job queued will not be lifted.
                was_idle = "PerUser" in refusal.limit and queue.has_none_of_ours()
                self.wait(f"Slurm takes no more jobs for now ({refusal.limit})")

    def _sbatch(self, flags: list[str], path: str, after: str | None) -> tuple[str, str | None]:
        """The flags are in the script too, but there any SBATCH_* variable would beat them."""
        if after:
            own = [flag.partition("=")[2] for flag in flags if flag.startswith("--dependency=")]
            flags = [*flags, f"--dependency={','.join([*own, f'afterany:{after}'])}"]
        done = queue.call("sbatch", "--parsable", *flags, path, env=self.env, timeout=None)
        if done.returncode or not (found := re.search(r"(?m)^(\d+)(?:;(\S+))?$", done.stdout)):
            raise Refused(done.stderr)
        return found[1], found[2]
