"""Pass what is typed on to a debugger in a rank on another machine."""

import time

from launcher.cli import keyboard
from launcher.client.started import StartedRun
from launcher.model import events
from launcher.model import protocol as p

_BETWEEN_SIGNS_OF_LIFE = 2


class Prompt:
    def __init__(self, run: StartedRun) -> None:
        self.run, self.keyboard = run, keyboard.Keyboard()
        self.events_seen = len(run.events())
        self.active: list[tuple[str, int]] = []
        """The gang and the rank of each that waits at a prompt. The console shows the last."""
        self.asking: p.Typed | None = None
        self.sent_at = 0.0

    def step(self) -> None:
        self._follow_events()
        # One at a time, or a request that is sent again could overtake the next.
        if self.asking and self.asking.id in self.run.requests.answers:
            self.run.requests.take_answer(self.asking)
            self.asking = None
        if self.asking or not self.active:
            return
        typed = self.keyboard.read() if keyboard.is_ours() else b""
        if typed or time.monotonic() - self.sent_at >= _BETWEEN_SIGNS_OF_LIFE or self._ends(typed):
            gang, rank = self.active[-1]
            self.asking = p.Typed(gang=gang, rank=rank, text=typed or b"", is_the_end=typed == b"")
            self.sent_at = time.monotonic()
            self.run.requests.add(self.asking)

    def _ends(self, typed: bytes | None) -> bool:
        return typed == b"" and keyboard.is_ours()

    def _follow_events(self) -> None:
        known = self.run.events()
        for event in known[self.events_seen :]:
            if isinstance(event, events.Debugger):
                who = event.gang, event.rank
                self.active = [each for each in self.active if each != who]
                if event.state == "active":
                    self.active.append(who)
            elif isinstance(event, events.AttemptEnded):
                self.active = [each for each in self.active if event.gang not in ("", each[0])]
        self.events_seen = len(known)
