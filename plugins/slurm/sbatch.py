"""Hand jobs to sbatch: a sweep as job arrays where that can be done, and otherwise in chains."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from launcher.hookspecs import Job, LaunchError, Unconfirmed

from . import allocation, cluster, commands, files, queue, script
from .cluster import Cluster
from .handle import Handle, name_of_process
from .options import Options

_LARGEST_ARRAY = 1000  # by Slurm's default
_NO_ROOM = re.compile(r"\w*(Max|Grp)SubmitJob\w*|Resource temporarily unavailable")
_NO_ARRAY = re.compile(r"Invalid job array specification")
_NOT_PASSED_ON = ("LAUNCH_SECRET", "SBATCH_ARRAY_INX", "SBATCH_WAIT")


class Refused(LaunchError):
    """Slurm has answered, and has not queued the job."""

    def __init__(self, stderr: str) -> None:
        reason = "; ".join(re.sub(r"(?m)^sbatch: (error: )?", "", stderr).strip().split("\n"))
        super().__init__(
            f"Slurm rejected the job: {reason}. `launch plan` with the same arguments shows what "
            "was asked for."
        )
        found = _NO_ROOM.search(stderr)
        self.limit = found[0] if found else None
        self.is_about_the_array = bool(found or _NO_ARRAY.search(stderr))


def arrays(jobs: Sequence[Job], options: Sequence[Options]) -> list[Sequence[Job]]:
    """The jobs of each array. There is none unless all the jobs ask for the same resources."""
    flags = {tuple(script.sbatch_flags(*each)) for each in zip(jobs, options, strict=True)}
    if len(jobs) == 1 or len(flags) > 1:
        return []
    return [jobs[at : at + _LARGEST_ARRAY] for at in range(0, len(jobs), _LARGEST_ARRAY)]


class Submitter:
    def __init__(
        self, jobs: Sequence[Job], options: Sequence[Options], wait: Callable[[str], None] | None
    ) -> None:
        self.jobs, self.options, self.wait = jobs, options, wait
        self.env = allocation.left_behind(
            {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
        )
        self._clusters: dict[str, Cluster] = {}

    def foresee(self) -> list[Handle]:
        """For each job, a handle that finds it whether it goes in an array or by itself."""
        scripts = {job.run_dir: {files.script_file(job): ""} for job in self.jobs}
        for array in arrays(self.jobs, self.options):
            for index, job in enumerate(array):
                scripts[job.run_dir][files.array_file(array[0])] = str(index)
        client = name_of_process(os.getpid())
        handles = []
        for job, options in zip(self.jobs, self.options, strict=True):
            choices = cluster.choices(script.sbatch_flags(job, options))
            clusters = tuple(map(self._cluster, choices))
            handles.append(Handle(job.own_dir, scripts[job.run_dir], clusters, client=client))
        return handles

    def submit(self) -> Iterator[Handle]:
        """Queue the jobs, and give the handle of each in turn."""
        for job, options in zip(self.jobs, self.options, strict=True):
            _write_files(job, options)
        done, last_array = 0, None
        for array in arrays(self.jobs, self.options):
            try:
                last_array, choice = self._array(array, last_array)
            except Refused as refusal:
                if not refusal.is_about_the_array:
                    raise
                break  # each element counts towards a limit, so they have to go one by one
            for index, job in enumerate(array):
                yield self._queued(job, files.array_file(array[0]), f"{last_array}_{index}", choice)
            done += len(array)
        chained: list[str] = []
        for job, options in zip(self.jobs[done:], self.options[done:], strict=True):
            after = last_array
            if len(chained) >= options.max_parallel:
                after = chained[-options.max_parallel]
            job_id, choice = self._one(job, options, after)
            chained.append(job_id)
            yield self._queued(job, files.script_file(job), job_id, choice)

    def _cluster(self, choice: str) -> Cluster:
        if choice not in self._clusters:
            self._clusters[choice] = cluster.identify(choice, patiently=True)
        return self._clusters[choice]

    def _queued(self, job: Job, path: str, job_id: str, choice: str) -> Handle:
        # Only now, so that a job which is refused leaves no link in the user's folder.
        files.link(job, files.SCRIPT)
        files.link(job, files.LOG)
        scripts = {path: job_id.partition("_")[2]}
        return Handle(job.own_dir, scripts, (self._cluster(choice),), job_id)

    def _array(self, jobs: Sequence[Job], after: str | None) -> tuple[str, str]:
        path, options = files.array_file(jobs[0]), self.options[0]
        files.write_privately(path, script.array(jobs, options))
        scripts = {path: str(len(jobs) - 1)}
        return self._sbatch(script.array_flags(jobs, options), scripts, after)

    def _one(self, job: Job, options: Options, after: str | None) -> tuple[str, str]:
        was_idle = False
        while True:
            try:
                scripts = {files.script_file(job): ""}
                return self._sbatch(script.sbatch_flags(job, options), scripts, after)
            except Refused as refusal:
                if not (refusal.limit and self.wait) or was_idle:
                    raise
                # A limit on the user that is reached with no job queued will not be lifted.
                was_idle = "PerUser" in refusal.limit and queue.has_none_of_ours()
                self.wait(f"Slurm takes no more jobs for now ({refusal.limit})")

    def _sbatch(
        self, flags: list[str], scripts: queue.Scripts, after: str | None
    ) -> tuple[str, str]:
        """Queue the one script in `scripts`, once. Returns its id and its cluster's choice.

        The flags are in the script too, but there any SBATCH_* variable would beat them.
        """
        (path,) = scripts
        if after:
            own = [flag.partition("=")[2] for flag in flags if flag.startswith("--dependency=")]
            flags = [*flags, f"--dependency={','.join([*own, f'afterany:{after}'])}"]
        command = ["sbatch", "--parsable", *flags, path]
        for pause in commands.RETRY_PAUSES:
            # With no time limit, because sbatch itself waits when the controller's queue is full.
            reply = commands.call(*command, env=self.env, timeout=math.inf)
            if answer := re.search(r"(?m)^(\d+)(?:;(\S+))?$", reply.out):
                return answer[1], answer[2] or ""
            if not reply.may_pass:
                raise Refused(reply.err)
            # The controller may have queued the job, and only its answer been lost.
            time.sleep(pause)
            if row := _look_for(scripts, cluster.choices(flags), reply):
                return row.id.partition("_")[0], row.choice
        raise LaunchError(
            f"Slurm does not answer sbatch ({reply.complaint}), and has not queued the job. Try "
            "again later."
        )


def _write_files(job: Job, options: Options) -> None:
    text = script.batch(job, options)
    try:
        files.write_privately(files.script_file(job), text)
        files.write_privately(f"{job.own_dir}/{files.SCRIPT}", text)
        files.write_privately(files.log_file(job), "")
        for name in (files.OWNER, files.FINISHED):  # with run.reopen, the folder is not new
            Path(job.own_dir, name).unlink(missing_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot write to {job.own_dir}: {error.strerror}.") from None


def _look_for(
    scripts: queue.Scripts, choices: list[str], failure: commands.Reply
) -> queue.Row | None:
    """The job, if an sbatch that failed has queued it. Raises Unconfirmed if Slurm will not say."""
    unsettled = Unconfirmed(
        f"sbatch got no answer ({failure.complaint}), and squeue cannot tell whether the job was "
        "queued. Ask `launch status` before you submit it again."
    )
    if not choices:
        raise unsettled
    for choice in choices:
        listing = queue.Listing(choice)
        for pause in commands.RETRY_PAUSES:
            if not listing.problem:
                break
            time.sleep(pause)
            listing = queue.Listing(choice)
        if listing.problem:
            raise unsettled
        if rows := listing.find(scripts):
            return rows[0]
    return None
