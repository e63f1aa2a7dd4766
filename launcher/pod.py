"""The first process of a node that starts by itself, as a pod does. See `resident_script`.

It does there what `launch` does on a laptop: it starts the guard, and shows the ranks' output.
"""

import contextlib
import dataclasses
import io
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from launcher.diagnosis import render
from launcher.diagnosis.quiet import circumstance
from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model import records
from launcher.model.job import Job
from launcher.model.report import make_report
from launcher.node.files import staging
from launcher.node.files.keeper import HandingIn
from launcher.node.process import SIGNALS
from launcher.node.service import Service
from launcher.present.console import Console
from launcher.present.follow import Follower
from launcher.registry import installed
from launcher.runs import fetched
from launcher.runs.directory import RunDir
from launcher.runs.feed import Feed
from launcher.runs.start import Start
from launcher.shipping import REPLACE_ME, RUN_FAILED

_RESULTS = 9
_LAST_WORDS = "/dev/termination-log"
"""If it stays empty, the end of the ranks' output is copied to the pod's status, for all to see."""
_MOST_RESULTS = 8 << 20  # Kubernetes shows only the last 10 MiB of a container's log
_FOR_A_CLIENT_TO_FINISH = 60
_FOR_A_CLIENT_WHEN_STOPPED = 5


def serve(source: str, run_dir: str) -> int:
    def read(name: str) -> bytes:
        return b"".join(path.read_bytes() for path in sorted(Path(source).glob(f"{name}*")))

    os.set_inheritable(_RESULTS, False)
    order = p.TO_NODE.decode(read("order"))
    assert isinstance(order, p.Order)
    job = records.load(Job, order.job)
    start = Start(RunDir(run_dir), job.resumed)
    pod = _Pod(start)
    try:
        start.path.mkdir(parents=True, exist_ok=True)
        for name in start.nodes.names():  # of the pod that this one replaces, on a volume
            start.nodes.leave(name)
        start.reopen()
        pod.run_job(staging.stage(start, order, io.BytesIO(read("code"))))
    except LaunchError as error:
        cause = circumstance("start_failed", f"on {os.uname().nodename}, {error}", "", 2)
        start.write_report(make_report(cause, 0, job.run_id))
        staging.leave_a_way_in(start)
    if report := start.report():
        pod.console.say(render.verdict(report, start.run.path))
        with contextlib.suppress(OSError), open(_LAST_WORDS, "r+") as file:
            file.write(f"launch: {report.state}\n")
    job_is_over = bool(report and report.final and not start.left_early.exists())
    if pod.handing_in:
        pod.handing_in.run(job_is_over)
    pod.hand_in_results()
    if not (report and job_is_over):
        return REPLACE_ME
    return 0 if report.state == "succeeded" else RUN_FAILED


class _Pod:
    def __init__(self, start: Start) -> None:
        self.start, self.console = start, Console.standard()
        self.guard: subprocess.Popen[bytes] | None = None
        self.is_stopped = False
        self.linger = 0.0
        self.handing_in: HandingIn | None = None
        for number in SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        self.is_stopped |= number == signal.SIGTERM
        if self.guard:
            self.guard.send_signal(number)

    def run_job(self, job: Job) -> None:
        if self.is_stopped:
            return
        placement = installed().backend(job.config.backend.name).place(job, os.environ)
        self.linger = placement.linger
        logs = dataclasses.replace(job.config.logs, console="all")
        follower = Follower(Feed(self.start.run), self.console, logs)
        follower.offset = self.start.run.read_events()[1]
        self.guard = staging.start(job)
        staging.leave_a_way_in(self.start)
        if self.is_stopped:  # while the guard was being started
            self.guard.terminate()
        while self.guard.poll() is None:
            if not follower.step():
                time.sleep(0.2)
        follower.step(final=True)
        self.handing_in = HandingIn(
            job, placement, lambda text: self.console.say(f"launch: {text}")
        )

    def hand_in_results(self) -> None:
        """This node's files end with it. So a client that is attached is let finish, and any other
        finds them in the log. Only if they are too large for that does the node wait for one."""
        self._wait_for_a_client(_FOR_A_CLIENT_TO_FINISH, only_if_attached=True)
        results = self._everything()
        if results is None and self.linger and not self.start.collected.exists():
            limit = render.duration(self.linger)
            self.console.say(f"launch: waiting up to {limit} for `launch` to fetch the logs")
            self._wait_for_a_client(self.linger, only_if_attached=False)
        with open(_RESULTS, "wb") as out:
            out.write(results or self._last_lines())

    def _everything(self) -> bytes | None:
        """What a client that has nothing would be sent. None if that is too much."""
        service = Service(self.start)
        data = bytearray(p.FROM_NODE.encode(service.holding()))
        for message in service.news():
            data += p.FROM_NODE.encode(message)
            if len(data) > _MOST_RESULTS:
                return None
        return bytes(data)

    def _last_lines(self) -> bytes:
        """The events, the report, and the end of each log as a file of its own."""
        service = Service(self.start)
        holding = service.holding()
        logs = [name for name in holding.files if fetched.is_appended_to(name)]
        messages: list[p.FromNode] = [holding]
        if not self.start.collected.exists():
            for name in logs:
                data = self.start.run.open_log(name).tail(_MOST_RESULTS // 2 // len(logs))
                messages.append(p.Chunk(f"{name}.end", 0, data, is_last=True))
        service.follow(p.Follow(0, holding.files))
        for message in service.news():
            if isinstance(message, p.Over) and not self.start.collected.exists():
                problem = "its logs were too large to outlast it; *.log.end have their last lines"
                message = dataclasses.replace(message, files={}, problem=problem)
            messages.append(message)
        return b"".join(map(p.FROM_NODE.encode, messages))

    def _wait_for_a_client(self, seconds: float, only_if_attached: bool) -> None:
        began = time.monotonic()
        while not self.start.collected.exists():
            limit = _FOR_A_CLIENT_WHEN_STOPPED if self.is_stopped else seconds
            if time.monotonic() - began > limit or (only_if_attached and not _is_a_relay_running()):
                return
            time.sleep(0.1 if only_if_attached else 1)


def _is_a_relay_running() -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-1:] == ["--relay"]:
                return True
    return False
