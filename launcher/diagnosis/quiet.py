"""Verdicts in which no rank is known to be at fault, or only the stacks say which."""

import dataclasses
from collections.abc import Iterable, Sequence

from launcher.diagnosis import describe, threads
from launcher.model.evidence import Cause, Location, RankEvidence
from launcher.worker.ranges import named


def _in_order(evidence: Iterable[RankEvidence]) -> list[RankEvidence]:
    return sorted(evidence, key=lambda rank: rank.rank)


def _running(evidence: Iterable[RankEvidence]) -> list[RankEvidence]:
    return [r for r in _in_order(evidence) if r.exit_code is None and not r.has_finished]


def about(
    kind: str,
    ranks: Sequence[RankEvidence],
    everyone: Sequence[RankEvidence],
    summary: str,
    advice: str,
) -> Cause:
    """A cause that points to where `ranks` are. `everyone` is in order."""
    numbers = {rank.rank for rank in ranks}
    place = next(filter(None, (threads.place(describe.frames(rank)) for rank in ranks)), None)
    return Cause(
        kind=kind,
        ranks=tuple(sorted(numbers)),
        summary=summary,
        location=Location(place.file, place.line, place.function) if place else None,
        source=place.source if place else "",
        hosts=tuple(sorted({rank.host for rank in ranks if rank.host})),
        advice=advice,
        stacks=describe.stacks(everyone, numbers),
        notes=describe.unseen(everyone),
    )


def circumstance(
    kind: str, summary: str, advice: str, exit_code: int, evidence: Iterable[RankEvidence] = ()
) -> Cause:
    """For an ending that no rank brought about. It says where those that still ran were."""
    running = [rank for rank in _in_order(evidence) if rank.exit_code is None]
    cause = about(kind, (), running, summary, advice)
    return dataclasses.replace(cause, exit_code=exit_code, places=describe.places(running))


def frozen(evidence: Iterable[RankEvidence], summary: str) -> Cause:
    """For a silent job in which nobody is known to wait for anybody."""
    everyone = _in_order(evidence)
    advice = "Look at what the ranks wait for. If the job is only quiet, raise timeouts.silence."
    cause = about("hang", _running(everyone) or everyone, everyone, summary, advice)
    places = describe.places(_running(everyone))
    return dataclasses.replace(cause, places=places if len(places) > 1 else ())


def lingering(evidence: Iterable[RankEvidence]) -> Cause | None:
    """For ranks that are silent after the others have finished."""
    if not (running := _running(evidence)):
        return None
    numbers = [rank.rank for rank in running]
    summary = describe.agree(numbers, "has made no progress since the other ranks finished")
    advice = "If it is not still saving or cleaning up, end the job with `launch cancel`."
    return about("hang", running, running, summary, advice)


def by_stacks(evidence: Iterable[RankEvidence]) -> tuple[Cause, float] | None:
    """Where collectives are not recorded: the ranks that stand still somewhere else than most do,
    and for how long all have stood still. It is certain only if there is a majority."""
    everyone, running = _in_order(evidence), _running(evidence)
    places = describe.smallest_first(describe.grouped((r.rank, describe.line(r)) for r in running))
    if len(places) < 2 or not all(rank.is_blind for rank in running):
        return None
    usual = set(places[-1].ranks) if 2 * len(places[-1].ranks) > len(running) else set()
    odd = [rank for rank in running if rank.rank not in usual]
    summary = "the ranks stand still at different lines"
    if usual:
        summary = describe.agree([rank.rank for rank in odd], "is stuck, going by the stacks")
        summary += f": {named(usual)} stand still together at another line"
    advice = "Look at what these lines wait for. The collectives here are not recorded."
    cause = about("hang", odd, everyone, summary, advice)
    seconds = min(rank.unmoved if rank.responsive else rank.quiet for rank in running)
    return dataclasses.replace(cause, places=places, certain=bool(usual)), seconds


def running_well(evidence: Iterable[RankEvidence]) -> Cause:
    return circumstance("running", "no rank is waiting for another", "", 0, evidence)


def only_slow(cause: Cause, seconds: float | None = None) -> Cause:
    """For what would be a hang, had it gone on for long enough."""
    summary = "the ranks are in a collective that has not finished yet"
    if cause.waiting:
        summary = describe.agree(cause.ranks, "is behind the others")
    if seconds:
        summary += f", by {seconds:.0f} s so far"
    advice = "Waits like this are part of any job. If it lasts, timeouts.stall will say so."
    ranks = cause.ranks if cause.waiting else ()
    return dataclasses.replace(
        cause, kind="slow", ranks=ranks, summary=summary, advice=advice, exit_code=0
    )
