"""Show a run's logs and events as they are written. A slow console slows only this reader."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

from launcher.model import events as ev
from launcher.model.gangs import role_and_replica
from launcher.model.schema import Logs
from launcher.present.console import Console
from launcher.present.screen import Screen
from launcher.runs.directory import STREAMS, log_name, terminal_copy
from launcher.runs.feed import Feed
from launcher.runs.routing import prefix_for, route

_CHUNK = 256 * 1024
_IDLE = 0.1  # print() writes its text and its newline separately, so give the newline a moment


class Tail:
    """How far one log has been shown."""

    def __init__(
        self, feed: Feed, log: str, rank: int, stream: int, prefix: bytes, wanted: bool, gang: str
    ) -> None:
        self.feed, self.log, self.rank, self.stream = feed, log, rank, stream
        self.prefix, self.wanted, self.gang = prefix, wanted, gang
        self.shown = self.scanned = self.size = self.written_at = self.skipped = 0
        self.grew_at = 0.0
        self.in_bar = self.behind = False
        self.is_copy = False
        """It is a rank's terminal copy, which is of no use once it has been shown."""

    def look(self) -> None:
        """Find out how far the log has grown. `draw` and `step` show no more than that."""
        growth = self.feed.look(self.log)
        self.size, self.written_at = growth.size, growth.written_at

    def _read(self, offset: int, most: int) -> bytes:
        data = self.feed.read(self.log, offset, most)
        if not data:  # its file has been rotated or removed, or could not be written
            before, self.shown = self.shown, max(self.shown, self.feed.resumes_at(self.log))
            self.skipped += self.shown - before
        return data

    def draw(self, screen: Screen, directly: bool) -> bool:
        """Put up to a chunk on the screen, which knows what to do with unfinished lines."""
        before = self.shown
        data = self._read(before, _CHUNK) if self.size > before else b""
        self.shown += len(data)
        if self.is_copy and before // _CHUNK < self.shown // _CHUNK:
            self.feed.discard(self.log, before)
        self.behind = len(data) == _CHUNK
        if directly:
            screen.pass_through(self, data)
        elif data:
            screen.write(self, self.rank, self.prefix, data)
        return self.shown > before

    def step(self, console: Console, prefix: bytes, live: bool, final: bool) -> bool:
        """Show up to a chunk of whole lines. `live` also shows a line that is still unfinished."""
        self.behind, size, before = False, self.size, self.shown
        idle = size == self.scanned and time.monotonic() - self.grew_at > _IDLE
        unfinished_too = final or (idle and (live or self.in_bar))
        if size <= self.shown or (size == self.scanned and not unfinished_too):
            return False
        end = self._end_of_lines(size) or (size if unfinished_too else 0)
        while self.shown < end and (data := self._read(self.shown, min(_CHUNK, end - self.shown))):
            console.write(self, self.stream, prefix, data)
            self.shown += len(data)
            self.in_bar = data.endswith(b"\r")
        self.behind = self.shown > before and size - self.shown > _CHUNK
        return self.shown > before

    def _end_of_lines(self, size: int) -> int:
        self.scanned = max(self.scanned, self.shown)
        while self.scanned < size and (data := self._read(self.scanned, _CHUNK)):
            start, self.grew_at = self.scanned, time.monotonic()
            self.scanned += len(data)
            if cut := (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1):
                self.scanned = start + cut
                return self.scanned
        return 0


class Follower:
    def __init__(
        self,
        feed: Feed,
        console: Console,
        logs: Logs,
        node: str | None = None,
        narrate: bool = True,
        prefixes: Callable[[int, int], str] | None = None,
        terminal: tuple[int, ...] = (),
    ) -> None:
        """With `node`, only that node's ranks are shown. `terminal` is the job's."""
        self.terminal = terminal
        self.feed, self.console, self.logs, self.node = feed, console, logs, node
        self.narrate, self.prefixes = narrate, prefixes
        self.messages: deque[str] = deque()
        self.offset = 0
        self.gapped: set[str] = set()
        self.tails: list[Tail] = []
        self.debugged: tuple[str, int] | None = None
        """Its gang and its rank."""
        self.at_a_prompt: list[tuple[str, int]] = []
        """Ranks on several nodes can be, and the last of them is the one that is `debugged`."""
        self.of_roles: dict[str, Logs] = {}
        self.only_gangs: Collection[str] | None = None
        self.only_attempt: int | None = None
        self.first_attempt: int | None = None
        """Until it has started, events are skipped."""
        self.label = ""
        """Goes before each line, on a console that other followers write to as well."""
        self.last_lines_of: Collection[tuple[int, str]] = ()
        self.last_lines = 0
        """Of those attempts and gangs, only so many of each log's lines so far are shown."""

    @property
    def behind(self) -> bool:
        return any(tail.wanted and tail.behind for tail in self.tails) and self.debugged is None

    def step(self, final: bool = False) -> bool:
        """Returns whether there was anything new. `final` shows all that is left."""
        with self.console.lock:
            return self._step(final)

    def _step(self, final: bool) -> bool:
        messages = len(self.messages)  # any later one may be about an event that we do not get yet
        events, self.offset = self.feed.events(self.offset)
        busy = bool(events)
        for event in events:
            if self.first_attempt is not None:
                if not (
                    isinstance(event, ev.AttemptStarted) and event.attempt == self.first_attempt
                ):
                    continue
                self.first_attempt = None
            if isinstance(event, ev.AttemptStarted | ev.AttemptEnded):
                self._drain(event.gang)
            elif event.message:
                self._show()
            self._apply(event)
        for _ in range(messages):
            self.console.say(f"{self.label}launch: {self.messages.popleft()}")
        if final:
            self._drain()
        busy |= self._show()
        if self.console.screen and self.debugged is None:
            self.console.screen.refresh()
        return busy

    def _apply(self, event: ev.Event) -> None:
        if isinstance(event, ev.AttemptStarted):
            self.tails = [tail for tail in self.tails if event.gang not in ("", tail.gang)]
            is_asked_for = self.only_gangs is None or event.gang in self.only_gangs
            if is_asked_for and self.only_attempt in (None, event.attempt):
                self.tails += self._tails(event)
        if self.narrate and event.message:
            self.console.say(f"{self.label}launch: {event.message}")
        if isinstance(event, ev.Debugger) and self._tails_of((event.gang, event.rank)):
            who = event.gang, event.rank
            self.at_a_prompt = [each for each in self.at_a_prompt if each != who]
            if event.state == "active":
                self.at_a_prompt.append(who)
            else:
                self._show()
            self.debugged = self.at_a_prompt[-1] if self.at_a_prompt else None

    def _tails_of(self, rank: tuple[str, int]) -> list[Tail]:
        return [tail for tail in self.tails if (tail.gang, tail.rank) == rank]

    def _tails(self, event: ev.AttemptStarted) -> list[Tail]:
        tails, attempt, gang = [], event.attempt, event.gang
        logs = self.of_roles.get(role_and_replica(gang)[0], self.logs)
        for rank, local_rank, node_rank, node in event.ranks():
            if self.node not in (None, node.id):
                continue
            names = {"rank": rank, "local_rank": local_rank, "node_rank": node_rank}
            text = self.label + prefix_for(logs, gang, **names, host=node.host, attempt=attempt)
            for stream in STREAMS:
                prefix = os.fsencode(self.prefixes(rank, stream) if self.prefixes else text)
                wanted = bool(route(logs, rank, local_rank) & stream)
                log = log_name(attempt, rank, stream, gang)
                tail = Tail(self.feed, log, rank, stream, prefix, wanted, gang)
                if wanted and stream in self.terminal:
                    tail.log, tail.is_copy = str(terminal_copy(Path(log))), True
                if wanted and (attempt, gang) in self.last_lines_of:
                    tail.shown = self.feed.run.open_log(log).start_of_last(self.last_lines)
                tails.append(tail)
        return tails

    def _show(self, final: bool = False, gang: str = "") -> bool:
        """With a `gang`, only that one's lines."""
        debugging = self.debugged is not None  # the other ranks' lines then wait in their files
        if self.debugged is not None:
            tails = self._tails_of(self.debugged)
        else:
            tails = [tail for tail in self.tails if tail.wanted]
        # In a pipe, showing half a line risks another rank's line landing in the middle of it.
        live = len({(tail.gang, tail.rank) for tail in tails}) == 1 and not self.label
        tails = [tail for tail in tails if gang in ("", tail.gang)]
        shown = False
        for tail in tails:
            tail.look()
        for tail in sorted(tails, key=lambda tail: tail.written_at):
            if screen := self.console.screen_for(tail.stream):
                shown |= tail.draw(screen, directly=debugging)
            else:
                prefix = b"" if debugging else tail.prefix
                shown |= tail.step(self.console, prefix, live, final or debugging)
            if tail.skipped and self.feed.run.log_limit and tail.log not in self.gapped:
                self.gapped.add(tail.log)
                self.console.say(f"launch: logs.max_size has dropped earlier lines of {tail.log}")
        return shown

    def _drain(self, gang: str = "") -> None:
        """Show the rest of an attempt that has ended: that gang's, or else the whole job's."""
        ended = [tail for tail in self.tails if gang in ("", tail.gang)]
        if gang and not ended:
            return
        debugged, self.debugged = self.debugged, None
        self.at_a_prompt = [each for each in self.at_a_prompt if gang not in ("", each[0])]
        while self._show(final=True, gang=gang):
            pass
        if debugged and gang not in ("", debugged[0]):
            self.debugged = debugged
        if self.console.screen:
            self.console.screen.finish(ended if gang else None)
        if self.logs.prefix or len(self.tails) > 2:  # one bare rank's output is passed on as it is
            for stream in STREAMS:
                self.console.end_line(stream)
        for tail in ended:
            if tail.is_copy:
                self.feed.discard(tail.log)
        done = {tail for tail in ended if self.feed.finished_with(tail.log)}
        self.tails = [tail for tail in self.tails if tail not in done]
