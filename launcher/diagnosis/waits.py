"""Who waits for whom, and where ranks disagree about a collective."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from launcher.model.evidence import Operation, RankEvidence
from launcher.worker import ranges

GroupKey = tuple[str, str]
_Source = Callable[[RankEvidence], Sequence[Operation]]
_SOURCES: tuple[_Source, _Source] = (lambda rank: rank.operations, lambda rank: rank.calls)
# No recorder sees these, so they are followed through the Python calls alone.
SETUP_GROUPS = ("init", "new_group", "monitored")
_LATELY = 6  # a rank that skips a collective may get through a few more before it is held


@dataclass(frozen=True)
class Wait:
    operation: Operation
    missing: frozenset[int]


@dataclass(frozen=True)
class Mismatch:
    calls: dict[int, Operation]
    odd: tuple[int, ...]
    """The minority; everyone, if there is no majority."""
    settled: bool
    """False while the members that have not made the call could still tip the count."""


@functools.lru_cache(maxsize=4096)
def members(text: str) -> frozenset[int]:
    try:
        return frozenset(ranges.expand(text))
    except ValueError:
        return frozenset()


def _key(operation: Operation) -> GroupKey:
    return operation.group, operation.members


def is_victim(rank: RankEvidence) -> bool:
    error = rank.error or rank.last_failure
    return error is not None and error.blame != "own"


class _Positions:
    """How far each rank has come in each group, by one of the two sources."""

    def __init__(self, ranks: Iterable[RankEvidence], source: _Source) -> None:
        self.reached: dict[GroupKey, dict[int, int]] = defaultdict(dict)
        self.behind: dict[tuple[GroupKey, int], frozenset[int]] = {}
        for rank in ranks:
            for operation in source(rank):
                reached = self.reached[_key(operation)]
                reached[rank.rank] = max(reached.get(rank.rank, 0), operation.seq)

    def missing(self, operation: Operation) -> frozenset[int]:
        key = _key(operation), operation.seq
        if key not in self.behind:
            reached = self.reached[key[0]]
            everyone = members(operation.members) or reached
            self.behind[key] = frozenset(r for r in everyone if reached.get(r, 0) < operation.seq)
        return self.behind[key]


def find_waits(ranks: Sequence[RankEvidence]) -> dict[int, Wait]:
    """For each rank that is blocked, or failed while it was: in what, and who has not come."""
    recorded, called = (_Positions(ranks, source) for source in _SOURCES)
    # A rank that died or holds the GIL gives no recording, but its Python calls may place it.
    unrecorded = frozenset(rank.rank for rank in ranks if rank.calls and not rank.operations)
    waits = {}
    for rank in filter(_could_be_waiting, ranks):
        call, operation = _unfinished_call(rank), _unfinished_operation(rank)
        if direct := next((each for each in (call, operation) if each and not each.seq), None):
            others = members(direct.members) if direct.peer is None else frozenset([direct.peer])
            waits[rank.rank] = Wait(direct, others - {rank.rank})
        elif call and (call.group in SETUP_GROUPS or not operation):
            waits[rank.rank] = Wait(call, called.missing(call))
        elif operation:
            missing = recorded.missing(operation)
            if call and missing & unrecorded:
                missing -= unrecorded - called.missing(call)
            waits[rank.rank] = Wait(operation, missing)
    return waits


def _could_be_waiting(rank: RankEvidence) -> bool:
    if rank.stopped or (rank.error and rank.error.blame == "own"):
        return False
    return rank.exit_code is None or is_victim(rank)


def _unfinished_call(rank: RankEvidence) -> Operation | None:
    """The call from Python that it is in, or in which another rank made it fail."""
    if pending := [call for call in rank.calls if call.state == "pending"]:
        return pending[-1]
    if is_victim(rank) and rank.calls and rank.calls[-1].state == "failed":
        return rank.calls[-1]
    return None


def _unfinished_operation(rank: RankEvidence) -> Operation | None:
    """The same, by the framework's recorder."""
    if unfinished := [each for each in rank.operations if each.state != "done"]:
        return unfinished[-1]
    # gloo marks a collective that failed as complete, so for a victim the last one counts.
    return rank.operations[-1] if rank.operations and is_victim(rank) else None


def at_rest(ranks: Sequence[RankEvidence]) -> bool:
    """Whether no rank can get any further. A call that all have reached is about to return."""
    blocked = {number for number, wait in find_waits(ranks).items() if wait.missing}
    return all(r.exit_code is not None or r.error or r.rank in blocked for r in ranks)


def roots(waits: dict[int, Wait]) -> set[int]:
    """Those whom someone waits for, and who wait for nobody."""
    awaited = set().union(*{wait.missing for wait in waits.values()})
    return awaited - waits.keys()


def in_deadlock(waits: dict[int, Wait]) -> set[int]:
    """When everyone waits for someone: the ranks that wait for each other, or, if no two do,
    all those that wait and are waited for."""
    awaited = set().union(*{wait.missing for wait in waits.values()})
    stuck = {rank for rank in awaited & waits.keys() if waits[rank].missing}
    by_awaited: dict[frozenset[int], set[int]] = defaultdict(set)
    for rank in stuck:
        by_awaited[waits[rank].missing].add(rank)
    mutual = set()
    for missing, ranks in by_awaited.items():
        for theirs in {waits[other].missing for other in missing & stuck}:
            mutual |= ranks & theirs
    return mutual or stuck


def least_crowded(waits: dict[int, Wait], among: set[int]) -> set[int]:
    """Those whose call the fewest ranks have made. A point-to-point call is a crowd of one."""
    places = {rank: (_key(w.operation), w.operation.seq or -1 - rank) for rank, w in waits.items()}
    crowds = Counter(places.values())
    fewest = min(crowds[places[rank]] for rank in among)
    return {rank for rank in among if crowds[places[rank]] == fewest}


def broke_routine(rank: RankEvidence) -> bool:
    """Whether, of late, a collective that had always led to the same one led to another."""
    collectives = [each for each in rank.operations if each.seq]
    steps = [(_key(each), each.name, each.size) for each in collectives]
    # Each group's record has its own start, and the order is whole only after the last of those.
    starts: dict[GroupKey, tuple[int, int]] = {}
    for index, each in enumerate(collectives):
        starts.setdefault(_key(each), (index, each.seq))
    whole = max((index for index, seq in starts.values() if seq > 1), default=0)
    followers: dict[object, list[object]] = defaultdict(list)
    for index in range(whole, len(steps) - 1):
        earlier = followers[steps[index]]
        routine = len(earlier) >= 2 and earlier[-1] == earlier[-2]
        if index >= len(steps) - _LATELY and routine and steps[index + 1] not in earlier:
            return True
        earlier.append(steps[index + 1])
    return False


def find_mismatch(ranks: Sequence[RankEvidence]) -> Mismatch | None:
    by_recorder, by_calls = (_first_mismatch(ranks, source) for source in _SOURCES)
    # Counting Python calls goes wrong if some ranks make the same call from C++, so it is used
    # only to fill in for ranks that left no recording.
    recorded = {rank.rank for rank in ranks if rank.operations}
    if by_calls and by_calls.calls.keys() <= recorded:
        by_calls = None
    found = [each for each in (by_recorder, by_calls) if each]
    return max(found, key=lambda each: len(each.calls), default=None)


def _first_mismatch(ranks: Sequence[RankEvidence], source: _Source) -> Mismatch | None:
    table: dict[tuple[int, GroupKey], dict[int, Operation]] = defaultdict(dict)
    for rank in ranks:
        for operation in source(rank):
            if operation.seq and operation.name and operation.group not in SETUP_GROUPS:
                table[operation.seq, _key(operation)][rank.rank] = operation
    for place in sorted(table):
        by_call: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, operation in table[place].items():
            by_call[operation.name, operation.size].append(number)
        if len(by_call) > 1:
            largest, second = sorted(by_call.values(), key=len, reverse=True)[:2]
            innocent = set(largest) if len(largest) > len(second) else set()
            absent = len(members(place[1][1]) - table[place].keys())
            settled = not absent or len(largest) > len(second) + absent
            return Mismatch(table[place], tuple(sorted(table[place].keys() - innocent)), settled)
    return None
