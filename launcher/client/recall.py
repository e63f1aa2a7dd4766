"""A run's state from its directory alone, for commands that must contact nobody."""

import time

from launcher.client import memory, trust
from launcher.client.state import Facts, NodeFacts, State, state_of
from launcher.model import protocol as p
from launcher.runs.start import Start
from launcher.transport.mailbox import condition

_STILL_NEWS = 120


def recall(start: Start) -> tuple[State, float | None]:
    """Also when it was last heard of, by the wall clock."""
    now = condition(start)
    report = start.final_report()
    heard_at = start.nodes.life().seen_at or None
    submitted = trust.load(start)[0]
    is_elsewhere = submitted.is_remote and submitted.handle is not None
    if report or not (is_elsewhere or "handle" in start.run.info()):
        return state_of(Facts(report, (NodeFacts("", now),))), heard_at
    known = memory.load(start)
    heard_at = max(heard_at or 0, known.heard_at) or None
    if (
        known.state
        and known.state.has_ended
        and not (isinstance(now, p.Alive) and not known.scheduler)
    ):
        return known.state, heard_at
    if isinstance(now, p.Alive):
        return State("running"), heard_at
    if known.state and (
        known.state.name == "unknown" or time.time() - known.heard_at < _STILL_NEWS
    ):
        return known.state, heard_at
    if isinstance(now, p.Preparing):
        return State("pending", "it is being started"), heard_at
    was = f"it was {known.state.name} then, and " if known.state else ""
    return State("unknown", f"{was}`launch status` asks about it"), heard_at
