"""The protocol on a disk that a client and the agents share.

A request is a file in the mailbox, and so is its answer. Events and logs need no carrying, and how
the nodes are is read from the signs of life and the report that they leave.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.model import protocol as p
from launcher.model.records import Garbled
from launcher.runs.files import names_in, write_file
from launcher.runs.start import Start
from launcher.transport.link import Link
from launcher.worker.debug import swallow

_BETWEEN_LOOKS = 0.1


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, ask: p.Request) -> None:
        path = self.folder / f"{ask.id}.ask"
        self.folder.mkdir(exist_ok=True)
        try:
            write_file(path, p.TO_NODE.encode(ask), keep=True)
        except OSError:
            if not isinstance(ask, p.Cancel):
                raise
            path.touch()  # a disk that is full still has room for an empty file

    def waiting(self) -> list[p.Request]:
        found: list[p.Request] = []
        for name in names_in(self.folder):
            if name.endswith(".ask"):
                with swallow(OSError, Garbled):
                    line = (self.folder / name).read_bytes()
                    ask = p.TO_NODE.decode(line) if line or name != "cancel.ask" else p.Cancel()
                    if isinstance(ask, p.Ask):
                        found.append(ask)
        return found

    def withdraw(self, ask: p.Ask) -> None:
        """A standing request stays, for any node that comes later."""
        if not p.is_standing(ask):
            for suffix in ("ask", "answer"):
                (self.folder / f"{ask.id}.{suffix}").unlink(missing_ok=True)

    def answer(self, answer: p.Answer) -> None:
        write_file(self.folder / f"{answer.id}.answer", p.FROM_NODE.encode(answer))

    def answers(self, ids: set[str]) -> Iterator[p.Answer]:
        for name in names_in(self.folder):
            if name.removesuffix(".answer") in ids:
                with swallow(OSError, Garbled):
                    answer = p.FROM_NODE.decode((self.folder / name).read_bytes())
                    if isinstance(answer, p.Answer):
                        yield answer


def condition(start: Start) -> p.Vacant | p.Preparing | p.Alive | p.Silent | p.Over:
    """How the nodes of a run directory are, taken together."""
    # In the order in which each hands over to the next, or we could miss them all.
    is_being_started = start.starters.life().is_at_work
    life = start.nodes.life()
    report = start.report()
    if life.is_at_work:
        return p.Alive(life.seen_at if life.state == "recent" else None)
    if report:
        return p.Over(report, start.left_early.exists())
    if is_being_started:
        return p.Preparing()
    if life.state == "silent":
        return p.Silent(life.seen_at)
    if life.state == "dead":
        return p.Over(problem="the launcher died before it could write a report")
    return p.Vacant()


class MailboxLink(Link):
    def __init__(self, start: Start, clock: Callable[[], float] = time.monotonic) -> None:
        self.start, self.clock, self.mailbox = start, clock, Mailbox(start.mail)
        self.unanswered: dict[str, p.Ask] = {}
        self.looked_at = -float("inf")

    def send(self, message: p.ToNode) -> None:
        """Raises OSError if the directory cannot be written."""
        assert isinstance(message, p.Ask)
        self.mailbox.post(message)
        self.unanswered[message.id] = message

    def answers(self) -> list[p.Answer]:
        found = list(self.mailbox.answers(set(self.unanswered))) if self.unanswered else []
        for answer in found:
            self.mailbox.withdraw(self.unanswered.pop(answer.id))
        return found

    def receive(self) -> Iterator[p.FromNode]:
        yield from self.answers()
        if self.clock() - self.looked_at >= _BETWEEN_LOOKS:
            self.looked_at = self.clock()
            yield condition(self.start)

    def close(self) -> None:
        while self.unanswered:
            with contextlib.suppress(OSError):
                self.mailbox.withdraw(self.unanswered.popitem()[1])
