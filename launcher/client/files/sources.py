"""Reach the disks that have a job's files, by their routes."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from launcher.files.stream import Refusal, Stream, reason
from launcher.model import file_protocol as f
from launcher.model import protocol as p
from launcher.model.files import Holdings
from launcher.model.job import Route, Submission
from launcher.model.records import Garbled

_MOST_LOGINS_AT_ONCE = 8
_MOST_TRIES, _LONGEST_TRYING = 5, 10
_BUFFER = 4 << 20


class Interrupted(Exception):
    """The user wants the transfer to stop."""


@dataclass(eq=False)
class Source:
    route: Route
    submission: Submission
    start: int
    process: "subprocess.Popen[bytes] | None" = None
    stream: Stream | None = None
    holdings: Holdings | None = None
    trouble: str = ""
    """Why it could not be asked. With neither this nor `holdings`, it has nothing of the run."""

    def open(self) -> None:
        """Try once."""
        self.close()
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.stream, self.holdings, self.trouble = Stream.on(ours), None, ""
        with tempfile.TemporaryFile() as errors:
            try:
                with theirs:
                    self.process = subprocess.Popen(
                        self.route.command,
                        stdin=theirs.fileno(),
                        stdout=theirs.fileno(),
                        stderr=errors,
                        start_new_session=True,
                    )
                if self._reach_the_relay(self.stream):
                    self.holdings = self.stream.ask(f.Tell(), Holdings)
            except (OSError, Refusal) as error:
                self.close()
                complaint = os.pread(errors.fileno(), 4000, 0).decode(errors="replace").strip()
                explained = complaint and self.submission.explain(self.route, complaint)
                self.trouble = explained or reason(error)
                if complaint and self.submission.is_lasting(self.route, complaint):
                    raise

    def _reach_the_relay(self, stream: Stream) -> bool:
        """Returns False if the node has nothing of the run."""
        stream.writer.write(os.fsencode(self.route.input))
        stream.writer.flush()
        while line := stream.reader.readline(p.LINE_LIMIT):
            with contextlib.suppress(Garbled):  # what a login prints, for instance
                match p.FROM_NODE.decode(line):
                    case p.Vacant():
                        return False
                    case p.Listening(protocol, version) if protocol != p.PROTOCOL:
                        raise Refusal(f"it has another version of launch, {version}")
                    case p.Listening():
                        stream.writer.write(p.TO_NODE.encode(p.OpenFiles(self.route.run_dir)))
                        stream.writer.flush()
                        return isinstance(stream.receive(), f.Done)
        raise ConnectionError("the connection was lost")

    def close(self) -> None:
        stream, process, self.stream, self.process = self.stream, self.process, None, None
        if stream:
            stream.close()
        if process:
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


class Sources:
    def __init__(self) -> None:
        self.all: list[Source] = []
        self.is_interrupted = threading.Event()

    def open(self, sources: Sequence[Source]) -> None:
        """In place of any earlier ones."""
        self.close()
        self.all = list(sources)
        with ThreadPoolExecutor(_MOST_LOGINS_AT_ONCE) as threads:
            try:
                list(threads.map(self._insist, self.all))
            except KeyboardInterrupt:
                self.interrupt()
                raise
        self.pause(0)

    def _insist(self, source: Source) -> None:
        give_up = time.monotonic() + _LONGEST_TRYING
        with contextlib.suppress(OSError, Refusal, Interrupted):
            for number in range(0 if source.trouble else _MOST_TRIES):
                self.pause(0.1 * (2**number - 1))
                source.open()
                if not source.trouble or time.monotonic() > give_up:
                    return

    @property
    def answering(self) -> list[Source]:
        return [source for source in self.all if source.holdings]

    @property
    def unreached(self) -> list[Source]:
        return [source for source in self.all if source.trouble]

    def have_copies_dropped(self) -> None:
        for source in self.answering:
            with contextlib.suppress(OSError, Refusal):
                if source.stream:
                    source.stream.ask(f.Tidy(), f.Done)

    def pause(self, seconds: float) -> None:
        if self.is_interrupted.wait(seconds):
            raise Interrupted

    def interrupt(self) -> None:
        """From any thread."""
        self.is_interrupted.set()
        for source in self.all:
            if stream := source.stream:
                stream.interrupt()

    def close(self) -> None:
        for source in self.all:  # first, so that their commands all end at the same time
            if source.stream:
                source.stream.interrupt()
        for source in self.all:
            source.close()
