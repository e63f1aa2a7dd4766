"""See that each request which this node has taken gets one answer."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.model import events
from launcher.model import protocol as p
from launcher.model.messages import Seen

Reply = Callable[[p.Answer], None]
_FOR_THE_OTHER_NODES = 3
_MOST_REMEMBERED = 1000


@dataclass
class _Open:
    reply: Reply
    parts: list[Seen] = field(default_factory=list)


class Answers:
    def __init__(self) -> None:
        self.open: dict[str, _Open] = {}
        self.done: OrderedDict[str, None] = OrderedDict()
        """The latest requests that must not be acted on again."""
        self.has_ranks = False
        """Whether the job has, on any node."""

    def is_new(self, ask: p.Ask, reply: Reply) -> bool:
        """Call this first with each request. One that only acts is answered at once. One that only
        looks is taken afresh if its answer was lost, because that does no harm."""
        if isinstance(ask, p.Dump | p.Look):
            if not self.has_ranks:
                reply(p.Answer(ask.id, "no ranks are running"))
                return False
            is_new = ask.id not in self.open
            self.open.setdefault(ask.id, _Open(reply))
            return is_new
        is_new = ask.id not in self.done
        self.done[ask.id] = None
        self.done.move_to_end(ask.id)
        if len(self.done) > _MOST_REMEMBERED:
            self.done.popitem(last=False)
        if not isinstance(ask, p.Signalled):
            reply(p.Answer(ask.id))
        return is_new

    def hear_event(self, event: events.Event) -> None:
        match event:
            case events.AttemptStarted():
                self.has_ranks = True
            case events.AttemptEnded() if not event.gang:
                self.give_up("the attempt has ended")
            case events.Dumped():
                self._close(
                    p.Answer(
                        event.id, attempt=event.attempt, cause=event.cause, others=event.others
                    )
                )

    def give_up(self, why: str) -> None:
        self.has_ranks = False
        for id in list(self.open):
            self._close(p.Answer(id, why))

    def hear_part(self, seen: Seen) -> None:
        """One node's part of the answer to a `Look`. A node that is slow is left out."""
        look = seen.look
        if waiting := self.open.get(look.id):
            waiting.parts.append(seen)
            if len(waiting.parts) == look.nodes:
                self._close_look(look.id)
            elif len(waiting.parts) == 1:
                patience = look.seconds + _FOR_THE_OTHER_NODES
                asyncio.get_running_loop().call_later(patience, self._close_look, look.id)

    def _close_look(self, id: str) -> None:
        if id in self.open and (parts := self.open[id].parts):
            views = tuple(view for part in parts for view in part.views)
            profiles = tuple(profile for part in parts for profile in part.profiles)
            lag = next((part.lag for part in parts if part.lag), None)
            self._close(p.Answer(id, "", parts[0].look.attempt, None, views, profiles, lag))

    def _close(self, answer: p.Answer) -> None:
        if waiting := self.open.pop(answer.id, None):
            waiting.reply(answer)
