"""What one client is told of a node that shares no disk with it, from the node's run directory."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator

from launcher.model import protocol as p
from launcher.node.files.leftovers import has_files
from launcher.runs import fetched
from launcher.runs.log import Log
from launcher.runs.start import Start
from launcher.transport.mailbox import MailboxLink, condition
from launcher.worker.debug import swallow

BETWEEN_HEARTBEATS = 2
_CHUNK = 256 << 10
_MANY_RANKS = 512
_TO_MAKE_THE_RECORD_AGAIN = 15


class Service:
    def __init__(self, start: Start, clock: Callable[[], float] = time.monotonic) -> None:
        self.start, self.run, self.clock = start, start.run, clock
        self.agent = MailboxLink(start)
        self.offset = 0
        """Of the first event that the client lacks."""
        self.sent: dict[str, p.Held] = {}
        self.stamps: dict[str, tuple[int, int, int]] = {}
        """Of the files that are replaced as a whole, when we last looked at each."""
        self.said = 0
        self.found_at = clock()
        self.told_at: float | None = None

    def holding(self) -> p.Holding:
        files = {}
        for attempt in self.run.attempt_folders():
            for name in fetched.names(self.run, attempt):
                if held := fetched.held(self.run, name):
                    files[name] = held
        return p.Holding(str(self.run.info().get("token", "")), files)

    def follow(self, order: p.Follow) -> None:
        self.offset, self.sent = order.events, dict(order.files)
        if order.events:  # this client or another has shown them
            with contextlib.suppress(OSError):
                self.said = self.start.agent_log.stat().st_size

    def news(self) -> Iterator[p.FromNode]:
        """What has happened since the last call. Nothing follows an `Over`."""
        # Each is looked at before what it vouches for: the end, then events, then output.
        now = condition(self.start)
        if not isinstance(now, p.Vacant):
            self.found_at = self.clock()
        elif self.clock() - self.found_at < _TO_MAKE_THE_RECORD_AGAIN:
            return  # the script has emptied its folder
        has_ended = not isinstance(now, p.Alive | p.Preparing)
        events, self.offset = self.run.read_events(self.offset)
        yield from self.agent.answers()
        attempts = self.run.attempt_folders()
        if not (has_ended or events or self.told_at is None):
            # Any after the job's latest are those of gangs that were restarted.
            of_the_job = [n for n in attempts if (self.run.attempt(n) / "dumps").is_dir()]
            attempts = [n for n in attempts if of_the_job and n >= of_the_job[-1]]
        for attempt in attempts:
            for name in fetched.names(self.run, attempt):
                with swallow(FileNotFoundError, PermissionError):
                    yield from self._growth_of(name)
        if events:
            yield p.Events(tuple(events), self.offset)
        yield from self._own_words()
        if has_ended:
            yield self._ending(now)
        elif self.told_at is None or self.clock() - self.told_at >= BETWEEN_HEARTBEATS:
            self.told_at = self.clock()
            yield now

    def _ending(self, now: p.FromNode) -> p.Over:
        if not (isinstance(now, p.Over) and now.report):
            now = p.Over(problem=f"its agent is gone, and left no report in {self.run.path}")
        elif len(now.report.ranks) > _MANY_RANKS:
            if not fetched.speaks_of_all_ranks(self.run, now.report.attempts - 1):
                now = dataclasses.replace(now, report=dataclasses.replace(now.report, ranks=()))
        return dataclasses.replace(now, files=self.sent, has_the_jobs_files=has_files(self.run))

    def _own_words(self) -> Iterator[p.Said]:
        with contextlib.suppress(FileNotFoundError), self.start.agent_log.open("rb") as log:
            log.seek(self.said)
            for line in filter(lambda line: line.endswith(b"\n"), log):
                self.said += len(line)
                yield p.Said(line.decode(errors="replace").removeprefix("launch: ").rstrip())

    def _growth_of(self, name: str) -> Iterator[p.Chunk]:
        if fetched.is_appended_to(name):
            return self._rest_of(name, self.run.open_log(name))
        return self._if_changed(name)

    def _rest_of(self, name: str, log: Log) -> Iterator[p.Chunk]:
        end = log.stat()[0]
        while name not in self.sent or self.sent[name].size < end:
            offset = max(self.sent[name].size if name in self.sent else 0, log.start())
            data = log.read(offset, _CHUNK)
            self.sent[name] = p.Held(offset + len(data))
            yield p.Chunk(name, offset, data)
            if not data and offset >= log.start():  # it has been cut short
                return

    def _if_changed(self, name: str) -> Iterator[p.Chunk]:
        with (self.run.path / name).open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if self.stamps.get(name) == stamp:
                return
            self.stamps[name] = stamp
            held = fetched.held(self.run, name)
            if held is None or held == self.sent.get(name):
                return
            offset, data = 0, file.read(_CHUNK)
            while following := file.read(_CHUNK):
                yield p.Chunk(name, offset, data)
                offset, data = offset + len(data), following
            self.sent[name] = held
            yield p.Chunk(name, offset, data, is_last=True)
