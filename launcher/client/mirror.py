"""Keep the client's run directory up to date with nodes that have their own. See net/stream.py.

The mirror stands in for the agents there: it writes what they would, and takes the requests. So
everything else in the client works as it does with a shared disk. One process mirrors at a time.
"""

import atexit
import contextlib
import json
import os
import queue
import secrets
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from launcher.errors import LaunchError
from launcher.model.job import Route, Status, Submission
from launcher.model.records import Garbled
from launcher.net import stream
from launcher.net.handshake import version
from launcher.runs import presence
from launcher.runs.directory import RunDir, read_json
from launcher.worker.debug import swallow

_TRIES_TO_START = 3
_LONGEST_PAUSE = 10
_FOR_THE_OTHER_NODES = 5
"""To send what came before an attempt's end."""
_FOR_THE_UNREACHABLE = 25
"""Once the job has ended."""


@dataclass(eq=False)
class _Node:
    number: int
    route: Route
    has_the_job: bool
    process: "subprocess.Popen[bytes] | None" = None
    is_caught_up: bool = False
    failures: int = 0
    retry_at: float = 0
    events: set[str] = field(default_factory=set)
    over: stream.Over | None = None


@dataclass(frozen=True)
class _HungUp:
    last_words: str


class Mirrored(Submission):
    """A backend's submission, as seen through its routes."""

    def __init__(self, inner: Submission, run: RunDir, is_new: bool) -> None:
        """`is_new`: the nodes have yet to be given the job."""
        self.inner, self.run = inner, run
        self.handle, self.label, self.detached = inner.handle, inner.label, inner.detached
        self.nodes = [_Node(n, route, not is_new) for n, route in enumerate(inner.routes())]
        self.name = f"client-{secrets.token_hex(4)}"
        self.is_mirroring = False
        self.shown_at = 0.0
        self.incoming: queue.Queue[tuple[_Node, stream.FromNode | _HungUp]] = queue.Queue(64)
        self.written: set[str] = set()
        self.waiting: dict[str, tuple[dict[str, Any], float]] = {}
        self.said: list[str] = []
        self.job_ended_at: float | None = None
        self.status = Status("running")

    # As a Submission.

    def pause(self, timeout: float) -> None:
        if not self.is_mirroring:
            return time.sleep(timeout)
        with contextlib.suppress(queue.Empty):
            self._take(*self.incoming.get(timeout=timeout))

    def poll(self, soon: bool) -> Status:
        if self.status.state == "ended":
            return self.status
        if self.run.final_report() and not self.is_mirroring:
            return Status("ended")
        if self.is_mirroring or self._take_over():
            self._mirror(self.inner.poll(soon))
        return self.status

    def messages(self) -> list[str]:
        said, self.said = self.said, []
        return [*self.inner.messages(), *said]

    def cancel(self) -> None:
        self._forward("kill", {})
        self.inner.cancel()

    def catch_up(self) -> None:
        """Wait until each node has sent what it has, or could not be reached."""
        while self.poll(False).state == "running" and self.is_mirroring and not self._is_current():
            self.pause(0.05)

    # Mirroring.

    def _take_over(self) -> bool:
        if presence.is_anyone_at_work(self.run):
            return False
        presence.arrive(self.run, self.name, [os.getpid()])
        if presence.is_anyone_at_work(self.run, besides=self.name):  # two have come at once
            presence.leave(self.run, self.name)
            return False
        self.written = {_identity(event) for event in self.run.read_events()[0]}
        self.is_mirroring = True
        atexit.register(self._let_go)
        return True

    def _is_current(self) -> bool:
        return all(node.is_caught_up or node.failures or node.over for node in self.nodes)

    def _mirror(self, scheduled: Status) -> None:
        now = time.monotonic()
        if now - self.shown_at >= presence.REFRESH_EVERY:
            self.shown_at = now
            presence.arrive(self.run, self.name, [os.getpid()])
        if scheduled.state == "pending":
            self.status = scheduled
            return
        self.status = Status("running")
        for node in self.nodes:
            if node.process is None and node.over is None and now >= node.retry_at:
                self._connect(node)
        for _ in range(self.incoming.qsize()):
            self._take(*self.incoming.get())
        self._write_events(now)
        if any(node.is_caught_up for node in self.nodes):
            for action, fields in self.run.take_requests():
                self._forward(action, fields)
        left = [node for node in self.nodes if node.over is None]
        is_over = scheduled.state == "ended" or (
            self.job_ended_at is not None and now - self.job_ended_at > _FOR_THE_UNREACHABLE
        )
        if not left or (is_over and all(node.failures for node in left)):
            self._finish(scheduled)

    def _connect(self, node: _Node) -> None:
        sizes = {
            name: path.stat().st_size
            for path in (*self.run.path.glob("attempt_*/*"), *self.run.path.glob("attempt_*/*/*"))
            if stream.MIRRORED.fullmatch(name := str(path.relative_to(self.run.path)))
            and not path.name.startswith("filtered_")
        }
        job = None if node.has_the_job else read_json(self.run.job_file)
        files = self._files_for(node) if job else {}
        attach = stream.Attach(version(), node.route.run_dir, sizes, job, files)
        errors = tempfile.TemporaryFile()  # noqa: SIM115 (the reading thread closes it)
        try:
            node.process = subprocess.Popen(
                node.route.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the job, which has to be told of it
            )
        except OSError as error:
            errors.close()
            return self._hung_up(node, f"{node.route.command[0]}: {error.strerror}")
        arguments = node, node.process, attach, errors
        threading.Thread(target=self._read, args=arguments, daemon=True).start()

    def _files_for(self, node: _Node) -> dict[str, str]:
        paths = [self.run.path / "config.yaml", *self.run.path.glob("call/*")]
        files = {str(path.relative_to(self.run.path)): path.read_bytes() for path in paths}
        info = self.run.info()
        info.pop("handle", None)
        info["token"] = f"{info['token']}-{node.number}"  # it shares its directory with no other
        files["run.json"] = json.dumps(info).encode()
        return {name: stream.as_text(data) for name, data in files.items()}

    def _read(
        self,
        node: _Node,
        process: "subprocess.Popen[bytes]",
        attach: stream.Attach,
        errors: IO[bytes],
    ) -> None:
        """In a thread for each node. The queue is bounded, so a slow client slows the relay."""
        assert process.stdout
        _write(process, attach)
        with errors, process.stdout as lines:
            while line := lines.readline(stream.LINE_LIMIT):
                with swallow(Garbled):  # what a login prints, for instance
                    self.incoming.put((node, stream.FROM_NODE.decode(line)))
            process.wait()
            errors.seek(0)
            said = errors.read()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
        self.incoming.put((node, _HungUp(said or f"exit code {process.returncode}")))

    def _take(self, node: _Node, message: stream.FromNode | _HungUp) -> None:
        match message:
            case stream.Chunk():
                self._write_chunk(node, message)
            case stream.Events():
                for event in message.events:
                    node.events.add(identity := _identity(event))
                    if identity not in self.written:
                        self.waiting.setdefault(identity, (event, time.monotonic()))
            case stream.Said():
                self.said.append(f"{node.route.name}: {message.text}")
            case stream.CaughtUp():
                if node.failures and node.has_the_job:
                    self.said.append(f"{node.route.name} can be reached again")
                node.has_the_job, node.is_caught_up, node.failures = True, True, 0
            case stream.Over():
                node.over = message
                if message.problem:
                    self.said.append(message.problem)
                if message.report and not message.is_its_own and self.job_ended_at is None:
                    self.job_ended_at = time.monotonic()
            case _HungUp():
                self._hung_up(node, message.last_words)

    def _hung_up(self, node: _Node, why: str) -> None:
        if node.process and node.process.stdin:
            with swallow(OSError):
                node.process.stdin.close()
        node.process, node.is_caught_up = None, False
        if node.over:
            return
        node.failures += 1
        node.retry_at = time.monotonic() + min(_LONGEST_PAUSE, 0.2 * 2 ** min(node.failures, 10))
        problem = f"cannot reach {node.route.name}: {why}"
        if not node.has_the_job and node.failures >= _TRIES_TO_START:
            self._take(node, stream.Over(problem=problem))
        elif node.has_the_job and node.failures == 1:
            self.said.append(f"{problem}. The job does not depend on that, and we keep trying.")

    def _write_chunk(self, node: _Node, chunk: stream.Chunk) -> None:
        if not stream.MIRRORED.fullmatch(chunk.name):
            raise LaunchError(f"{node.route.name} has sent a file that is no part of a run")
        path = self.run.path / chunk.name
        if path.name.startswith("filtered_") and len(self.nodes) > 1:
            path = path.with_suffix(f".{node.number}.log")
        path.parent.mkdir(parents=True, exist_ok=True)
        is_whole = not stream.is_appended_to(chunk.name)
        target: Path = path.with_name(f".{path.name}.{node.number}") if is_whole else path
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(chunk.offset)
            file.write(stream.as_bytes(chunk.data))
            if chunk.is_last:
                file.truncate()
        if chunk.is_last:
            target.replace(path)

    def _write_events(self, now: float, is_final: bool = False) -> None:
        """Each node has its own copy of the job's events. An attempt's end waits until every node
        has come to it, because a console takes that attempt's logs to be complete then."""
        if not (is_final or self._is_current()):
            return
        following = [node for node in self.nodes if node.is_caught_up and node.over is None]
        in_order = sorted(self.waiting.items(), key=lambda item: item[1][0].get("time", 0))
        for identity, (event, since) in in_order:
            is_everywhere = all(identity in node.events for node in following)
            is_recent = now - since < _FOR_THE_OTHER_NODES
            if event["event"] == "attempt_ended" and is_recent and not (is_everywhere or is_final):
                return
            self.run.append_event(event)
            self.written.add(identity)
            del self.waiting[identity]

    def _forward(self, action: str, fields: dict[str, Any]) -> None:
        """Any one node passes a request on. A cancel goes to all, since some may be cut off."""
        reached = [node for node in self.nodes if node.is_caught_up and node.over is None]
        for node in reached if action in ("cancel", "kill") else reached[:1]:
            assert node.process
            _write(node.process, stream.Request(action, fields))

    def _finish(self, scheduled: Status) -> None:
        self._write_events(0, is_final=True)
        for node in (node for node in self.nodes if node.over is None):
            where = node.route.run_dir
            self.said.append(f"the last of {node.route.name}'s logs could not be had from {where}")
        endings = [node.over for node in self.nodes if node.over]
        endings.sort(key=lambda each: (each.is_its_own, not (each.report and each.report.ranks)))
        if report := next((each.report for each in endings if each.report), None):
            self.run.write_report(report)
        if problem := next((each.problem for each in endings if each.problem), None):
            self.status = Status("ended", problem, "start_failed")
        else:
            self.status = Status("ended", scheduled.reason, scheduled.kind)
        self._let_go()

    def _let_go(self) -> None:
        with swallow(OSError):
            presence.leave(self.run, self.name)


def _identity(event: dict[str, Any]) -> str:
    return json.dumps(event, sort_keys=True)


def _write(process: "subprocess.Popen[bytes]", message: stream.ToNode) -> None:
    assert process.stdin
    with swallow(OSError, ValueError):
        process.stdin.write(stream.TO_NODE.encode(message))
        process.stdin.flush()
