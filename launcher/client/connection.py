"""One run of a route's command: the client's end of a byte stream to a node."""

import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO

from launcher.model.job import Route
from launcher.model.records import Garbled
from launcher.transport import stream
from launcher.worker.debug import swallow


@dataclass(frozen=True)
class HungUp:
    complaint: str
    """The end of what the command wrote to stderr."""


class Connection:
    """It has a thread for each direction, so that no node can hold up the client or another."""

    def __init__(self, route: Route, deliver: Callable[[stream.FromNode | HungUp], None]) -> None:
        """Raises OSError. `deliver` may block, which slows the node's relay."""
        errors = tempfile.TemporaryFile()  # noqa: SIM115 (the reading thread closes it)
        try:
            self.process = subprocess.Popen(
                route.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the job, which has to be told of it
            )
        except OSError:
            errors.close()
            raise
        self.outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.send_bytes([os.fsencode(route.input)])
        self.writer = threading.Thread(target=self._write, daemon=True)
        self.writer.start()
        threading.Thread(target=self._read, args=(deliver, errors), daemon=True).start()

    def send(self, message: stream.ToNode) -> None:
        self.send_bytes([stream.TO_NODE.encode(message)])

    def send_bytes(self, pieces: Iterable[bytes]) -> None:
        self.outbox.put(pieces)

    def close(self) -> None:
        """After what has been sent so far."""
        self.outbox.put(None)

    def end(self, patience: float) -> None:
        """Let the command finish by itself if it soon does."""
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.terminate()

    def _write(self) -> None:
        assert self.process.stdin
        with swallow(OSError, ValueError), self.process.stdin as pipe:
            while (pieces := self.outbox.get()) is not None:
                for piece in pieces:
                    pipe.write(piece)
                pipe.flush()

    def _read(self, deliver: Callable[[stream.FromNode | HungUp], None], errors: IO[bytes]) -> None:
        assert self.process.stdout
        with errors, self.process.stdout as lines:
            while line := lines.readline(stream.LINE_LIMIT):
                with swallow(Garbled):  # what a login prints, for instance
                    deliver(stream.FROM_NODE.decode(line))
            self.process.wait()
            errors.seek(0)
            said = errors.read()[-4000:].decode(errors="replace").strip()
        self.close()
        deliver(HungUp(said or f"exit code {self.process.returncode}"))
