"""Processes that run the same compiled program on arrays of different shapes."""

import dataclasses
from collections.abc import Mapping, Sequence

from launcher.diagnosis.classics import Classic
from launcher.model.evidence import Operation, RankEvidence

_ADVICE = (
    "Every process must pass arrays of the same shapes and types, or each compiles a program of "
    "its own. Pad to a length that all processes agree on, and drop or pad a last, smaller batch."
)
_MOST_SHOWN = 3


def _differ(calls: Mapping[int, Operation]) -> bool:
    is_one_program = len({call.name for call in calls.values()}) == 1
    return is_one_program and len({call.inputs for call in calls.values() if call.inputs}) > 1


def recognise(ranks: Sequence[RankEvidence], calls: Mapping[int, Operation]) -> Classic | None:
    """If the sides are equally large, those have strayed whose shapes are new, provided that the
    others still pass what all did before."""
    if not _differ(calls):
        return None
    sides = [call.size for call in calls.values()]
    crowds = sorted(map(sides.count, set(sides)), reverse=True)
    if crowds[1:2] != crowds[:1]:
        return Classic(_ADVICE)
    first = next(iter(calls.values()))
    earlier = {
        each.size
        for rank in ranks
        for each in (*rank.operations, *rank.calls)
        if each.name == first.name and each.seq < first.seq
    }
    return Classic(_ADVICE, tuple(n for n in sorted(calls) if calls[n].size not in earlier))


def in_contrast(calls: Mapping[int, Operation]) -> dict[int, Operation]:
    """The calls as a verdict shows them: a program is named with the inputs that set it apart."""
    programs = {number: call for number, call in calls.items() if call.inputs}
    if len({call.name for call in programs.values()}) != 1:
        return dict(calls)
    shared = set.intersection(*(set(call.inputs) for call in programs.values()))
    shown = dict(calls)
    for number, call in programs.items():
        own = [each for each in call.inputs if each not in shared] or call.inputs
        shapes = ", ".join(own[:_MOST_SHOWN])
        if not _differ(programs):
            shapes = f"exchanging {call.size}"
        shown[number] = dataclasses.replace(call, name=f"{call.name}({shapes})")
    return shown
