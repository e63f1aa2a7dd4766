"""How far each rank has come in each group."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from launcher.model.evidence import Operation, RankEvidence
from launcher.worker import ranges

GroupKey = tuple[str, str, bool]
Source = Callable[[RankEvidence], Sequence[Operation]]
_SETUP = ("init", "new_group", "split_group", "monitored")


def recorded(rank: RankEvidence) -> Sequence[Operation]:
    return [each for each in rank.operations if not is_setup(each)]


def called(rank: RankEvidence) -> Sequence[Operation]:
    return rank.calls


def is_setup(operation: Operation) -> bool:
    """No recorder sees these, so they are followed through the Python calls alone."""
    return operation.group.partition(" ")[0] in _SETUP


@functools.lru_cache(maxsize=4096)
def members(text: str) -> frozenset[int]:
    try:
        return frozenset(ranges.expand(text))
    except ValueError:
        return frozenset()


def key(operation: Operation) -> GroupKey:
    """Operations with the same key are numbered together. A group can have one backend on the
    host and another on a device, and every rank counts every call of `new_group`."""
    shared = "" if operation.group == "new_group" else operation.members
    return operation.group, shared, operation.queued


def is_unfinished(operation: Operation) -> bool:
    return operation.state != "done"


class Positions:
    def __init__(self, ranks: Iterable[RankEvidence], source: Source) -> None:
        self.reached: dict[GroupKey, dict[int, int]] = defaultdict(dict)
        self.completed: dict[GroupKey, dict[int, int]] = defaultdict(dict)
        self._behind: dict[tuple[GroupKey, str, int], frozenset[int]] = {}
        for rank in ranks:
            oldest: dict[GroupKey, int] = {}
            for each in (each for each in source(rank) if each.seq):
                group = key(each)
                last = max(self.reached[group].get(rank.rank, 0), each.seq)
                if is_unfinished(each):
                    oldest.setdefault(group, each.seq)
                self.reached[group][rank.rank] = last
                self.completed[group][rank.rank] = oldest.get(group, last + 1) - 1

    def missing(self, operation: Operation) -> frozenset[int]:
        """The members that have not issued it."""
        place = key(operation), operation.members, operation.seq
        if place not in self._behind:
            reached = self.reached[key(operation)]
            everyone = members(operation.members) or reached
            self._behind[place] = frozenset(
                r for r in everyone if reached.get(r, 0) < operation.seq
            )
        return self._behind[place]


def settled(ranks: Sequence[RankEvidence]) -> list[RankEvidence]:
    """Decide the state of operations that are only known to have been issued: one that some member
    has not issued cannot have finished. One without a number says that its rank cannot count the
    group's collectives, which makes the other members' counts useless."""
    if not any(each.state == "issued" for rank in ranks for each in rank.operations):
        return list(ranks)
    reached = Positions(ranks, recorded).reached
    issued = (each for rank in ranks for each in rank.operations if each.state == "issued")
    uncounted = {key(each) for each in issued if not each.seq}
    heard = {rank.rank for rank in ranks if rank.responsive and not rank.error}

    @functools.cache
    def least(group: GroupKey) -> int:
        """A member that did not answer is taken to be behind only if nobody else is."""
        counts = {number: reached[group].get(number) for number in members(group[1])}
        known = [count or 0 for number, count in counts.items() if count or number in heard]
        is_level = len(set(known)) == 1
        return (
            min(known, default=0) - 1
            if is_level and len(known) < len(counts)
            else min(known, default=0)
        )

    def decided(operation: Operation) -> list[Operation]:
        if operation.state != "issued":
            return [operation]
        if key(operation) in uncounted:
            return []
        first = least(key(operation)) + 1
        if operation.seq < first:
            return [dataclasses.replace(operation, state="done")]
        # A bare count stands for all the collectives up to it.
        numbers = [operation.seq] if operation.name else sorted({first, operation.seq})
        return [dataclasses.replace(operation, state="pending", seq=seq) for seq in numbers]

    return [
        dataclasses.replace(
            rank, operations=tuple(new for old in rank.operations for new in decided(old))
        )
        for rank in ranks
    ]
