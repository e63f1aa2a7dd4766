"""A node that starts by itself, as a pod does. See `shipping.resident_script`."""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO

import psutil

from launcher.diagnosis import render
from launcher.diagnosis.quiet import circumstance
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.job import Job
from launcher.model.report import make_report
from launcher.node.files import staging
from launcher.node.process import SIGNALS
from launcher.node.relay import Relay
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.registry import installed
from launcher.runs.directory import RunDir
from launcher.runs.feed import Feed
from launcher.shipping import REPLACE_ME, RUN_FAILED
from launcher.shipping.order import Order
from launcher.transport import stream

_RESULTS = 9
_MOST_RESULTS = 8 << 20  # Kubernetes shows only the last 10 MiB of a container's log
_FOR_A_CLIENT_TO_FINISH = 60
_FOR_A_CLIENT_WHEN_STOPPED = 5


def serve(source: str, run_dir: str) -> int:
    def parcel(name: str) -> bytes:
        return b"".join(path.read_bytes() for path in sorted(Path(source).glob(f"{name}*")))

    os.set_inheritable(_RESULTS, False)
    run, order = RunDir(run_dir), records.load(Order, json.loads(parcel("order")))
    node = _Resident(run, records.load(Job, order.job))
    try:
        node.run_job(staging.stage(run, order, io.BytesIO(parcel("code"))))
    except LaunchError as error:
        cause = circumstance("start_failed", f"on {node.host}, {error}", "", 2)
        run.write_report(make_report(cause, 0, node.job.run_id))
        staging.leave_a_way_in(run)
    if report := run.report():
        node.console.say(render.verdict(report, run.path))
    node.hand_in_results()
    if not (report and report.final) or run.left_early.exists():
        return REPLACE_ME
    return 0 if report.state == "succeeded" else RUN_FAILED


class _Resident:
    def __init__(self, run: RunDir, job: Job) -> None:
        self.run, self.job, self.console = run, job, Console.standard()
        self.placement = installed().backend(job.config.backend.name).place(job, os.environ)
        self.host = self.placement.host or os.uname().nodename
        self.guard: subprocess.Popen[bytes] | None = None
        self.stopped_at: float | None = None
        for number in SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            self.stopped_at = time.monotonic()
        if self.guard:
            self.guard.send_signal(number)

    def run_job(self, job: Job) -> None:
        if self.stopped_at:
            return
        logs = dataclasses.replace(job.config.logs, console="all")
        follower = Follower(Feed(self.run), self.console, logs)
        follower.offset = self.run.read_events()[1]
        self.guard = staging.start(self.run, job)
        while self.guard.poll() is None:
            if not follower.step():
                time.sleep(0.2)
        follower.step(final=True)

    def hand_in_results(self) -> None:
        """This node's files end with it. So a client that is attached is let finish, and any other
        finds them in the log. Only if they are too large for that does the node wait for one."""
        self._wait_for_a_client(_FOR_A_CLIENT_TO_FINISH, only_if_attached=True)
        with self._results() as results:
            is_too_large = results.tell() > _MOST_RESULTS
        if is_too_large and self.placement.linger:
            limit = render.duration(self.placement.linger)
            self.console.say(f"launch: waiting up to {limit} for `launch` to fetch the logs")
            self._wait_for_a_client(self.placement.linger, only_if_attached=False)
        with self._results() as results, open(_RESULTS, "wb") as out:
            results.seek(0)
            shutil.copyfileobj(results, out)

    def _results(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.run.path)  # noqa: SIM115

        def write(message: stream.FromNode) -> None:
            file.write(stream.FROM_NODE.encode(message))

        Relay(self.run, {}, write).send_news(with_files=not self.run.collected.exists())
        return file

    def _wait_for_a_client(self, seconds: float, only_if_attached: bool) -> None:
        began = time.monotonic()
        while not self.run.collected.exists() and (not only_if_attached or _is_a_relay_running()):
            limit = _FOR_A_CLIENT_WHEN_STOPPED if self.stopped_at else seconds
            if time.monotonic() - began > limit:
                return
            time.sleep(0.1 if only_if_attached else 1)


def _is_a_relay_running() -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-1:] == ["--relay"]:
                return True
    return False
