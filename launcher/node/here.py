"""Run a node on this machine: inside `launch`, for a scheduler, or for a Python caller."""

import dataclasses
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from typing import Any

from launcher.model import records
from launcher.model.job import Job, Status, Submission
from launcher.model.program import AGENT_COMMAND, NO_JOB_THERE
from launcher.node.guard import Guard, OnThisMachine
from launcher.node.process import SIGNALS, AgentProcess, news_sockets, start_shielded
from launcher.runs import presence
from launcher.runs.directory import RunDir, read_json, write_json
from launcher.runs.feed import AgentFeed
from launcher.worker.debug import swallow

_MOST_LOGS_IN_A_CALLER = 128  # each takes one of its descriptors


def start_here(job: Job, detach: bool) -> Submission:
    if detach:
        return _Detached(job)
    if not AgentProcess.guard_here:
        return _GuardProcess(job)
    agent, AgentProcess.spare = AgentProcess.spare or AgentProcess(), None
    return Guard(job, agent)


class _Detached(Submission):
    detached = True

    def __init__(self, job: Job) -> None:
        self.run = RunDir(job.run_dir)
        self.guard = start_in_the_background(dataclasses.replace(job, terminal=()), cwd=None)

    def poll(self, soon: bool) -> Status:
        return Status("running" if self.guard.poll() is None else "ended")

    def signal(self, number: int) -> bool:
        self.guard.send_signal(number)
        return True

    def cancel(self) -> None:
        self.run.request("kill")


def start_in_the_background(job: Job, cwd: str | None) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that it goes on when whatever started it has ended."""
    run = RunDir(job.run_dir)
    write_json(run.job_file, records.dump(job), private=True)
    with run.agent_log.open("ab") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        guard = start_shielded(job.agent_command, cwd=cwd, **streams)
    presence.arrive(run, presence.STARTING, [guard.pid])
    return guard


class _GuardProcess(OnThisMachine):
    def __init__(self, job: Job) -> None:
        self.node = secrets.token_hex(8)
        news, theirs = news_sockets()
        with theirs:
            relay = theirs.fileno()
            self.popen = start_shielded(
                [*AGENT_COMMAND, "-"], stdin=subprocess.PIPE, pass_fds=[relay]
            )
        self.feed = AgentFeed(RunDir(job.run_dir), news, most=_MOST_LOGS_IN_A_CALLER)
        self._order({"job": records.dump(job), "node": self.node, "relay": relay})

    def _order(self, message: object) -> None:
        assert self.popen.stdin
        with swallow(OSError, ValueError):
            self.popen.stdin.write(json.dumps(message).encode() + b"\n")
            self.popen.stdin.flush()

    def poll(self, soon: bool) -> Status:
        is_running = self.popen.poll() is None
        self.feed.update()
        if is_running or self._outlives_its_guard():
            return Status("running")
        assert self.popen.stdin
        with swallow(OSError):
            self.popen.stdin.close()
        return Status("ended")

    def _outlives_its_guard(self) -> bool:
        """An agent whose guard was killed stops its ranks, which keep their devices until then."""
        return self.popen.returncode < 0 and presence.is_at_work(self.feed.run, str(self.node))

    def signal(self, number: int) -> bool:
        self.popen.send_signal(number)
        return True

    def cancel(self) -> None:
        self._order("kill")


def stand_guard(where: str) -> int:
    """`where` is a run directory, or "-" for a caller that gives its job on stdin."""
    agent = AgentProcess(stdin=subprocess.DEVNULL)
    has_caller = where == "-"
    orders: dict[str, Any]
    if has_caller:
        orders = json.loads(sys.stdin.readline())
    else:
        orders = {"job": read_json(RunDir(where).job_file)}
    if orders["job"] is None:
        agent.dismiss()
        print(f"launch: no job waits in {where}; is it shared with this node?", file=sys.stderr)
        return 0 if RunDir(where).final_report() else NO_JOB_THERE
    relay = socket.socket(fileno=orders["relay"]) if has_caller else None
    guard = Guard(records.load(Job, orders["job"]), agent, orders.get("node"), relay)
    for number in (*SIGNALS, *((signal.SIGTSTP, signal.SIGCONT) if has_caller else ())):
        signal.signal(number, lambda number, frame: guard.signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    while True:
        guard.pause(0.2 if has_caller else 1)
        ended = guard.poll(soon=False).state == "ended"
        for message in guard.messages() if relay is None else ():
            with swallow(OSError):
                print(f"launch: {message}", file=sys.stderr)
        if ended:
            report = guard.report()
            return report.exit_code if report else 1
        if has_caller and select.select([0], [], [], 0)[0]:
            if os.read(0, 4096):
                guard.cancel()
            else:
                has_caller = False
                guard.signal(signal.SIGTERM)
