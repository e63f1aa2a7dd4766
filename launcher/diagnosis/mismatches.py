"""Where ranks disagree about a collective."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from launcher.diagnosis import positions, waits
from launcher.diagnosis.positions import GroupKey, Source, is_setup, is_unfinished, key, members
from launcher.model.evidence import Operation, RankEvidence

_LATELY = 6  # a rank that strays may get through a few more collectives before it is held

_Votes = dict[int, Operation]


@dataclass(frozen=True)
class Mismatch:
    calls: dict[int, Operation]
    odd: tuple[int, ...]
    """The minority; everyone, if there is no majority."""
    settled: bool
    """False while the members that have not made the call could still tip the count."""
    age: int = 0
    """How many operations a rank has made since, at the most."""

    @property
    def is_recent(self) -> bool:
        return self.age < _LATELY


def find(ranks: Sequence[RankEvidence], graph: waits.Graph) -> Mismatch | None:
    if about_groups := _about_groups(ranks, graph):
        return about_groups
    by_recorder, by_calls = _first(ranks, positions.recorded), _first(ranks, positions.called)
    # Counting Python calls goes wrong if some ranks make the same call from C++. So it is used only
    # for ranks that left no recording, and where the framework has itself reported a mismatch.
    is_reported = any(rank.error and rank.error.blame == "mismatch" for rank in ranks)
    named = {rank.rank for rank in ranks if any(each.name for each in positions.recorded(rank))}
    if by_calls and by_calls.calls.keys() <= named and not is_reported:
        by_calls = None
    found = [each for each in (by_recorder, by_calls) if each]
    if found or not is_reported:
        return max(found, key=lambda each: len(each.calls), default=None)
    return _against_native_calls(ranks, graph) or _by_line(ranks)


def _first(ranks: Sequence[RankEvidence], source: Source) -> Mismatch | None:
    table: dict[tuple[GroupKey, int], _Votes] = defaultdict(dict)
    ages: dict[tuple[GroupKey, int], int] = defaultdict(int)
    for rank in ranks:
        for age, operation in enumerate(reversed(source(rank))):
            if operation.seq and not is_setup(operation):
                place = key(operation), operation.seq
                table[place].setdefault(rank.rank, operation)
                ages[place] = max(ages[place], age)
    uneven = set()  # groups that have completed a nameless collective with unequal sizes
    first: dict[GroupKey, Mismatch] = {}
    for place in sorted(table):
        group, votes = place[0], table[place]
        if group in first:
            continue
        if found := _by_name(votes):
            first[group] = dataclasses.replace(found, age=ages[place])
        elif group not in uneven and (found := _by_size_alone(votes)):
            if any(map(is_unfinished, votes.values())):
                if len(found.odd) < len(found.calls):
                    first[group] = dataclasses.replace(found, age=ages[place])
            else:
                uneven.add(group)
    return max(first.values(), key=lambda each: each.age, default=None)


def _by_name(votes: _Votes) -> Mismatch | None:
    named = {number: each for number, each in votes.items() if each.name}
    if found := _count(named, lambda each: (each.name, each.size)):
        return found
    # A call for objects begins by exchanging their sizes, which can pair with a plain tensor.
    from_python = {number: each for number, each in named.items() if each.site}
    is_known = any(each.called_as for each in from_python.values())
    return _count(from_python, lambda each: "object" in each.called_as) if is_known else None


def _by_size_alone(votes: _Votes) -> Mismatch | None:
    """Without names, unequal sizes may be an all_to_all that is as it should be."""
    sized = {number: each for number, each in votes.items() if each.size}
    return (
        _count(sized, lambda each: each.size) if any(not e.name for e in sized.values()) else None
    )


def _count(
    votes: _Votes, choice: Callable[[Operation], Hashable], voters: int = 0
) -> Mismatch | None:
    sides: dict[Hashable, list[int]] = defaultdict(list)
    for number, operation in votes.items():
        sides[choice(operation)].append(number)
    if len(sides) < 2:
        return None
    largest, second = sorted(sides.values(), key=len, reverse=True)[:2]
    innocent = set(largest) if len(largest) > len(second) else set()
    absent = max(0, (voters or len(members(votes[largest[0]].members))) - len(votes))
    settled = not absent or len(largest) > len(second) + absent
    return Mismatch(votes, tuple(sorted(votes.keys() - innocent)), settled)


def _about_groups(ranks: Sequence[RankEvidence], graph: waits.Graph) -> Mismatch | None:
    """Calls of `new_group` that disagree, if that has done harm. Where each rank makes a group of
    itself alone, or the groups are never used, it does none."""
    table: dict[int, _Votes] = defaultdict(dict)
    for rank in ranks:
        for each in (*rank.calls, *rank.operations):
            if each.group == "new_group":
                table[each.seq][rank.rank] = each
    in_trouble = {members(wait.operation.members) for wait in graph.waits.values()}
    for seq in sorted(table):
        votes = table[seq]
        found = _count(votes, lambda each: each.size, len(ranks))
        asked_for = {members(each.size.removeprefix("ranks ")) for each in votes.values()}
        is_in_use = any(1 < len(each) < len(ranks) for each in asked_for & in_trouble)
        if found and (is_in_use or any(map(is_unfinished, votes.values()))):
            return found
    return None


def _against_native_calls(ranks: Sequence[RankEvidence], graph: waits.Graph) -> Mismatch | None:
    """Some ranks made a call from Python while the others were in one from C++, and the ranks that
    this aborted have left no recording."""
    ahead = {}
    for rank in ranks:
        for call in rank.calls[-1:]:
            if call.seq and not is_setup(call) and graph.called.missing(call):
                ahead[rank.rank] = call
    if not ahead:
        return None
    others = {
        number: next(filter(is_unfinished, recorded), recorded[-1])
        for number in graph.called.missing(next(iter(ahead.values())))
        if number in graph.ranks and (recorded := positions.recorded(graph.ranks[number]))
    }
    return Mismatch(ahead | others, tuple(sorted(ahead)), settled=True)


def _by_line(ranks: Sequence[RankEvidence]) -> Mismatch | None:
    """The calls look alike, but the framework says that they differ. So go by who made them."""
    call = next(filter(None, map(waits.unfinished_call, ranks)), None)
    if call is None or not call.seq:
        return None
    place = key(call), call.seq
    votes = {r.rank: each for r in ranks for each in r.calls if (key(each), each.seq) == place}
    return _count(votes, lambda each: (each.site, each.callers))


def broke_routine(rank: RankEvidence) -> bool:
    """Whether, of late, a collective that had always led to the same one led to another."""
    collectives = [each for each in positions.recorded(rank) if each.seq]
    stuck_at = next((i for i, each in enumerate(collectives) if is_unfinished(each)), None)
    if stuck_at is not None and collectives[stuck_at].queued:
        del collectives[stuck_at + 1 :]
    steps = [(key(each), each.name, each.size) for each in collectives]
    # Each group's record has its own start, and the order is whole only after the last of those.
    starts: dict[GroupKey, tuple[int, int]] = {}
    for index, each in enumerate(collectives):
        starts.setdefault(key(each), (index, each.seq))
    whole = max((index for index, seq in starts.values() if seq > 1), default=0)
    followers: dict[object, list[object]] = defaultdict(list)
    for index in range(whole, len(steps) - 1):
        earlier = followers[steps[index]]
        routine = len(earlier) >= 2 and earlier[-1] == earlier[-2]
        if index >= len(steps) - _LATELY and routine and steps[index + 1] not in earlier:
            return True
        earlier.append(steps[index + 1])
    return False
