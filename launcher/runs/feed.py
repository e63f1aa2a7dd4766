"""A run's events and logs, for a console: from its files, or straight from a local agent."""

import contextlib
import functools
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from launcher.model import records
from launcher.model.report import Report
from launcher.runs import spool
from launcher.runs.directory import RunDir, parse_events
from launcher.worker.debug import swallow
from launcher.worker.kernel import release_space


@dataclass(frozen=True)
class Growth:
    size: int = 0
    written_at: int = 0


@functools.cache
def _cleaner() -> ThreadPoolExecutor:
    """So that the console does not wait for the disk."""
    return ThreadPoolExecutor(1)


class Feed:
    """Logs are named by their path in the run directory."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    def events(self, offset: int) -> tuple[list[dict[str, Any]], int]:
        return self.run.read_events(offset)

    def look(self, log: str) -> Growth:
        return Growth(*self.run.open_log(log).stat())

    def read(self, log: str, offset: int, most: int) -> bytes:
        return self.run.open_log(log).read(offset, most)

    def resumes_at(self, log: str) -> int:
        """After `read` has found nothing before the log's end: where there is something again."""
        return self.run.open_log(log).start()

    def finished_with(self, log: str) -> bool:
        """The console has shown it, and its attempt has ended. False if more may yet turn up."""
        return False

    def close(self) -> None:
        pass

    def discard(self, log: str, length: int | None = None) -> None:
        """Free the start of a file that has been shown, or with no `length`, all of it."""
        _cleaner().submit(self._discard, log, length)

    def _discard(self, log: str, length: int | None) -> None:
        with swallow(OSError):
            if length is None:
                (self.run.path / log).unlink(missing_ok=True)
            else:
                with open(self.run.path / log, "r+b") as file:
                    release_space(file.fileno(), length)


@dataclass
class SharedLog:
    spool: int
    source: int | None
    """The rank's pipe or terminal, until the log is complete."""
    is_complete: bool = False


class AgentFeed(Feed):
    """It reads the files only for what a spool no longer has. Any thread may use it."""

    def __init__(
        self,
        run: RunDir,
        news: socket.socket,
        relay: socket.socket | None = None,
        most: int = 1 << 20,
    ) -> None:
        """`relay` gets a copy of the news. No more than `most` logs are held open."""
        super().__init__(run)
        self.news, self.relay, self.most = news, relay, most
        for sock in filter(None, (news, relay)):
            sock.setblocking(False)
        self.lock = threading.RLock()
        self.event_file: int | None = None
        self.logs: dict[str, SharedLog] = {}
        self.offset = 0
        self.said: list[str] = []
        self.report: Report | None = None
        self.crash: str | None = None

    def update(self) -> None:
        """Take in all that the agent has sent."""
        with self.lock:
            with swallow(OSError), contextlib.suppress(BlockingIOError):
                while (received := socket.recv_fds(self.news, 8192, 2))[0]:
                    self._take(received[0], received[1])
            events, self.offset = self._events_from(self.offset)
            for event in events:
                match event["event"]:
                    case "said":
                        self.said.append(event["message"])
                    case "moved":
                        self.run = RunDir(event["path"])
                    case "crashed":
                        self.crash = event["error"]
                    case "ended":
                        self.report = records.load(Report, event["report"])

    def conclude(self, report: Report) -> None:
        """Give the report in place of an agent that has died."""
        self.report = report
        if self.event_file is not None:
            line = json.dumps({"event": "ended", "report": records.dump(report)})
            spool.append(self.event_file, f"\n{line}\n".encode())

    def _take(self, data: bytes, fds: list[int]) -> None:
        for fd in fds:
            os.set_inheritable(fd, False)
        if self.relay:
            with swallow(OSError):
                socket.send_fds(self.relay, [data], fds[:1])
        news = json.loads(data)
        if news["kind"] == "events" and fds:
            self.event_file = fds.pop()
        elif news["kind"] == "log" and fds and len(self.logs) < self.most:
            self.logs[news["name"]] = SharedLog(fds.pop(0), fds.pop() if fds else None)
        elif news["kind"] == "release":
            self._release()
        for fd in fds:
            os.close(fd)

    def _release(self) -> None:
        """A console that is a whole attempt behind has to make do with the files."""
        for name, log in list(self.logs.items()):
            if log.is_complete:
                self._forget(name)
                continue
            if log.source is not None:
                os.close(log.source)
            log.source, log.is_complete = None, True

    def _forget(self, name: str) -> None:
        log = self.logs.pop(name)
        for fd in (log.spool, log.source):
            if fd is not None:
                os.close(fd)

    def _events_from(self, offset: int) -> tuple[list[dict[str, Any]], int]:
        if self.event_file is None:
            return [], offset
        data = os.pread(self.event_file, spool.size(self.event_file) - offset, offset)
        events, length = parse_events(data)
        return events, offset + length

    def events(self, offset: int) -> tuple[list[dict[str, Any]], int]:
        with self.lock:
            self.update()
            found = self._events_from(offset)
            self.update()  # so that we have the logs of an attempt that has ended among those
            return found

    def look(self, log: str) -> Growth:
        with self.lock:
            if log in self.logs:
                status = os.fstat(self.logs[log].spool)
                return Growth(status.st_size, status.st_mtime_ns)
        return super().look(log)

    def read(self, log: str, offset: int, most: int) -> bytes:
        with self.lock:
            if log in self.logs and (data := spool.read(self.logs[log].spool, offset, most)):
                return data
        return super().read(log, offset, most)

    def resumes_at(self, log: str) -> int:
        with self.lock:
            if log in self.logs:
                return spool.start(self.logs[log].spool)
        return super().resumes_at(log)

    def finished_with(self, log: str) -> bool:
        with self.lock:
            if log in self.logs and self.logs[log].is_complete:
                self._forget(log)
        return True

    def close(self) -> None:
        with self.lock:
            for name in list(self.logs):
                self._forget(name)
            if self.event_file is not None:
                os.close(self.event_file)
            self.event_file = None
            self.news.close()
