"""Verdicts about ranks that start a group of processes of their own, as `mp.spawn` does."""

import dataclasses
from collections.abc import Callable, Sequence

from launcher.diagnosis.waits import is_victim
from launcher.model.evidence import Cause, Group, RankEvidence
from launcher.worker.ranges import named


def look_inside(
    outer: Cause | None,
    ranks: Sequence[RankEvidence],
    diagnose: Callable[[Sequence[RankEvidence]], Cause | None],
) -> Cause | None:
    """`outer` is the verdict on the ranks themselves. Their children may explain it better."""
    parents = [rank for rank in ranks if rank.spawned]
    numbers = [child.rank for parent in parents for child in parent.spawned]
    # Either the children of all the ranks form one group, or each rank's form their own.
    families = [parents] if len(set(numbers)) == len(numbers) else [[each] for each in parents]
    for family in filter(None, families):
        parent_of = {child.rank: parent for parent in family for child in parent.spawned}
        inner = diagnose([child for parent in family for child in parent.spawned])
        if inner and _explains(inner, outer, family):
            return _as_theirs(inner, outer, parent_of, family)
    return outer


def _explains(inner: Cause, outer: Cause | None, family: Sequence[RankEvidence]) -> bool:
    if outer is None:
        return bool(inner.waiting) or inner.kind in ("hang", "mismatch")
    blamed = [parent for parent in family if parent.rank in outer.ranks]
    if not blamed or outer.kind == "hang":
        return bool(blamed) and bool(inner.waiting)
    if any(map(is_victim, blamed)):
        return True
    # How a child died is known better to its parent, unless it raised or went its own way.
    frames = [frame for parent in blamed if parent.error for frame in parent.error.frames]
    is_passed_on = (
        any("/multiprocessing/" in frame.file for frame in frames) or outer.kind == "exit"
    )
    return is_passed_on and inner.kind in ("exception", "mismatch") and inner.certain


def _as_theirs(
    inner: Cause,
    outer: Cause | None,
    parent_of: dict[int, RankEvidence],
    family: Sequence[RankEvidence],
) -> Cause:
    def parents(children: Sequence[int]) -> list[RankEvidence]:
        found = {parent_of[n].rank: parent_of[n] for n in children if n in parent_of}
        return [found[number] for number in sorted(found)] or list(family)

    def regrouped(groups: Sequence[Group], between: str) -> tuple[Group, ...]:
        return tuple(
            Group(
                tuple(parent.rank for parent in parents(group.ranks)),
                f"(spawned {named(group.ranks)}){between}{group.text}",
            )
            for group in groups
        )

    blamed = parents(inner.ranks)
    numbers = tuple(parent.rank for parent in blamed)
    return dataclasses.replace(
        inner,
        ranks=numbers,
        summary=f"among the processes that {named(numbers)} spawned, {inner.summary}",
        hosts=tuple(sorted({parent.host for parent in blamed if parent.host})),
        waiting=regrouped(inner.waiting, " "),
        places=regrouped(inner.places, " "),
        stacks=regrouped(inner.stacks, "\n"),
        exit_code=outer.exit_code if outer else inner.exit_code,
    )
