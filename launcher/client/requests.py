"""Send each request again until it is answered."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.model import protocol as p
from launcher.transport.link import Link

_BEFORE_SENDING_AGAIN = 2


@dataclass
class _Pending:
    ask: p.Request
    sent_at: dict[Link, float] = field(default_factory=dict)
    answered_by: set[Link] = field(default_factory=set)


class Requests:
    """A cancel goes to every node, since any may be cut off from the rest, and to each that comes
    later. Any other request goes to one node, which passes it on."""

    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = {}
        self.answers: dict[str, p.Answer] = {}
        self.turn = 0
        """Which node to ask. It moves on from one that has not answered."""

    def add(self, ask: p.Request) -> None:
        self.pending.setdefault(ask.id, _Pending(ask))

    def take_answer(self, ask: p.Request) -> p.Answer | None:
        """Whether it has been answered or not, it is sent no more."""
        if self.pending.pop(ask.id, None):
            self.turn += 1
        return self.answers.pop(ask.id, None)

    def hear(self, link: Link, answer: p.Answer) -> None:
        if pending := self.pending.get(answer.id):
            pending.answered_by.add(link)
            if not isinstance(pending.ask, p.PassOn):  # nobody waits for that
                self.answers[answer.id] = answer
            if not p.is_standing(pending.ask):
                del self.pending[answer.id]

    def send(self, links: Sequence[Link], now: float) -> None:
        """`links` are those that lead to an agent now."""
        for pending in self.pending.values():
            chosen = links
            if not p.is_standing(pending.ask) and links:
                asked = [link for link in links if link in pending.sent_at]
                chosen = asked or [links[self.turn % len(links)]]
            sent_at = {link: pending.sent_at.get(link, -_BEFORE_SENDING_AGAIN) for link in chosen}
            pending.sent_at = sent_at
            pending.answered_by &= sent_at.keys()
            for link in chosen:
                if link not in pending.answered_by and now - sent_at[link] >= _BEFORE_SENDING_AGAIN:
                    sent_at[link] = now
                    link.send(pending.ask)
