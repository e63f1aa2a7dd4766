"""The other process on each node: it outlives the agent, and cleans up if the agent is killed."""

import contextlib
import os
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from launcher.model import protocol as p
from launcher.model import records
from launcher.model.evidence import OUR_BUG, Cause
from launcher.model.job import Job
from launcher.model.report import make_report, signal_name
from launcher.node import lease
from launcher.node.process import AgentProcess, raise_descriptor_limit
from launcher.node.ranks import tree
from launcher.runs import spool, transcript
from launcher.runs.directory import RunDir, terminal_copy
from launcher.runs.log import Log
from launcher.runs.start import Start
from launcher.transport.link import Link
from launcher.transport.socket import SharedLog, SocketLink
from launcher.worker.debug import swallow
from launcher.worker.kernel import adopt_orphans

_FOR_KILL_TO_WORK = 10


class LocalNode(Link):
    """A node that this process has started. Its `Over` comes when all its processes have ended."""

    wakes_for_signals = False

    def __init__(self, node: str, socket: SocketLink) -> None:
        self.node, self.socket = node, socket
        self.ending = p.Over()

    def send(self, message: p.ToNode) -> None:
        self.socket.send(message)

    def receive(self) -> Iterator[p.FromNode]:
        has_ended = self.has_ended()
        yield from self.news()
        if has_ended:
            self.clean_up()
        yield self.ending if has_ended else p.Alive()

    def news(self) -> Iterator[p.FromNode]:
        for message in self.socket.receive():
            if isinstance(message, p.Over):
                self.ending = message
            elif not isinstance(message, p.Events):
                yield message

    def descriptors(self) -> list[tuple[int, int]]:
        return self.socket.descriptors()

    def has_ended(self) -> bool:
        raise NotImplementedError

    def clean_up(self) -> None:
        """Once it has ended. It may be called again."""


class Guard(LocalNode):
    """Makes this process a subreaper, so it is only for processes that are ours."""

    wakes_for_signals = True

    def __init__(
        self,
        job: Job,
        agent: AgentProcess,
        node: str | None = None,
        relay: socket.socket | None = None,
    ) -> None:
        """`relay` gets a copy of the agent's news."""
        link = SocketLink(RunDir(job.run_dir), agent.requests, agent.news, relay)
        super().__init__(node or secrets.token_hex(8), link)
        self.job, self.agent = job, agent
        self.is_clean = False
        self.strangers = {child.pid for child in psutil.Process().children(recursive=True)}
        with swallow(OSError):
            Start.of(job).nodes.arrive(self.node, [os.getpid(), agent.popen.pid])
        adopt_orphans()
        raise_descriptor_limit()
        self.wake, self.waker = socket.socketpair()
        for end in (self.wake, self.waker):
            end.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno(), warn_on_full_buffer=False)
        link.send_first({"job": records.dump(job), "node": self.node, "limits": agent.limits})
        if job.config.topology.all_nodes > 1:
            threading.Thread(target=self._watch_the_lease, daemon=True).start()

    def descriptors(self) -> list[tuple[int, int]]:
        """A signal ends a wait too."""
        if self.is_clean:
            return []
        return [(self.agent.news.fileno(), select.POLLIN), (self.wake.fileno(), select.POLLIN)]

    def has_ended(self) -> bool:
        with contextlib.suppress(OSError):
            self.wake.recv(4096)
        if os.getpid() == 1:  # every orphan of the container is ours
            self._reap({self.agent.popen.pid})
        if self.socket.has_hung_up:
            self.agent.popen.wait()
        return self.agent.popen.poll() is not None

    def _watch_the_lease(self) -> None:
        def on_expiry() -> None:
            if processes := tree.descendants(self.strangers):
                tree.send(processes, signal.SIGKILL)
                text = (
                    f"the agent on {socket.gethostname()} is frozen or cut off, so its ranks have "
                    "been killed: the other nodes may be going on without it"
                )
                self.socket.speak_for_the_agent(p.Said(text))

        lease.watch(self.agent.lease, lambda: self.is_clean, on_expiry)
        os.close(self.agent.lease)

    def _reap(self, spare: set[int]) -> None:
        for child in psutil.Process().children():
            if child.pid not in spare:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def clean_up(self) -> None:
        if self.is_clean:
            return
        self.is_clean = True
        if code := self.agent.popen.returncode:
            self._kill_the_ranks()
            self._finish_the_logs()
            self._account_for(code)
        signal.set_wakeup_fd(-1)
        for end in (self.wake, self.waker):
            end.close()
        if self.job.config.topology.all_nodes == 1:
            os.close(self.agent.lease)

    def _kill_the_ranks(self) -> None:
        give_up = time.monotonic() + _FOR_KILL_TO_WORK  # one may be stuck in the kernel
        while (left := tree.descendants(self.strangers)) and time.monotonic() < give_up:
            tree.send(left, signal.SIGKILL)
            time.sleep(0.01)
        self._reap(self.strangers)

    def _finish_the_logs(self) -> None:
        """We hold the ranks' pipes and spools too, so nothing was lost with the agent."""
        with self.socket.lock:
            for name, log in self.socket.logs.items():
                with swallow(OSError):
                    self._empty_its_source(name, log)
            for name, log in self.socket.logs.items():
                with swallow(OSError):
                    _save(log.spool, self.socket.run.open_log(name))

    def _empty_its_source(self, name: str, log: SharedLog) -> None:
        if log.source is None:
            return
        data, is_terminal = b"", os.isatty(log.source)
        with contextlib.suppress(OSError):  # how a terminal's stream ends
            while chunk := os.read(log.source, 65536):
                data += chunk
        if is_terminal:
            if copy := self.socket.logs.get(str(terminal_copy(Path(name)))):
                spool.append(copy.spool, data)
            lines = transcript.Transcript()
            lines.feed(data)
            data = transcript.plain(lines.finish())
        spool.append(log.spool, data)

    def _account_for(self, code: int) -> None:
        """Give the report in place of an agent that has died."""
        run, host = self.socket.run, socket.gethostname()
        if code < 0:
            summary = f"the launcher's agent on {host} was killed by {signal_name(-code)}"
            advice = "No rank is at fault. If nobody killed it, look at the kernel's log."
            cause = Cause(
                "node_lost", (), summary, hosts=(host,), advice=advice, exit_code=128 - code
            )
        else:
            bug = self.ending.problem or f"exit {code}"
            summary = f"the agent on {host} hit a bug in launch: {bug}"
            cause = Cause("internal_error", (), summary, hosts=(host,), advice=OUR_BUG)
        attempts = max(run.attempts(), default=-1) + 1
        report = self.ending.report or make_report(cause, attempts, self.job.run_id)
        self.ending = p.Over(report)
        self.socket.speak_for_the_agent(self.ending)
        with swallow(OSError):
            is_alone = self.job.config.topology.all_nodes == 1
            Start(run, self.job.resumed).leave(self.node, report, job_is_over=is_alone)


def _save(source: int, log: Log) -> None:
    """Add to a log's file what only its spool has."""
    log.path.parent.mkdir(parents=True, exist_ok=True)
    log.append(b"")
    offset = max(log.stat()[0], spool.start(source))
    while data := spool.read(source, offset):
        offset += log.append(data)
