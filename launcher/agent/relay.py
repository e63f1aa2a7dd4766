"""The node's end of a byte stream to a client. See net/stream.py.

The job runs in a session of its own, so it goes on when the stream or this process ends.
"""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path

from launcher.model.program import AGENT_COMMAND
from launcher.model.records import Garbled
from launcher.net import stream
from launcher.net.handshake import version
from launcher.runs import presence
from launcher.runs.directory import RunDir, write_file, write_json
from launcher.worker.debug import swallow

_CHUNK = 1 << 20
_PAUSE = 0.05


def serve() -> int:
    with contextlib.suppress(BrokenPipeError, EOFError, Garbled):
        order = _receive()
        if isinstance(order, stream.Attach):
            _attach(order)
            return 0
    return 1


def _attach(order: stream.Attach) -> None:
    host = os.uname().nodename
    os.write(1, b"\n")  # after whatever a login has printed
    if order.version != version():
        problem = f"{host} has launch {version()}, and this machine {order.version}"
        return _send(stream.Over(problem=f"{problem}. Install the same on all."))
    relay = Relay(RunDir(os.path.abspath(os.path.expanduser(order.run_dir))), order.sizes)
    try:
        if order.job is not None:
            relay.start(order.job, order.files)
    except OSError as error:
        return _send(stream.Over(problem=f"{host} cannot write {relay.run.path}: {error.strerror}"))
    relay.follow()


_unread = bytearray()


def _receive() -> stream.ToNode:
    while b"\n" not in _unread:
        if not (data := os.read(0, _CHUNK)) or len(_unread) > stream.LINE_LIMIT:
            raise EOFError
        _unread.extend(data)
    line = bytes(_unread[: _unread.index(b"\n") + 1])
    del _unread[: len(line)]
    return stream.TO_NODE.decode(line)


def _send(message: stream.FromNode) -> None:
    sys.stdout.buffer.write(stream.FROM_NODE.encode(message))
    sys.stdout.buffer.flush()


class Relay:
    def __init__(self, run: RunDir, sizes: dict[str, int]) -> None:
        self.run, self.sent = run, dict(sizes)
        self.versions: dict[str, tuple[int, int]] = {}
        self.own_log = run.path / ".agent.log"
        self.said = self.own_log.stat().st_size if self.own_log.exists() else 0
        self.guard: subprocess.Popen[bytes] | None = None

    def start(self, job: dict[str, object], files: dict[str, str]) -> None:
        run = self.run
        run.requests.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), self.own_log.open("xb") as log:
            for name, text in files.items():
                (run.path / name).parent.mkdir(exist_ok=True)
                write_file(run.path / name, stream.as_bytes(text), private=name.startswith("call/"))
            write_json(run.job_file, job | {"run_dir": str(run.path)}, private=True)
            self.guard = subprocess.Popen(
                [*AGENT_COMMAND, str(run.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            presence.arrive(run, presence.STARTING, [self.guard.pid])

    def follow(self) -> None:
        offset, is_first = 0, True
        while True:
            is_over = not presence.is_anyone_at_work(self.run)
            events, offset = self.run.read_events(offset)
            attempts = self.run.attempts()
            for number in attempts if is_first or is_over or events else attempts[-1:]:
                self._send_files(self.run.attempt(number))
            if events:
                _send(stream.Events(tuple(events)))
            self._send_own_words()
            if is_first:
                _send(stream.CaughtUp())
            if is_over:
                return _send(self._ending())
            is_first = False
            while _unread or select.select([0], [], [], _PAUSE)[0]:
                if isinstance(request := _receive(), stream.Request):
                    self.run.request(request.action, **request.fields)

    def _ending(self) -> stream.Over:
        presence.leave(self.run, presence.STARTING)
        if report := self.run.report():
            return stream.Over(report, self.run.left_early.exists())
        problem = (
            f"the agent on {os.uname().nodename} is gone, and left no report in {self.run.path}"
        )
        return stream.Over(problem=problem)

    def _send_own_words(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.own_log.open("rb") as log:
            log.seek(self.said)
            for line in filter(lambda line: line.endswith(b"\n"), log):
                self.said += len(line)
                _send(stream.Said(line.decode(errors="replace").removeprefix("launch: ").rstrip()))

    def _send_files(self, attempt: Path) -> None:
        for path in sorted([*attempt.glob("*"), *attempt.glob("*/*")]):
            name = str(path.relative_to(self.run.path))
            if stream.MIRRORED.fullmatch(name) and path.suffix != ".tmp" and path.is_file():
                with swallow(FileNotFoundError, PermissionError):
                    self._send_file(name, path)

    def _send_file(self, name: str, path: Path) -> None:
        status, is_whole = path.stat(), not stream.is_appended_to(name)
        current = status.st_size, status.st_mtime_ns
        is_known = self.sent.get(name) == status.st_size
        if is_known and (not is_whole or self.versions.setdefault(name, current) == current):
            return
        offset = 0 if is_whole else min(self.sent.get(name, 0), status.st_size)
        with path.open("rb") as file:
            file.seek(offset)
            while True:
                data = file.read(min(_CHUNK, status.st_size - offset))
                is_last = not data or offset + len(data) >= status.st_size
                _send(stream.Chunk(name, offset, stream.as_text(data), is_whole and is_last))
                offset += len(data)
                if is_last:
                    break
        self.sent[name], self.versions[name] = offset, current
