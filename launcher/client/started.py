"""Start jobs, and stay with each until it has ended."""

import dataclasses
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from launcher.client import create, resume
from launcher.client.run import Run
from launcher.diagnosis.quiet import circumstance
from launcher.errors import NO_MORE_PROCESSES, LaunchError
from launcher.model.job import Job, Status, Submission
from launcher.model.report import Report
from launcher.node.guard import OnThisMachine
from launcher.planning.prepare import check_runnable
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.registry import installed
from launcher.runs import account, presence, source
from launcher.runs.directory import STREAMS, RunDir, write_file, write_json
from launcher.runs.feed import Feed
from launcher.runs.routing import streams_for
from launcher.shipping import CODE_FILE
from launcher.worker.debug import swallow

_LINGER = 15  # how long a job may stay with its scheduler after its report


def check(job: Job) -> None:
    """Raise LaunchError for whatever would keep the job from starting. Nothing is made."""
    check_runnable(job, installed())
    create.check_free(job)


def start(
    jobs: Sequence[Job],
    terminal: tuple[int, ...] = (),
    files: Mapping[str, bytes] = {},
    wait: Callable[[str], None] | None = None,
) -> Iterator["StartedRun"]:
    """Submit jobs of one backend as one request. Those that are never asked for leave no trace.

    `terminal` is the streams that the console shows on one. `files` go into each `call` folder.
    `wait` is the request's.
    """
    backend = installed().backend(jobs[0].config.backend.name)
    waiting: list[Job] = []
    before: dict[str, dict[Path, bytes]] = {}
    sources = source.Recorder()
    try:
        for job in jobs:
            job = dataclasses.replace(job, terminal=() if backend.remote else terminal)
            before[job.run_dir] = resume.files_of(job)
            waiting.append(create.create(job, backend, files))
            waiting[-1] = backend.stage_code(waiting[-1])
            if backend.remote:
                create.store_for_nodes(waiting[-1])
        request = dataclasses.replace(backend.render_request(list(waiting)), wait=wait)
        for submission, asked in zip(backend.submit_request(request), jobs, strict=False):
            job = waiting.pop(0)
            directory = RunDir(job.run_dir)
            if backend.remote:
                info = directory.info() | {"handle": dict(submission.handle)}
                write_json(directory.path / "run.json", info)
            before.pop(job.run_dir, None)
            yield StartedRun(job, submission, sources.record(job, asked.config.job))
    finally:
        for job in waiting:
            _take_back(job)
        for path, data in (each for files in before.values() for each in files.items()):
            with swallow(OSError):
                write_file(path, data)


def _take_back(job: Job) -> None:
    directory = RunDir(job.run_dir)
    if job.config.run.dir is None:
        shutil.rmtree(directory.path, ignore_errors=True)
        return
    ours = [directory.reserve.name, directory.job_file.name, CODE_FILE]  # it is the user's folder
    for name in ours if job.config.run.reopen else [*ours, "run.json", "config.yaml"]:
        (directory.path / name).unlink(missing_ok=True)


class StartedRun(Run):
    """One that this process has submitted."""

    submission: Submission

    def __init__(self, job: Job, submission: Submission, recording: Future[None]) -> None:
        super().__init__(RunDir(job.run_dir), submission, is_new=True)
        self.job, self.info = job, self.directory.info()
        self.recording = recording
        self.earlier, self.offset = self.directory.before_resumption() if job.resumed else ([], 0)
        self.feed = Feed(self.directory)
        if isinstance(submission, OnThisMachine):
            self.feed, self.offset = submission.feed, 0
        self.follower: Follower | None = None
        self.printer: threading.Thread | None = None
        self.status = Status("running")
        self.report: Report | None = None
        self.stopped_by: int | None = None
        self.reported_at: float | None = None
        self.over = threading.Event()

    # Its console, which has a thread of its own because it may block.

    def show(
        self, console: Console, prefixes: Callable[[int, int], str] | None = None, label: str = ""
    ) -> None:
        """A `label` tells its lines from those of other runs on the same console."""
        job, node = self.job, self.submission.node
        self.follower = Follower(
            self.feed, console, job.config.logs, node, prefixes=prefixes, terminal=job.terminal
        )
        self.follower.offset, self.follower.label = self.offset, label
        self.printer = threading.Thread(target=self._print, args=[self.follower], daemon=True)
        try:
            self.printer.start()
        except RuntimeError:
            self.submission.cancel()
            raise LaunchError(f"{NO_MORE_PROCESSES}.") from None

    def _print(self, follower: Follower) -> None:
        pause = 0.01
        while not self.over.is_set():
            pause = 0.01 if follower.step() else min(pause * 1.2, 0.2)
            if not follower.behind:
                self.over.wait(pause + len(follower.tails) / 5000)
        follower.step(final=True)

    def _say(self, message: str) -> None:
        if self.follower:
            self.follower.messages.append(message)

    def finish_showing(self) -> None:
        """Once it has ended, wait until the console has shown all."""
        if self.printer:
            self.printer.join()
        self.recording.result()
        self.feed.close()

    # Its end.

    def poll(self, timeout: float) -> Report | None:
        """Wait up to `timeout` for the end."""
        if self.report:
            return self.report
        submission = self.submission
        submission.pause(timeout)
        if submission.label and self.reported_at is None and self.directory.final_report():
            self.reported_at = time.monotonic()
        status = submission.poll(soon=self.reported_at is not None)
        self.directory = self.feed.run  # which may have been moved
        for message in submission.messages():
            if not isinstance(submission, OnThisMachine):  # whose feed has them, in their place
                self._say(message)
        if status != self.status and status.state == "pending" and not self.reported_at:
            self._say(f"{submission.label} is pending: {status.reason or 'no reason yet'}")
        self.status = status
        if status.state != "ended" and self.reported_at is not None:
            if status.state == "pending" or time.monotonic() - self.reported_at > _LINGER:
                submission.cancel()
                status = Status("ended")
        if status.state == "ended":
            self.report = self._from_the_agent() or self._stopped(status) or self._conclude(status)
            self.over.set()
        return self.report

    def _from_the_agent(self) -> Report | None:
        if not (report := self.submission.report()):
            return None
        return account.completed(report, self.earlier + self.feed.events(self.offset)[0], self.info)

    def _stopped(self, status: Status) -> Report | None:
        """The report of a job that we have taken out of its queue."""
        if not self.stopped_by or status.kind != "cancelled" or self.directory.final_report():
            return None
        summary = f"cancelled by {signal.Signals(self.stopped_by).name}"
        return self._write_report(circumstance("cancelled", summary, "", 128 + self.stopped_by))

    def stop(self, number: int) -> None:
        """Ask the job to end. A second Ctrl-C kills it."""
        again, self.stopped_by = self.stopped_by is not None, number
        if again and number == signal.SIGINT:
            self.kill()
        elif not self.submission.signal(number):
            if self.status.state != "pending" and presence.is_anyone_at_work(self.directory):
                self.directory.request("cancel", signal=number)
            else:  # no agent is there yet to read a request
                self.submission.cancel()

    def kill(self) -> None:
        self.submission.cancel()

    def pass_on(self, number: int) -> None:
        if not self.submission.signal(number):
            self.directory.request("signal", signal=number)

    def discard_unwanted_logs(self) -> None:
        """A stream that is routed to the console alone has had a file too, in case of a failure."""
        logs, node = self.job.config.logs, self.submission.node
        events = self.events() if logs.file != "all" else []
        for event in (event for event in events if event["event"] == "attempt_started"):
            first = 0
            for each in event["nodes"]:
                for local in range(each["processes"] if node in (None, each["id"]) else 0):
                    kept = streams_for(logs.file, first + local if logs.by == "rank" else local)
                    for stream in (stream for stream in STREAMS if not kept & stream):
                        log = RunDir("").log(event["attempt"], first + local, stream)
                        self.directory.open_log(log).remove()
                first += each["processes"]
