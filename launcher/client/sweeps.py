"""Make a sweep. Only one command at a time runs a sweep, and `launch cancel` can reach it."""

import dataclasses
import os
import secrets
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.client import create, trust
from launcher.client.stored import for_a_rerun
from launcher.client.waiting import waiting_for
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model.job import Job
from launcher.planning.prepare import STAND_IN_ID
from launcher.registry import installed
from launcher.runs import presence
from launcher.runs.redact import Redactor
from launcher.runs.start import Start
from launcher.runs.sweep import TRIAL, SweepDir, Trial
from launcher.transport.mailbox import Mailbox, MailboxLink
from launcher.worker.debug import swallow

_FOR_AN_ANSWER = 10
_BETWEEN_LOOKS = 0.5


def check_folders(jobs: Sequence[Job]) -> None:
    folders = [job.run_dir for job in jobs if job.config.run.dir]
    if len(set(folders)) == len(folders):
        return
    if jobs[0].config.topology.node_rank is not None:
        raise LaunchError(
            "this `launch` is one node of a job, as under mpirun or srun, so it cannot run a "
            "sweep. Start the nodes once for each trial."
        )
    raise LaunchError("the jobs of a sweep cannot share run.dir. Set run.root instead.")


def new(jobs: Sequence[Job]) -> SweepDir:
    common = set.intersection(*(set(job.overrides) for job in jobs)) if jobs[1:] else set()
    trials = []
    for job in jobs:
        redact = Redactor(job.config)
        own = tuple(word for word in job.overrides if word not in common)
        wanted_dir = None if Path(job.run_dir).name == STAND_IN_ID else job.run_dir
        trials.append(Trial(redact(own), redact(job.overrides), None, wanted_dir))
    name = f"sweep-{create.fresh_name(jobs[0].config.job.name or '')}"
    sweep = SweepDir(Path(jobs[0].run_dir).with_name(name))
    try:
        create.make_ignored_by_git(sweep.path)
        sweep.create(trials, [for_a_rerun(job) for job in jobs])
    except OSError as error:
        raise LaunchError(
            f"cannot write {sweep.path}: {error.strerror}. Set run.root to a place that can be "
            "written."
        ) from None
    return sweep


def as_trial(job: Job, number: int, sweep: SweepDir) -> Job:
    """The variable is in the config, so that a trial that is resumed alone still has it."""
    env = {TRIAL: str(number + 1)}
    config = job.config.with_programs(lambda each: dataclasses.replace(each, env=each.env | env))
    return dataclasses.replace(job, config=config, sweep=str(sweep.path.absolute()))


def is_queued(jobs: Iterable[Job]) -> bool:
    """Whether a scheduler takes them all at once."""
    return all(installed().backend(job.config.backend.name).queues(job) for job in jobs)


def with_detach(job: Job, detach: bool) -> Job:
    if bool(job.config.backend.extra.get("detach")) == detach:
        return job
    return dataclasses.replace(job, config=job.config.with_backend_keys({"detach": detach}))


def still_going(sweep: SweepDir) -> LaunchError:
    name = short(sweep.path)
    return LaunchError(f"{name} is still going. Wait for it, or run `launch cancel {name}`.")


class Claim:
    def __init__(self, sweep: SweepDir) -> None:
        """Raises LaunchError if another command runs the sweep."""
        earlier, self.name = sweep.starts(), f"client-{secrets.token_hex(4)}"
        self.start = Start(sweep.as_a_run, earlier[-1].number + 1 if earlier else 0)
        if sweep.is_being_run() or not self.start.claim(self.name):
            raise still_going(sweep)
        trust.store(self.start, trust.Submitted())
        self.looked_at = self.shown_at = time.monotonic()
        self.is_cancelled = False

    def pass_to(self, pid: int) -> None:
        self.start.starters.arrive(self.name, [pid])

    def has_just_been_cancelled(self) -> bool:
        """Call this often. It also shows other machines that the sweep is going on."""
        now, mailbox = time.monotonic(), Mailbox(self.start.mail)
        if now - self.shown_at >= presence.REFRESH_EVERY:
            self.shown_at = now
            with swallow(OSError):
                self.pass_to(os.getpid())
        if self.is_cancelled or now - self.looked_at < _BETWEEN_LOOKS:
            return False
        self.looked_at = now
        for ask in mailbox.waiting():
            self.is_cancelled = True
            with swallow(OSError):
                mailbox.answer(p.Answer(ask.id))
        return self.is_cancelled

    def release(self) -> None:
        with swallow(OSError):
            self.start.starters.leave(self.name)


def stop_whatever_runs(sweep: SweepDir) -> bool:
    """Returns False if the command that runs the sweep does not answer."""
    if not sweep.is_being_run():
        return True
    link, deadline = MailboxLink(sweep.starts()[-1]), time.monotonic() + _FOR_AN_ANSWER
    link.send(p.Cancel())
    with waiting_for("the command that runs the sweep to answer"):
        while sweep.is_being_run() and not link.answers():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True
