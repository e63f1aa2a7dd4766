"""A verdict from dump files alone, for `launch analyze`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.diagnosis import mismatches, positions, waits
from launcher.diagnosis.positions import GroupKey, is_unfinished, key
from launcher.diagnosis.verdict import diagnose
from launcher.hookspecs import Provider
from launcher.model.evidence import Cause, Operation, RankEvidence
from launcher.worker import ranges


def read(
    paths: Iterable[Path], providers: Sequence[Provider], not_before: float = 0
) -> tuple[dict[int, RankEvidence], list[str]]:
    """What the files say about each rank, and what was wrong with any of them. Dumps that are known
    to have been taken before `not_before` are left out."""
    ranks: dict[int, RankEvidence] = {}
    problems = []
    for path in paths:
        for provider in providers:
            try:
                found = provider.read_dump(path)
            except (OSError, ValueError) as error:
                problems.append(f"{path.name} was skipped: {error}")
                break
            if found:
                taken = found.dump and found.dump.taken
                if not taken or taken >= not_before:
                    ranks[found.rank] = _merged(ranks.get(found.rank, found), found)
                if found.stderr:
                    problems.append(f"{path.name}: {found.stderr}")
                break
    return ranks, problems


def _merged(one: RankEvidence, other: RankEvidence) -> RankEvidence:
    """A rank can have a recorder for the host and one for its device, and dumps of each from
    different times."""

    def progress(operations: list[Operation]) -> tuple[int, int, int]:
        reached = {key(each): each.seq for each in operations}
        done = {key(each): each.seq for each in operations if not is_unfinished(each)}
        return sum(reached.values()), sum(done.values()), sum(bool(e.site) for e in operations)

    operations: list[Operation] = []
    for queued in (True, False):
        both = [[e for e in each.operations if e.queued == queued] for each in (one, other)]
        operations += max(both, key=progress)
    dumps = [each.dump for each in (one, other) if each.dump]
    newest = max(dumps, key=lambda each: (each.last_call or 0, each.taken or 0), default=None)
    stack = one.stack or other.stack
    return dataclasses.replace(one, operations=tuple(operations), stack=stack, dump=newest)


def is_too_thin(found: dict[int, RankEvidence]) -> bool:
    return sum(bool(rank.operations) for rank in found.values()) < 2


def judge(found: dict[int, RankEvidence]) -> tuple[Cause | None, list[str]]:
    """The cause, and the ways in which the evidence is thin."""
    ranks = _mark_last_calls(_without_impossible_positions(_infer_members(list(found.values()))))
    groups = {operation.members for rank in ranks for operation in rank.operations}
    expected = set().union(*map(positions.members, groups))
    doubts = []
    if absent := expected - {number for number, rank in found.items() if rank.operations}:
        doubts.append(f"no collectives are on record for {ranges.named(absent)}")
    if is_too_thin(found):
        return None, [*doubts, "too thin to judge: fewer than two ranks recorded a collective"]
    cause = diagnose(ranks)
    if cause and cause.kind == "hang" and absent.issuperset(cause.ranks):
        cause = dataclasses.replace(cause, certain=False)
        doubts.append("thin evidence: a stuck rank often writes no dump, but so does a lost one")
    return cause, doubts


def _with(rank: RankEvidence, operations: Iterable[Operation]) -> RankEvidence:
    return dataclasses.replace(rank, operations=tuple(operations))


def _infer_members(ranks: list[RankEvidence]) -> list[RankEvidence]:
    """gloo's dumps do not list a group's ranks: take those who used it, and all for the default."""
    users: dict[str, set[int]] = defaultdict(set)
    for rank in ranks:
        for operation in rank.operations:
            if not operation.members:
                users[operation.group].add(rank.rank)
    if not users:
        return ranks
    users["0"] = set(range(max(rank.rank for rank in ranks) + 1))
    members = {group: ranges.compress(numbers, strides=True) for group, numbers in users.items()}

    def completed(each: Operation) -> Operation:
        return each if each.members else dataclasses.replace(each, members=members[each.group])

    return [_with(rank, map(completed, rank.operations)) for rank in ranks]


def _without_impossible_positions(ranks: list[RankEvidence]) -> list[RankEvidence]:
    """A bare position may come from a counter of sends and receives. It cannot be one of
    collectives if it lies beyond all that a waiting peer has issued."""
    reached = positions.Positions(ranks, positions.recorded).reached
    limits: dict[GroupKey, int] = {}
    for rank in ranks:
        for group in {key(each) for each in rank.operations if each.seq and is_unfinished(each)}:
            limits[group] = max(limits.get(group, 0), reached[group][rank.rank])

    def is_possible(each: Operation) -> bool:
        return bool(each.name or each.size) or each.seq <= limits.get(key(each), each.seq)

    return [_with(rank, filter(is_possible, rank.operations)) for rank in ranks]


def _mark_last_calls(ranks: list[RankEvidence]) -> list[RankEvidence]:
    """gloo shows a collective that timed out as complete. If a member whose dump we have never
    made it, it cannot have been."""
    if any(is_unfinished(each) for rank in ranks for each in rank.operations):
        return ranks

    def reopened(rank: RankEvidence) -> RankEvidence:
        last = [
            e if e.queued else dataclasses.replace(e, state="failed") for e in rank.operations[-1:]
        ]
        return _with(rank, (*rank.operations[:-1], *last))

    trial = [reopened(rank) for rank in ranks]
    graph = waits.Graph(trial)
    if mismatches.find(trial, graph):
        return trial
    blocked = {number for number, wait in graph.waits.items() if wait.missing & graph.ranks.keys()}
    return [new if new.rank in blocked else old for old, new in zip(ranks, trial, strict=True)]
