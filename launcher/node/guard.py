"""The other process on each node: it outlives the agent, and cleans up if the agent is killed."""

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

from launcher.model import records
from launcher.model.evidence import OUR_BUG, Cause
from launcher.model.job import Job, Status, Submission
from launcher.model.report import Report, make_report, signal_name
from launcher.node.process import AgentProcess, raise_descriptor_limit
from launcher.node.ranks import tree
from launcher.runs import presence, spool, transcript
from launcher.runs.directory import RunDir, terminal_copy
from launcher.runs.feed import AgentFeed, SharedLog
from launcher.runs.log import Log
from launcher.worker.debug import swallow
from launcher.worker.kernel import adopt_orphans

_FOR_KILL_TO_WORK = 10


class OnThisMachine(Submission):
    """A node whose console needs no disk, because it has the agent's feed."""

    feed: AgentFeed

    def messages(self) -> list[str]:
        said, self.feed.said = self.feed.said, []
        return said

    def report(self) -> Report | None:
        return self.feed.report


class Guard(OnThisMachine):
    """Makes this process a subreaper, so it is only for processes that are ours."""

    longest_pause = 1

    def __init__(
        self,
        job: Job,
        agent: AgentProcess,
        node: str | None = None,
        relay: socket.socket | None = None,
    ) -> None:
        """`relay` gets a copy of the agent's news."""
        self.job, self.agent = job, agent
        self.node: str = node or secrets.token_hex(8)
        self.feed = AgentFeed(RunDir(job.run_dir), agent.news, relay)
        self.ended = False
        self.strangers = {child.pid for child in psutil.Process().children(recursive=True)}
        with swallow(OSError):
            presence.arrive(self.feed.run, self.node, [os.getpid(), agent.popen.pid])
        adopt_orphans()
        raise_descriptor_limit()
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
            self.feed.update()
            if os.getpid() == 1:  # every orphan of the container is ours
                self._reap({self.agent.popen.pid})
            if code is not None:
                self.ended = True
                self._clean_up(code)
        return Status("ended" if self.ended else "running")

    def signal(self, number: int) -> bool:
        self.agent.popen.send_signal(number)
        return True

    def cancel(self) -> None:
        self._order({"kill": True})

    def _reap(self, spare: set[int]) -> None:
        for child in psutil.Process().children():
            if child.pid not in spare:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def _clean_up(self, code: int) -> None:
        if code != 0:
            self._kill_the_ranks()
            self._finish_the_logs()
            self._account_for(code)
        with swallow(OSError):
            self.agent.orders.close()
        signal.set_wakeup_fd(-1)
        for sock in (self.wake, self.waker):
            sock.close()

    def _kill_the_ranks(self) -> None:
        give_up = time.monotonic() + _FOR_KILL_TO_WORK  # one may be stuck in the kernel
        while (left := tree.descendants(self.strangers)) and time.monotonic() < give_up:
            tree.send(left, signal.SIGKILL)
            time.sleep(0.01)
        self._reap(self.strangers)

    def _finish_the_logs(self) -> None:
        """We hold the ranks' pipes and spools too, so nothing was lost with the agent."""
        with self.feed.lock:
            for name, log in self.feed.logs.items():
                with swallow(OSError):
                    self._empty_its_source(name, log)
            for name, log in self.feed.logs.items():
                with swallow(OSError):
                    _save(log.spool, self.feed.run.open_log(name))

    def _empty_its_source(self, name: str, log: SharedLog) -> None:
        if log.source is None:
            return
        data, is_terminal = b"", os.isatty(log.source)
        with contextlib.suppress(OSError):  # how a terminal's stream ends
            while chunk := os.read(log.source, 65536):
                data += chunk
        if is_terminal:
            if copy := self.feed.logs.get(str(terminal_copy(Path(name)))):
                spool.append(copy.spool, data)
            lines = transcript.Transcript()
            lines.feed(data)
            data = transcript.plain(lines.finish())
        spool.append(log.spool, data)

    def _account_for(self, code: int) -> None:
        run, host = self.feed.run, socket.gethostname()
        if code < 0:
            summary = f"the launcher's agent on {host} was killed by {signal_name(-code)}"
            advice = "No rank is at fault. If nobody killed it, look at the kernel's log."
            cause = Cause(
                "node_lost", (), summary, hosts=(host,), advice=advice, exit_code=128 - code
            )
        else:
            summary = (
                f"the agent on {host} hit a bug in launch: {self.feed.crash or f'exit {code}'}"
            )
            cause = Cause("internal_error", (), summary, hosts=(host,), advice=OUR_BUG)
        report = self.feed.report or make_report(cause, len(run.attempts()), self.job.run_id)
        self.feed.conclude(report)
        with swallow(OSError):
            presence.leave(run, self.node, report, self.job.config.topology.all_nodes == 1)


def _save(source: int, log: Log) -> None:
    """Add to a log's file what only its spool has."""
    log.path.parent.mkdir(parents=True, exist_ok=True)
    log.append(b"")
    offset = max(log.stat()[0], spool.start(source))
    while data := spool.read(source, offset):
        offset += log.append(data)
