"""For how long one process of a rank has been waiting, or has got nowhere."""

from dataclasses import dataclass
from typing import Any

from launcher.worker import calls


@dataclass
class Progress:
    """Each number is in seconds."""

    still: float = 0
    """Since it last made or completed a collective, or stood at one of debugpy's breakpoints."""
    quiet: float = 0
    """The same, but compiling counts as progress too."""
    waited: float = 0
    """For how much of that it may have been waiting for other ranks."""
    unmoved: float = 0
    exit_wait: float = 0
    """For how much of `quiet` its program has been over, and Python has waited for a thread."""
    was_waiting: bool = False
    """Whether its last two answers both showed it in the same pending collective."""
    _seen: object = None
    _position: object = None
    _wakings: int | None = None

    def tick(
        self,
        seconds: float,
        pulse: dict[str, Any],
        log: calls.Reader,
        answers: bool,
        is_stopped: bool,
    ) -> None:
        """`pulse` is its latest answer."""
        seen = pulse.get("progress"), log.ring
        has_progressed, self._seen = seen != self._seen, seen
        position = pulse.get("position")
        has_moved, self._position = position != self._position, position
        wakings = pulse.get("wakings")  # given only while it has a work that it has not waited for
        has_woken, self._wakings = wakings != self._wakings, wakings
        is_debugged = pulse.get("debugging")
        self.still = 0 if has_progressed or is_debugged else self.still + seconds
        self.unmoved = 0 if has_progressed or has_moved or not position else self.unmoved + seconds
        if answers or has_progressed:
            self.was_waiting = not has_progressed and bool(pulse.get("pending"))
        if has_progressed or pulse.get("compiling") or is_debugged:
            self.quiet = self.waited = self.unmoved = self.exit_wait = 0
            return
        # A program may start a call early, and get on with its work until it needs the result.
        works_meanwhile = wakings is not None and (has_moved or has_woken)
        is_pending = (pulse.get("pending") or pulse.get("may_wait")) and not works_meanwhile
        may_wait = log.is_in_a_call or is_pending
        self.quiet += seconds
        self.exit_wait = self.exit_wait + seconds if pulse.get("exiting") else 0
        self.waited = self.waited + seconds if may_wait and not is_stopped else 0
