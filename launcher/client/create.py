"""Make a job's run directory, or reopen it for another start."""

import contextlib
import dataclasses
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.client import trust
from launcher.client.stored import for_a_rerun
from launcher.diagnosis.render import short
from launcher.errors import LaunchError
from launcher.hookspecs import Backend
from launcher.model import records
from launcher.model.events import Resumed
from launcher.model.job import Job
from launcher.planning.prepare import STAND_IN_ID
from launcher.registry import installed
from launcher.runs import catalog, code, removal
from launcher.runs.directory import CONFIG, EVENTS, INFO, REPORT, RunDir
from launcher.runs.earlier import adopt
from launcher.runs.files import write_file, write_json
from launcher.runs.redact import Redactor
from launcher.runs.start import Start
from launcher.runs.sweep import TRIAL, SweepDir
from launcher.worker.debug import swallow

_RESERVE = 256 * 1024
_IGNORE_ALL = b"# Written by launch.\n*\n"
_NO_LIMIT = 1 << 62


def _is_shared(job: Job) -> bool:
    """Whether other nodes of the job may be started, by hand or by srun, in the same directory."""
    config = job.config
    return config.run.reopen or bool(config.topology.all_nodes > 1 and config.store.endpoint)


def _is_taken(job: Job) -> LaunchError:
    name = job.config.run.dir
    return LaunchError(
        f"{name} holds another run. Name a new run.dir, or leave it out to get one. "
        f"`launch resume {name}` goes on with that run."
    )


def check_free(job: Job) -> None:
    config, run = job.config, RunDir(job.run_dir)
    if config.job.snapshot and not job.shipment:
        code.checkout(config.job)
    if config.run.dir is None or config.run.reopen or not catalog.holds_a_run(run.path):
        return
    if _is_shared(job) and not run.is_of_an_earlier_release:
        start = Start.latest(run)
        if start.left_early.exists() or not start.report_file.exists():
            return  # it is going on, or a node that has left is coming back
    raise _is_taken(job)


def fresh_name(name: str) -> str:
    stem = re.sub(r"[^\w.-]+", "_", name).strip("._-")[:40] or "job"
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def make_ignored_by_git(folder: Path) -> None:
    """The folder above it ignores itself too, unless it has anything else of the user's."""
    root = folder.parent
    root.mkdir(parents=True, exist_ok=True)
    if (root / ".gitignore").exists():
        is_ours = (root / ".gitignore").read_bytes() == _IGNORE_ALL
    else:
        is_ours = all(map(catalog.is_ours, root.iterdir()))
    folder.mkdir()
    write_file((root if is_ours else folder) / ".gitignore", _IGNORE_ALL, keep=True)


class Draft:
    """A start that this process has claimed, until its job has been handed over or taken back."""

    def __init__(self, job: Job) -> None:
        self.job, self.is_resumed = job, job.resumed > 0
        self.starter = f"client-{secrets.token_hex(4)}"
        self.fresh_id = fresh_name(job.config.job.name or "")
        if job.sweep and not job.config.run.dir and Path(job.run_dir).name != STAND_IN_ID:
            self.fresh_id = Path(job.run_dir).name  # a future has been promised this folder
        path = job.run_dir if job.config.run.dir else Path(job.run_dir).with_name(self.fresh_id)
        self.run = RunDir(path)
        self.start = Start(self.run, job.resumed)
        self.is_ours_alone = False
        self.is_our_folder = not self.run.path.exists()
        self.before: dict[str, bytes] = {}
        """The record's files as they were before the run was resumed."""
        self.was_of_an_earlier_release = self.is_resumed and self.run.is_of_an_earlier_release

    def prepare(self, backend: Backend, files: Mapping[str, bytes]) -> None:
        """Give `job` its directory, id and secret. `files` go into the record's `call` folder."""
        with self.writing():
            self._claim()
            self._write_record(backend)
            trust.store(self.start, trust.Submitted(backend.name, backend.remote))
            self._add_what_nodes_need(backend, files)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LaunchError(
                f"cannot write the run directory {self.run.path}: {error.strerror}. Set run.root "
                "or run.dir to a place that can be written."
            ) from None

    def _claim(self) -> None:
        run = self.run
        if not self.job.config.run.dir:
            make_ignored_by_git(run.path)
        run.own.mkdir(parents=True, exist_ok=True)
        if self.is_resumed:
            return self._claim_the_next()
        adopt(run)
        removal.note_what_is_there(run)
        if not _is_shared(self.job):
            if not self._claim_one_of(range(1 << 30), lambda: not run.is_of_an_earlier_release):
                raise _is_taken(self.job)
            return
        if catalog.holds_a_run(run.path):
            self.start = Start(run, Start.latest(run).number)
        if not self.start.claim(self.starter):
            self.start.starters.arrive(self.starter, [os.getpid()])
        if self.start.left_early.exists() or self.job.config.run.reopen:
            self.start.reopen()
        if not self.start.nodes.life().may_be_at_work:  # a cancel there was for an earlier job
            shutil.rmtree(self.start.mail, ignore_errors=True)

    def _claim_the_next(self) -> None:
        first = self.job.resumed
        if not self._claim_one_of(
            range(first, 1 << 30), lambda: Start.latest(self.run).number >= first
        ):
            name = short(self.run.path)
            raise LaunchError(
                f"another command has just resumed {name}. See `launch status {name}`."
            )

    def _claim_one_of(self, numbers: range, has_been_started: Callable[[], bool]) -> bool:
        """A number is passed over only if whoever had claimed it died before starting anything."""
        for number in numbers:
            start = Start(self.run, number)
            if start.claim(self.starter):
                if has_been_started():
                    shutil.rmtree(start.path)
                    return False
                self.start, self.is_ours_alone = start, True
                return True
            if start.may_be_live() or has_been_started():
                break
        return False

    def _write_record(self, backend: Backend) -> None:
        job, run, config = self.job, self.run, self.job.config
        state = code.state(config.job, with_changes=backend.remote)
        facts = {
            "name": config.job.name,
            "backend": config.backend.name,
            "code": state,
            "queues": backend.queues(job),
            "max_fetch": backend.fetch_limit(config),
            "log_limit": config.logs.max_size,
            "overrides": Redactor(config)(list(job.overrides)),
            "start": self.start.number,
            "first_attempt": job.first_attempt,
        }
        if self.is_resumed:
            self._reopen(facts)
        else:
            info: dict[str, Any] = {
                "id": config.run.id or self.fresh_id,
                "token": secrets.token_hex(8),  # tells nodes whether they share this directory
                "created": time.time(),
            }
            if job.sweep:
                info["sweep"] = os.path.relpath(job.sweep, run.path)
            run.write(CONFIG, for_a_rerun(job).encode(), keep=not self.is_ours_alone)
            run.write_info(info | facts, keep=True)
        info = run.info()
        self.job = dataclasses.replace(
            job,
            run_id=info["id"],
            run_dir=str(run.path),
            resumed=self.start.number,
            code=state,
            token=info.get("token", ""),
        )

    def _reopen(self, facts: dict[str, Any]) -> None:
        """How the run had ended, and the config that it had, stay with its last attempt."""
        run, info, now = self.run, self.run.info(), time.time()
        earlier = Start.latest(run)
        sources = {name: run.record / name for name in (INFO, CONFIG, EVENTS)}
        sources[REPORT] = earlier.report_file
        self.before = {name: path.read_bytes() for name, path in sources.items() if path.exists()}
        for number in run.attempts()[-1:]:
            run.attempt(number).mkdir(exist_ok=True)
            for name in self.before.keys() & {REPORT, CONFIG}:
                write_file(run.attempt(number) / name, self.before[name], keep=True)
        adopt(run)
        earlier.job_file.unlink(missing_ok=True)  # should that job still be in some queue
        info.pop("handle", None)
        if info.get("log_limit") and not facts["log_limit"]:  # its earlier logs are still rotated
            facts = facts | {"log_limit": _NO_LIMIT}
        run.write_info(info | facts | {"resumed": [*info.get("resumed", ()), now]})
        run.write(CONFIG, for_a_rerun(self.job).encode())
        run.withdraw(REPORT)
        run.append_events(Resumed(time=now, run_id=info["id"]))

    def _add_what_nodes_need(self, backend: Backend, files: Mapping[str, bytes]) -> None:
        job, config = self.job, self.job.config
        write_file(self.start.reserve, os.urandom(_RESERVE))
        if job.shipment:
            from launcher.shipping.code import write_archive

            write_archive(job.shipment, self.start.code_file)
        elif config.job.snapshot:
            config = code.snapshot(config, self.run.path)
        secret, plugins = os.environ.get("LAUNCH_SECRET", ""), {}
        if backend.remote:
            secret = secret or secrets.token_hex(32)
            plugins = installed().used_by(config, job.frameworks)
        if plugins:
            from launcher.shipping.plugins import copy

            copy([installed().foreign[name] for name in plugins], self.start.path / "plugins")
        if job.sweep and (trial := config.job.env.get(TRIAL)):
            files = {**SweepDir(Path(job.sweep)).call(int(trial) - 1), **files}
        for name, data in files.items():
            (self.run.own / "call").mkdir(exist_ok=True)
            write_file(self.run.own / "call" / name, data, private=True)
        self.job = dataclasses.replace(job, config=config, secret=secret, plugins=plugins)

    def store_the_job(self) -> None:
        write_json(self.start.job_file, records.dump(self.job), private=True)

    def store_handle(self, handle: Mapping[str, Any]) -> bool:
        """Returns whether later commands will be able to use it."""
        submitted = trust.Submitted(self.job.config.backend.name, True, dict(handle))
        is_sealed = trust.store(self.start, submitted)
        self.run.write_info(self.run.info() | {"handle": Redactor(self.job.config)(dict(handle))})
        return is_sealed

    def hand_over(self) -> None:
        with swallow(OSError):
            self.start.starters.leave(self.starter)

    def take_back(self) -> None:
        """For a job that was not submitted after all. It removes only what this draft has made."""
        with contextlib.suppress(OSError):
            if self.is_ours_alone and self.is_resumed:
                self._put_back()
            elif self.is_ours_alone or not self.job.config.run.dir:
                removal.take_back(self.run, self.is_our_folder)
        self.hand_over()

    def _put_back(self) -> None:
        run = self.run
        if self.before and not run.is_of_an_earlier_release:
            run.cut_events(len(self.before.get(EVENTS, b"")))
            if REPORT in self.before:
                run.show(REPORT, self.before[REPORT])
            for name in (CONFIG, INFO):
                run.write(name, self.before[name])
        shutil.rmtree(run.own if self.was_of_an_earlier_release else self.start.path)
