"""Recognise the usual reasons why ranks fall out of step, each by its evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.model.evidence import Operation, RankEvidence
from launcher.worker.ranges import named

_NEW_GROUP = (
    "Every rank must call new_group for every group, even one that it is not in, in the same order."
)
_ALONE = (
    "Rank 0 alone made this call. Work that is done on one rank, such as evaluating or saving, "
    "must make no collective call; or else every rank must do it."
)
_SKIPPED = (
    "skipped backward() after a forward pass, and so averaged no gradients for it. Skip a step on "
    "every rank or on none: all_reduce the condition first."
)
_UNUSED = (
    "finished backward() without averaging gradients, which means unused parameters in that step. "
    "Give DDP find_unused_parameters=True, or use them all in every step."
)
_IN_A_PASS = (
    "made this call inside a forward pass that the others have finished without it. Make it on "
    "every rank or on none. In Lightning, log(sync_dist=True) is such a call."
)
_EVEN_OUT = "If that is uneven data, give every rank the same number of batches"


@dataclass(frozen=True)
class Classic:
    advice: str | None = None
    ranks: tuple[int, ...] = ()
    """Those that strayed, if this evidence tells."""


def recognise(ranks: Sequence[RankEvidence], calls: Mapping[int, Operation]) -> Classic:
    """`calls` are those at which the ranks part. A rank that has left has none."""
    if any(call.group == "new_group" for call in calls.values()):
        return Classic(_NEW_GROUP)
    found = _by_passes(ranks, calls) or _alone(ranks, calls) or _left_a_loop(ranks, calls)
    return found or Classic()


def _about(ranks: Sequence[RankEvidence], predicate: str) -> Classic:
    numbers = tuple(rank.rank for rank in ranks)
    return Classic(f"{named(numbers).capitalize()} {predicate}", numbers)


def _is_averaging(rank: RankEvidence, call: Operation | None) -> bool:
    """DDP does that from C++, during the backward pass."""
    if call:
        return not call.site and "reduce" in call.name
    frames = rank.error.frames if rank.error else rank.stack
    return any(frame.function == "backward" for frame in frames)


def _is_in_a_forward_pass(rank: RankEvidence) -> bool:
    """It has a batch, then, though the pass is counted only when it ends."""
    return any(frame.function == "_run_ddp_forward" for frame in rank.stack)


def _has_got_past(rank: RankEvidence, call: Operation | None) -> bool:
    """Whether it has gone on from that call to average the gradients of another step."""
    if call is None or not call.site:
        return False
    later = [each for each in rank.operations if each.group == call.group and each.seq > call.seq]
    return any(_is_averaging(rank, each) for each in later)


def _by_passes(ranks: Sequence[RankEvidence], calls: Mapping[int, Operation]) -> Classic | None:
    """Some ranks are averaging the gradients of a step, and the others have gone on."""
    training = [rank for rank in ranks if rank.forwards]
    averaging = {rank.rank: rank for rank in training if _is_averaging(rank, calls.get(rank.rank))}
    gone_on = [rank for rank in training if rank.rank not in averaging]
    if not averaging:
        return None
    usual = min(averaging.values(), key=lambda rank: rank.forwards - rank.backwards)
    skips = usual.forwards - usual.backwards
    if skipped := [rank for rank in training if rank.forwards - rank.backwards > skips]:
        return _about(skipped, _SKIPPED)
    if any(_has_got_past(rank, calls.get(rank.rank)) for rank in gone_on):
        return None  # its passes were counted later than the call
    if unused := [rank for rank in gone_on if rank.forwards >= usual.forwards]:
        return _about(unused, _UNUSED)
    if not gone_on:
        return None
    if all(rank.rank in calls and _is_in_a_forward_pass(rank) for rank in gone_on):
        return _about(gone_on, _IN_A_PASS)
    if [rank.rank for rank in gone_on] == [0] and _alone(ranks, calls):  # both explanations fit
        return Classic(f"{_ALONE} If it has only run out of batches, the cause is uneven data.")
    steps = f"ran {gone_on[0].forwards} steps where others went on to step {usual.forwards}."
    uneven = f"{steps} {_EVEN_OUT} (drop_last=True), or use DDP's join()."
    return Classic(_about(gone_on, uneven).advice)


def times_made(rank: RankEvidence, call: Operation) -> int:
    """How often, of late, the rank has made a call from the same lines."""
    places = [
        {
            e.seq or -index
            for index, e in enumerate(made)
            if (e.site, e.callers) == (call.site, call.callers)
        }
        for made in (rank.calls, rank.operations)
    ]
    return max(map(len, places)) if call.site else 0


def _alone(ranks: Sequence[RankEvidence], calls: Mapping[int, Operation]) -> Classic | None:
    """No other rank is known ever to have come to the lines of rank 0's call."""
    call, others = calls.get(0), [rank for rank in ranks if rank.rank != 0]
    is_known = any(rank.calls or rank.operations for rank in others)
    if not (call and call.site and is_known) or any(times_made(rank, call) for rank in others):
        return None
    if _left_a_loop(ranks, calls):  # both explanations fit
        return Classic(f"{_ALONE} If it has only left a loop early, the cause is uneven data.")
    return Classic(_ALONE)


def _has_left(rank: RankEvidence) -> bool:
    return rank.exit_code is not None or rank.left_at is not None


def _left_a_loop(ranks: Sequence[RankEvidence], calls: Mapping[int, Operation]) -> Classic | None:
    """Some ranks are still making a call that the others used to make."""
    looping = {r.rank for r in ranks if r.rank in calls and times_made(r, calls[r.rank]) > 2}
    if not looping:
        return None
    call = calls[min(looping)]
    left = [
        rank
        for rank in ranks
        if rank.rank not in looping and times_made(rank, call) > 1
        if (calls[rank.rank].site != call.site if rank.rank in calls else _has_left(rank))
    ]
    advice = f"left a loop that others are still in. {_EVEN_OUT}."
    if any(rank.rank in calls for rank in left):
        advice = f"took a branch that the others did not, or left their loop early. {_EVEN_OUT}."
    return Classic(_about(left, advice).advice) if left else None


def joined_again(ranks: Sequence[RankEvidence]) -> str | None:
    """Advice, if a child of one of these ranks has joined the job in its parent's name."""
    doubled = {rank.rank: rank.joined_again for rank in ranks if rank.joined_again}
    if not doubled:
        return None
    call = doubled[min(doubled)]
    return (
        f"A child process of {named(doubled)} joined the group again, at {call.site}. A worker "
        f"that is spawned imports the script anew: put {call.name} under "
        '`if __name__ == "__main__":`.'
    )
