"""Start a guard in a process of its own, and be that process."""

import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

from launcher.model import protocol as p
from launcher.model import records
from launcher.model.job import Job
from launcher.model.program import AGENT_COMMAND, NO_JOB_THERE
from launcher.node.guard import Guard, LocalNode
from launcher.node.process import SIGNALS, AgentProcess, news_sockets, start_shielded
from launcher.registry import BROUGHT_PLUGINS
from launcher.runs.directory import RunDir
from launcher.runs.files import read_json, write_json
from launcher.runs.start import FIRST_GUARD, Start
from launcher.transport import link
from launcher.transport.command import Lines
from launcher.transport.socket import SocketLink
from launcher.worker.debug import swallow

_MOST_LOGS_IN_A_CALLER = 128  # each takes one of its descriptors


def start_in_the_background(job: Job, cwd: str | None) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that it goes on when whatever started it has ended."""
    start = Start.of(job)
    write_json(start.job_file, records.dump(job), private=True)
    with start.agent_log.open("ab") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        guard = start_shielded(job.agent_command, cwd=cwd, **streams)
    start.nodes.arrive(FIRST_GUARD, [guard.pid])
    return guard


def guard_a_stored_job(folder: str) -> int:
    """For a scheduler, or in the background. `folder` is the job's `own_dir`."""
    from launcher.shipping.agent import shipped_copy  # which a local job need not load

    start = Start.at(folder)
    if shipped_copy() and (start.path / "plugins").is_dir():
        os.environ[BROUGHT_PLUGINS] = str(start.path / "plugins")
    agent = AgentProcess(stdin=subprocess.DEVNULL)
    if (stored := read_json(start.job_file)) is None:
        agent.dismiss()
        if start.final_report():
            print("launch: this run has ended, or was given up; not running it", file=sys.stderr)
            return 0
        print(f"launch: no job waits in {folder}; is it shared with this node?", file=sys.stderr)
        return NO_JOB_THERE
    guard = Guard(records.load(Job, stored), agent)
    _pass_signals_to(guard)
    while True:
        link.wait([guard], 1)
        for message in guard.receive():
            if isinstance(message, p.Said):
                with swallow(OSError):
                    print(f"launch: {message.text}", file=sys.stderr)
            elif isinstance(message, p.Over):
                return message.report.exit_code if message.report else 1


def _pass_signals_to(guard: Guard) -> None:
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: guard.send(p.Signalled(signal=number)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


class GuardProcess(LocalNode):
    """For a caller that must not become a subreaper, or that runs several jobs at once. The job
    ends if the caller does."""

    def __init__(self, job: Job) -> None:
        news, theirs = news_sockets()
        with theirs:
            relay = theirs.fileno()
            command = [*AGENT_COMMAND, "-"]
            self.popen = start_shielded(command, stdin=subprocess.PIPE, pass_fds=[relay])
        assert self.popen.stdin
        socket = SocketLink(
            RunDir(job.run_dir), self.popen.stdin, news, most=_MOST_LOGS_IN_A_CALLER
        )
        super().__init__(secrets.token_hex(8), socket)
        self.number = job.resumed
        socket.send_first({"job": records.dump(job), "node": self.node, "relay": relay})

    def has_ended(self) -> bool:
        if self.popen.poll() is None:
            return False
        # An agent whose guard was killed stops its ranks, which keep their devices until then.
        nodes = Start(self.socket.run, self.number).nodes
        return self.popen.returncode >= 0 or not nodes.life([self.node]).is_at_work


class _Caller(link.Link):
    """The requests that come on stdin."""

    def __init__(self) -> None:
        self.lines, self.is_there = Lines(), True

    def read(self) -> Iterator[bytes]:
        data = os.read(0, 1 << 20)
        self.is_there = bool(data)
        yield from self.lines.feed(data)

    def descriptors(self) -> list[tuple[int, int]]:
        return [(0, select.POLLIN)] if self.is_there else []


def guard_for_a_caller() -> int:
    """The other end of a `GuardProcess`."""
    agent, caller = AgentProcess(stdin=subprocess.DEVNULL), _Caller()
    lines: list[bytes] = []
    while caller.is_there and not lines:
        lines += caller.read()
    if not lines:
        agent.dismiss()
        return 0
    order = json.loads(lines.pop(0))
    job, relay = records.load(Job, order["job"]), socket.socket(fileno=order["relay"])
    guard = Guard(job, agent, order["node"], relay)
    _pass_signals_to(guard)
    while not any(isinstance(message, p.Over) for message in guard.receive()):
        while lines:
            guard.send(p.TO_NODE.decode(lines.pop(0)))
        link.wait([guard, caller], 1)
        if caller.is_there and select.select([0], [], [], 0)[0]:
            lines += caller.read()
            if not caller.is_there:
                guard.send(p.Signalled(signal=signal.SIGTERM))
    return 0
