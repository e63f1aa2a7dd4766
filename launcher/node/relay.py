"""The node's end of a byte stream to a client. See net/stream.py."""

import contextlib
import dataclasses
import os
import select
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from launcher import shipping
from launcher.errors import LaunchError
from launcher.model.records import Garbled
from launcher.node.peers.handshake import version
from launcher.runs import presence
from launcher.runs.directory import RunDir
from launcher.runs.log import OLDER, Log
from launcher.shipping.order import Order, as_bytes, as_text
from launcher.transport import stream
from launcher.worker.debug import swallow

_CHUNK = 1 << 20
_PAUSE = 0.05


def serve() -> int:
    with contextlib.suppress(BrokenPipeError, EOFError, Garbled):
        os.write(1, b"\n")  # after whatever a login has printed
        _send(stream.Listening())
        order = _receive()
        if isinstance(order, stream.Attach):
            _attach(order)
            return 0
    return 1


def _attach(order: stream.Attach) -> None:
    if order.version != version():
        problem = f"it has launch {version()}, and this machine {order.version}"
        return _send(stream.Over(problem=f"{problem}. Install the same on all."))
    run = RunDir(os.path.abspath(os.path.expanduser(order.run_dir)))
    relay = Relay(run, order.sizes, _send)
    is_outdated = len(run.info().get("resumed", ())) < order.resumed
    if not presence.is_anyone_at_work(run) and (is_outdated or not run.report()):
        way_in = run.path / shipping.RELAY_FILE
        if way_in.exists():  # we have come by that, and so without the setup lines
            way_in.unlink()
            return _send(stream.TryAgain())
        try:
            _take_the_job(run)
        except LaunchError as error:
            return _send(stream.Over(problem=str(error)))
    while relay.send_news():
        while _unread or select.select([0], [], [], _PAUSE)[0]:
            if isinstance(request := _receive(), stream.Request):
                run.request(request.action, **request.fields)
    while not isinstance(_receive(), stream.Collected):
        pass
    with swallow(OSError):
        run.collected.touch()


def _take_the_job(run: RunDir) -> None:
    """A job that is not started after all leaves nothing behind."""
    _send(stream.Vacant())
    from launcher.node.files import staging
    from launcher.node.peers import addresses

    is_new = not run.path.exists()
    try:
        with tempfile.TemporaryFile() as code:
            while not isinstance(order := _receive(), Order):
                if isinstance(order, stream.Code):
                    code.write(as_bytes(order.data))
            code.seek(0)
            job = staging.stage(run, order, code)
        _send(stream.Ready(*addresses.offer_to_meet()))
        while not isinstance(go := _receive(), stream.Go):
            pass
    except BaseException:
        if is_new:
            shutil.rmtree(run.path, ignore_errors=True)
        raise
    staging.start(run, dataclasses.replace(job, placement=go.placement))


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
    def __init__(
        self, run: RunDir, sizes: dict[str, int], send: Callable[[stream.FromNode], None]
    ) -> None:
        """`sizes` are those of the files that the client has."""
        self.run, self.sent, self.send = run, dict(sizes), send
        self.versions: dict[str, tuple[int, int]] = {}
        self.said = run.agent_log.stat().st_size if run.agent_log.exists() else 0
        self.offset, self.is_first = 0, True

    def send_news(self, with_files: bool = True) -> bool:
        """Send what has been written since the last time. Returns whether more may follow."""
        is_over = not presence.is_anyone_at_work(self.run)
        events, self.offset = self.run.read_events(self.offset)
        attempts = self.run.attempts() if with_files else []
        for number in attempts if self.is_first or is_over or events else attempts[-1:]:
            self._send_files(self.run.attempt(number))
        if events:
            self.send(stream.Events(tuple(events)))
        self._send_own_words()
        if is_over:
            self.send(self._ending())
        elif self.is_first:
            self.send(stream.CaughtUp())
        self.is_first = False
        return not is_over

    def _ending(self) -> stream.Over:
        presence.leave(self.run, presence.STARTING)
        if report := self.run.report():
            return stream.Over(report, self.run.left_early.exists())
        return stream.Over(problem=f"its agent is gone, and left no report in {self.run.path}")

    def _send_own_words(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.run.agent_log.open("rb") as log:
            log.seek(self.said)
            for line in filter(lambda line: line.endswith(b"\n"), log):
                self.said += len(line)
                text = line.decode(errors="replace").removeprefix("launch: ").rstrip()
                self.send(stream.Said(text))

    def _send_files(self, attempt: Path) -> None:
        for path in sorted([*attempt.glob("*"), *attempt.glob("*/*")]):
            name = str(path.relative_to(self.run.path))
            if path.suffix == ".tmp" or OLDER.fullmatch(name):
                continue
            if stream.MIRRORED.fullmatch(name) and path.is_file():
                with swallow(FileNotFoundError, PermissionError):
                    self._send_file(name, path)

    def _send_file(self, name: str, path: Path) -> None:
        if (log := self.run.open_log(name)).limit:
            return self._send_rotated(name, log)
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
                self.send(stream.Chunk(name, offset, as_text(data), is_whole and is_last))
                offset += len(data)
                if is_last:
                    break
        self.sent[name], self.versions[name] = offset, current

    def _send_rotated(self, name: str, log: Log) -> None:
        end = log.stat()[0]
        while self.sent.get(name, -1) < end:
            offset = max(self.sent.get(name, 0), log.start())
            data = log.read(offset, _CHUNK)
            self.send(stream.Chunk(name, offset, as_text(data)))
            self.sent[name] = offset + len(data)
            if not data and offset >= log.start():
                return
