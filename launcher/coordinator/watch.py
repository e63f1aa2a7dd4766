"""Watch one attempt across all nodes, until it ends or must be ended."""

import dataclasses
import signal
import time
from typing import TYPE_CHECKING

from launcher.coordinator.members import Member, node_lost
from launcher.diagnosis import render, verdict, waits
from launcher.model import records
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.plan import Layout

if TYPE_CHECKING:
    from launcher.coordinator.coordinator import Coordinator

# After a failure, how long to let things develop before any rank is signalled.
_FOR_ECHOES = 0.5  # other ranks may be about to raise the same error
_FOR_THE_CULPRIT = 5  # only victims have been seen
_BY_US = (0, -signal.SIGTERM, -signal.SIGKILL)


class Watch:
    def __init__(self, coordinator: "Coordinator", layout: Layout, members: list[Member]) -> None:
        self.job, self.layout, self.members = coordinator, layout, members
        self.limits = coordinator.config.timeouts
        self.evidence: list[RankEvidence] = []
        self.stall: Cause | None = None
        self.look_again_at = 0.0
        self.growing = False

    def _reading(self, name: str) -> list[float]:
        return [m.pulse.get(name, 0) for m in self.members if not m.finished and not m.lost]

    def _lost(self) -> Cause | None:
        lost = [m for m in self.members if (m.lost or m.leaving) and not m.finished]
        if not lost:
            return None
        how = lost[0].lost or "left the job: its `launch` was ended"
        return node_lost(self.layout, [self.members.index(member) for member in lost], how)

    async def collect(self, dump: bool = True, patience: float = 1.5) -> list[RankEvidence]:
        number = self.job.next_question()
        for member in self.members:
            member.channel.send("collect", id=number, dump=dump, patience=patience)
        await self.job.until(lambda: all(m.lost or m.answer[0] == number for m in self.members))
        self.evidence = [rank for m in self.members if not m.lost for rank in m.answer[1]]
        return self.evidence

    async def outcome(self) -> Cause | None:
        """None if the attempt succeeded, was interrupted, or makes way for a larger one."""
        job, members = self.job, self.members
        while True:
            job.members.changed.clear()
            if job.interruption:
                if job.interruption["kind"] == "timeout":
                    await self.collect()
                return None
            if job.problem:
                return verdict.circumstance("start_failed", job.problem, "", 2)
            if lost := self._lost():
                return lost
            if any(member.failed for member in members):
                return await self._failure()
            if all(member.finished for member in members):
                return None
            room = len(members) < job.config.topology.max_nodes
            if room and not any(member.finished for member in members):
                if any(member not in members for member in job.members.present):
                    self.growing = True
                    return None
            if job.dumps_wanted:
                await self._dump(job.dumps_wanted.pop())
            elif cause := await self._stuck():
                return cause
            elif not job.members.changed.is_set():
                await job.members.changed.wait()

    async def _failure(self) -> Cause | None:
        began = time.monotonic()
        while True:
            evidence = await self.collect()
            if self.job.interruption:  # a scheduler signals ranks and agents at the same moment
                return None
            cause, elapsed = verdict.diagnose(evidence), time.monotonic() - began
            own = cause and cause.certain and cause.kind not in ("hang", "early_exit")
            if (lost := self._lost()) and not own:
                return lost
            assert cause is not None or any(member.lost for member in self.members)
            if cause is None:
                return verdict.circumstance("node_lost", "a node failed, and was then lost", "", 1)
            at_rest = waits.at_rest(evidence)
            if cause.exit_code == 143:
                at_rest = False  # give the agents time to get the same SIGTERM
            if elapsed >= (
                _FOR_THE_CULPRIT if not cause.certain else 0 if at_rest else _FOR_ECHOES
            ):
                return cause
            await self.job.until(lambda: self.job.interruption, 0.05 + elapsed / 4)

    async def _stuck(self) -> Cause | None:
        limits = self.limits
        if limits.silence and min(self._reading("silent"), default=0) >= limits.silence:
            evidence = await self.collect()
            summary = f"no output and no collective for timeouts.silence ({limits.silence:g} s)"
            return verdict.diagnose(evidence) or verdict.frozen(evidence, summary)
        waited = max(self._reading("waited"), default=0)
        first = min(filter(None, (limits.stall, limits.hang)), default=None)
        if self.stall and first and waited < first:
            self.stall, self.look_again_at = None, 0
            self.job.emit("stall_ended", message="the stall is over; the job is making progress")
        if first is None or waited < first or self.job.clock < self.look_again_at:
            return None
        evidence = await self.collect()
        if any(member.failed or member.lost for member in self.members):
            return None
        cause = verdict.diagnose(evidence)
        # Waiting for ranks that are themselves getting on with something is not a stall.
        quiet = [rank.quiet for rank in evidence if cause and rank.rank in cause.ranks]
        longest = max((rank.waited for rank in evidence), default=0)
        stuck = min([longest, *quiet]) if cause else 0
        if cause and limits.hang and stuck >= limits.hang:
            return dataclasses.replace(cause, summary=f"{cause.summary} (for {stuck:.0f} s)")
        if cause and limits.stall and stuck >= limits.stall:
            if not self.stall or (cause.kind, cause.ranks) != (self.stall.kind, self.stall.ranks):
                self.stall = cause
                end = (
                    f"ends at {limits.hang:g} s"
                    if limits.hang
                    else "goes on (timeouts.hang is off)"
                )
                lines = [
                    f"stalled for {stuck:.0f} s; the job {end}",
                    *render.explain(cause, stacks=6),
                ]
                self.job.emit("stall", cause=records.dump(cause), message="\n".join(lines))
        ahead = [limit - stuck for limit in (limits.stall, limits.hang) if limit and limit > stuck]
        self.look_again_at = self.job.clock + min(ahead, default=max(first, 60))
        return None

    async def _dump(self, request: str) -> None:
        evidence = await self.collect()
        self.job.keep_evidence(self.layout.attempt, evidence)
        found = verdict.diagnose(evidence) if max(self._reading("waited"), default=0) else None
        cause = found or verdict.frozen(evidence, "no rank is waiting for another")
        attempt = self.layout.attempt
        self.job.emit("dumped", id=request, attempt=attempt, cause=records.dump(cause))

    def reconsider(self, cause: Cause, final: list[RankEvidence]) -> Cause:
        """Add the ranks that raised the same error while the job was being stopped."""
        if cause.kind != "exception":
            return cause
        before = {rank.rank: rank for rank in self.evidence}
        culprit = before[cause.ranks[0]]
        for rank in final:
            known = culprit.error or culprit.own_trouble
            if rank.error and known and rank.error.type == known.type and rank.rank in before:
                if rank.error.blame == known.blame == "own":
                    code = None if rank.exit_code in _BY_US else rank.exit_code
                    earlier = before[rank.rank]
                    error = earlier.error or rank.error
                    before[rank.rank] = dataclasses.replace(earlier, error=error, exit_code=code)
        self.evidence = list(before.values())
        return verdict.diagnose(self.evidence) or cause
