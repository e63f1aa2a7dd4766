"""A verdict from dump files alone, for `launch analyze`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.diagnosis import waits
from launcher.diagnosis.verdict import diagnose
from launcher.hookspecs import Provider
from launcher.model.evidence import Cause, RankEvidence
from launcher.worker import ranges


def read(
    paths: Iterable[Path], providers: Sequence[Provider]
) -> tuple[dict[int, RankEvidence], list[str]]:
    """What the files say about each rank, and what was wrong with any of them."""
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
                known = ranks.get(found.rank, found)
                ranks[found.rank] = dataclasses.replace(
                    known,
                    operations=found.operations or known.operations,
                    stack=known.stack or found.stack,
                )
                if found.stderr:
                    problems.append(f"{path.name}: {found.stderr}")
                break
    return ranks, problems


def is_too_thin(found: dict[int, RankEvidence]) -> bool:
    return sum(bool(rank.operations) for rank in found.values()) < 2


def judge(found: dict[int, RankEvidence]) -> tuple[Cause | None, list[str]]:
    """The cause, and the ways in which the evidence is thin."""
    ranks = _mark_last_calls(_infer_members(list(found.values())))
    groups = {operation.members for rank in ranks for operation in rank.operations}
    expected = set().union(*map(waits.members, groups))
    doubts = []
    if absent := expected - {rank.rank for rank in ranks if rank.operations}:
        doubts.append(f"no collectives are on record for {ranges.named(absent)}")
    if is_too_thin(found):
        return None, [*doubts, "too thin to judge: fewer than two ranks recorded a collective"]
    cause = diagnose(ranks)
    if cause and cause.kind == "hang":
        # A dump that is missing proves less than one that shows its rank lagging behind.
        if proven := [rank for rank in cause.ranks if rank not in absent]:
            if len(proven) < len(cause.ranks):
                summary = f"{ranges.named(proven)} did not arrive"
                cause = dataclasses.replace(cause, ranks=tuple(proven), summary=summary)
        else:
            cause = dataclasses.replace(cause, certain=False)
            doubts.append(
                "thin evidence: a stuck rank often writes no dump, but so does a lost one"
            )
    return cause, doubts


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
    return [
        dataclasses.replace(
            rank,
            operations=tuple(
                op if op.members else dataclasses.replace(op, members=members[op.group])
                for op in rank.operations
            ),
        )
        for rank in ranks
    ]


def _mark_last_calls(ranks: list[RankEvidence]) -> list[RankEvidence]:
    """gloo shows a collective that timed out as complete. If a member whose dump we have never
    made it, it cannot have been."""
    if any(op.state != "done" for rank in ranks for op in rank.operations):
        return ranks

    def reopened(rank: RankEvidence) -> RankEvidence:
        last = [dataclasses.replace(op, state="failed") for op in rank.operations[-1:]]
        return dataclasses.replace(rank, operations=(*rank.operations[:-1], *last))

    trial = [reopened(rank) for rank in ranks]
    if waits.find_mismatch(trial):
        return trial
    present = {rank.rank for rank in ranks}
    blocked = {n for n, wait in waits.find_waits(trial).items() if wait.missing & present}
    return [new if new.rank in blocked else old for old, new in zip(ranks, trial, strict=True)]
