"""Decide when a job that has not failed is stalled, and when it is hung."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from launcher.control.journal import GangJournal
from launcher.control.rules import Rules
from launcher.diagnosis import exits, quiet, render, world
from launcher.model import events
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.messages import Reading

_NEVER = float("inf")


@dataclass(frozen=True)
class Stall:
    cause: Cause
    seconds: float
    may_end_the_job: bool


class Stalls:
    """Times are on the job's own clock."""

    def __init__(self, rules: Rules, journal: GangJournal, world_size: int) -> None:
        self.rules, self.limits, self.journal = rules, rules.config.timeouts, journal
        self.world_size = world_size
        self.limit = min(filter(None, (self.limits.stall, self.limits.hang)), default=_NEVER)
        self.readings: dict[str, Reading] = {}
        self.has_news = False
        """Whether the readings are worth a look."""
        self.told: Cause | None = None
        self.look_at = 0.0
        self.finished = 0
        self.last_finished_at: float | None = None

    def hear(self, node: str, reading: Reading) -> None:
        earlier = self.readings.get(node)
        self.readings[node] = reading
        if more := reading.finished - (earlier.finished if earlier else 0):
            self.finished, self.last_finished_at = self.finished + more, None
        is_silent = reading.silent >= (self.limits.silence or _NEVER)
        self.has_news |= self.told is not None or is_silent or reading.waited >= self.limit

    def longest_wait(self) -> float:
        return max((each.waited for each in self.readings.values()), default=0)

    def are_silent(self, nodes: Collection[str]) -> bool:
        limit = self.limits.silence
        return limit is not None and all(
            node in self.readings and self.readings[node].silent >= limit for node in nodes
        )

    def _linger_for(self, nodes: Collection[str], clock: float) -> float:
        """For how long the last ranks have been silent since the others finished."""
        if self.last_finished_at is None or 2 * self.finished < self.world_size:
            return 0
        is_idle = all(node in self.readings and self.readings[node].is_idle for node in nodes)
        return clock - self.last_finished_at if is_idle else 0

    def _is_stuck(self, nodes: Collection[str], clock: float) -> bool:
        lingers = self._linger_for(nodes, clock) >= (self.limits.stall or _NEVER)
        return lingers or self.longest_wait() >= self.limit

    def on_tick(self, nodes: Collection[str], clock: float) -> None:
        """`nodes` are those that still have ranks at work."""
        if self.last_finished_at is None:
            self.last_finished_at = clock
        self.has_news |= bool(self._linger_for(nodes, clock))
        if self.told and not self._is_stuck(nodes, clock):
            self.told, self.look_at = None, 0
            self.journal.tell(
                events.StallEnded(message="the stall is over; the job is making progress")
            )

    def is_due(self, nodes: Collection[str], clock: float) -> bool:
        """Whether the ranks should be asked where they are."""
        if not self.has_news or clock < self.look_at:
            return False
        self.has_news = False
        return self._is_stuck(nodes, clock)

    def find(
        self,
        cause: Cause | None,
        ranks: Sequence[RankEvidence],
        nodes: Collection[str],
        clock: float,
    ) -> Stall | None:
        """`cause` is what the ranks' collectives say."""
        if cause:
            # Waiting for ranks that are themselves getting on with something is not a stall.
            blamed = set(cause.ranks)
            silences = [rank.quiet for rank in ranks if rank.rank in blamed]
            return Stall(cause, min([max(rank.waited for rank in ranks), *silences]), True)
        # Neither of the next two ends the job: what the ranks wait for may be hard at work.
        if cause := world.waiting_for_outsiders(ranks):
            return Stall(cause, max(rank.waited for rank in ranks), False)
        if (held := exits.held_by_threads(ranks)) and held[1] >= self.limit:
            return Stall(*held, may_end_the_job=False)
        if (seconds := self._linger_for(nodes, clock)) and (cause := quiet.lingering(ranks)):
            return Stall(cause, seconds, False)
        if found := quiet.by_stacks(ranks):
            return Stall(*found, may_end_the_job=found[0].certain)
        return None

    def is_a_hang(self, stall: Stall) -> bool:
        return stall.may_end_the_job and stall.seconds >= (self.limits.hang or _NEVER)

    def is_news(self, stall: Stall) -> bool:
        told = self.told and (self.told.kind, self.told.ranks, self.told.role)
        is_long = stall.seconds >= (self.limits.stall or _NEVER)
        return is_long and told != (stall.cause.kind, stall.cause.ranks, stall.cause.role)

    def weigh(self, stall: Stall | None, clock: float) -> Cause | None:
        """Tell of a stall. Returns the cause if it has become a hang."""
        hang, seconds = self.limits.hang, stall.seconds if stall else 0
        if stall and self.is_a_hang(stall):
            return dataclasses.replace(
                stall.cause, summary=f"{stall.cause.summary} (for {seconds:.0f} s)"
            )
        if stall and self.is_news(stall):
            self.told = stall.cause
            end = f"ends at {hang:g} s" if hang else "goes on (timeouts.hang is off)"
            if not stall.may_end_the_job:
                end = "goes on"
            lines = render.explain(stall.cause, self.rules.cwd, stacks=6)
            text = "\n".join([f"stalled for {seconds:.0f} s; the job {end}", *lines])
            self.journal.tell(events.Stall(cause=stall.cause, seconds=seconds, message=text))
        ahead = [
            limit - seconds for limit in (self.limits.stall, hang) if limit and limit > seconds
        ]
        self.look_at = clock + min(ahead, default=max(self.limit, 60))
        return None
