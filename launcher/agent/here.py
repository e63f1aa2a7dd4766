"""Run a node on this machine: inside `launch`, for a scheduler, or for a Python caller."""

import json
import os
import secrets
import select
import signal
import subprocess
import sys
from typing import Any

from launcher.agent.guard import Guard
from launcher.agent.process import SIGNALS, AgentProcess, start_shielded
from launcher.model import records
from launcher.model.job import Job, Status, Submission
from launcher.model.program import AGENT_COMMAND
from launcher.runs.directory import RunDir, read_json
from launcher.worker.debug import swallow

guard_in_this_process = False
"""`launch` sets this. A program that calls the API must not be made a subreaper."""


def start_here(job: Job) -> Submission:
    if not guard_in_this_process:
        return _GuardProcess(job)
    agent, AgentProcess.spare = AgentProcess.spare or AgentProcess(), None
    return Guard(job, agent)


class _GuardProcess(Submission):
    def __init__(self, job: Job) -> None:
        self.node = secrets.token_hex(8)
        self.popen = start_shielded([*AGENT_COMMAND, "-"], stdin=subprocess.PIPE)
        self._order({"job": records.dump(job), "node": self.node})

    def _order(self, message: object) -> None:
        assert self.popen.stdin
        with swallow(OSError, ValueError):
            self.popen.stdin.write(json.dumps(message).encode() + b"\n")
            self.popen.stdin.flush()

    def poll(self, soon: bool) -> Status:
        if self.popen.poll() is None:
            return Status("running")
        assert self.popen.stdin
        with swallow(OSError):
            self.popen.stdin.close()
        return Status("ended")

    def signal(self, number: int) -> bool:
        self.popen.send_signal(number)
        return True

    def cancel(self) -> None:
        self._order("kill")


def stand_guard(where: str) -> int:
    agent = AgentProcess(stdin=subprocess.DEVNULL)
    tied = where == "-"
    orders: dict[str, Any] = (
        json.loads(sys.stdin.readline()) if tied else {"job": read_json(RunDir(where).job_file)}
    )
    if orders["job"] is None:
        agent.dismiss()
        print(f"launch: no job waits in {where}; is it shared with this node?", file=sys.stderr)
        return 0 if RunDir(where).final_report() else 97
    guard = Guard(records.load(Job, orders["job"]), agent, orders.get("node"))
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: guard.signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    while True:
        guard.pause(0.2 if tied else 1)
        ended = guard.poll(soon=False).state == "ended"
        for message in guard.messages():
            with swallow(OSError):
                print(f"launch: {message}", file=sys.stderr)
        if ended:
            report = guard.report() or guard.run.report()
            return report.exit_code if report else 1
        if tied and select.select([0], [], [], 0)[0]:
            if os.read(0, 4096):
                guard.cancel()
            else:  # our caller is gone
                tied = False
                guard.signal(signal.SIGTERM)
