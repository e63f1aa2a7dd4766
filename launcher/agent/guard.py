"""The other half of each node: it outlives the agent, and cleans up if the agent is killed."""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import time
from pathlib import Path

import psutil

from launcher.agent import tree
from launcher.agent.process import AgentProcess, raise_descriptor_limit
from launcher.diagnosis.verdict import circumstance
from launcher.model import records
from launcher.model.job import Job, Status, Submission
from launcher.model.report import Report, make_report, signal_name
from launcher.runs import transcript
from launcher.runs.directory import RunDir, terminal_copy
from launcher.worker.debug import swallow
from launcher.worker.kernel import adopt_orphans


class Guard(Submission):
    """Makes this process a subreaper, so it is only for processes that are ours."""

    longest_pause = 1

    def __init__(self, job: Job, agent: AgentProcess, node: str | None = None) -> None:
        self.job, self.agent, self.run = job, agent, RunDir(job.run_dir)
        self.node = node or secrets.token_hex(8)
        self.alive = self.run.hold()
        self.pipes: dict[int, str] = {}
        self.said: list[str] = []
        self.own_report: Report | None = None
        self.ended = False
        self.strangers = {child.pid for child in psutil.Process().children(recursive=True)}
        adopt_orphans()
        raise_descriptor_limit()
        agent.news.setblocking(False)
        self.wake, self.waker = socket.socketpair()
        self.waker.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno(), warn_on_full_buffer=False)
        self._order({"job": records.dump(job), "node": self.node, "limits": agent.limits})

    def _order(self, message: dict[str, object]) -> None:
        with swallow(OSError, ValueError):
            self.agent.orders.write(json.dumps(message).encode() + b"\n")
            self.agent.orders.flush()

    def pause(self, timeout: float) -> None:
        """A signal ends the wait too."""
        waiting = select.poll()
        for sock in (self.agent.news, self.wake):
            waiting.register(sock, select.POLLIN)
        for fd, flags in waiting.poll(timeout * 1000):
            if fd == self.wake.fileno():
                self.wake.recv(4096)
            elif flags & select.POLLHUP:
                self.agent.popen.wait()

    def poll(self, soon: bool) -> Status:
        if not self.ended:
            code = self.agent.popen.poll()
            self._read_news()
            if code is not None:
                self.ended = True
                self._clean_up(code)
        return Status("ended" if self.ended else "running")

    def signal(self, number: int) -> bool:
        self.agent.popen.send_signal(number)
        return True

    def cancel(self) -> None:
        self._order({"kill": True})

    def messages(self) -> list[str]:
        said, self.said = self.said, []
        return said

    def report(self) -> Report | None:
        return self.own_report

    def _read_news(self) -> None:
        with swallow(OSError), contextlib.suppress(BlockingIOError):
            while (received := socket.recv_fds(self.agent.news, 1 << 18, 2))[0]:
                news = json.loads(received[0])
                self.said += news.get("say", [])
                for fd, path in zip(received[1], news.get("pipes", ()), strict=False):
                    os.set_inheritable(fd, False)
                    self.pipes[fd] = path
                if "release" in news:
                    self._release()
                if "report" in news:
                    self.own_report = records.load(Report, news["report"])

    def _release(self) -> None:
        while self.pipes:
            os.close(self.pipes.popitem()[0])

    def _clean_up(self, code: int) -> None:
        if code != 0:
            while left := tree.descendants(self.strangers):
                tree.send(left, signal.SIGKILL)
                time.sleep(0.01)
            for child in psutil.Process().children():
                if child.pid not in self.strangers:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(child.pid, os.WNOHANG)
            # We hold the ranks' pipes too, so what the agent had not yet moved is still in them.
            for fd, path in self.pipes.items():
                with swallow(OSError):
                    _salvage(fd, Path(path))
            if not self.run.final_report():
                how = f"was killed by {signal_name(-code)}" if code < 0 else f"crashed ({code})"
                summary = f"the launcher's agent on {socket.gethostname()} {how}"
                advice = "No rank is at fault. If nobody killed it, look at the kernel's log."
                cause = circumstance("node_lost", summary, advice, 128 - code if code < 0 else 1)
                self.own_report = make_report(cause, len(self.run.attempts()), self.job.run_id)
        self._release()
        with swallow(OSError):
            self.agent.orders.close()
        signal.set_wakeup_fd(-1)
        for sock in (self.agent.news, self.wake, self.waker):
            sock.close()
        self.alive.close()
        if self.own_report and not self.run.is_held("coordinator") and not self.run.final_report():
            with swallow(OSError):
                self.run.write_report(self.own_report)


def _salvage(fd: int, log: Path) -> None:
    """Add what is left in a rank's pipe or terminal to its log."""
    data, is_terminal = b"", os.isatty(fd)
    with contextlib.suppress(OSError):  # how a terminal's stream ends
        while chunk := os.read(fd, 65536):
            data += chunk
    if is_terminal:
        with terminal_copy(log).open("ab") as copy:
            copy.write(data)
        lines = transcript.Transcript()
        lines.feed(data)
        data = transcript.plain(lines.finish())
    with log.open("ab") as file:
        file.write(data)
