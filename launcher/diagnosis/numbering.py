"""Whether a rank's calls from Python are numbered as the recorder numbers its peers' collectives.

A rank that dies without a dump leaves only its log of calls. That does not count the collectives
made from C++, such as DDP's, so its #2 can be its peers' #10.
"""

import dataclasses
from collections.abc import Sequence

from launcher.diagnosis import positions
from launcher.model.evidence import Operation, RankEvidence


def _group(operation: Operation) -> tuple[str, str]:
    return operation.group, operation.members


def _counts(operations: Sequence[Operation]) -> dict[tuple[str, str], int]:
    counts: dict[tuple[str, str], int] = {}
    for each in operations:
        counts[_group(each)] = max(counts.get(_group(each), 0), each.seq)
    return counts


def marked(ranks: Sequence[RankEvidence]) -> list[RankEvidence]:
    """If some rank has no recording, set `is_counted_apart` on the calls in each group in which
    another's recorder has counted more collectives than Python has made."""
    if all(positions.recorded(rank) for rank in ranks):
        return list(ranks)
    apart = set()
    for rank in ranks:
        called = _counts(rank.calls)
        recorded = _counts(positions.recorded(rank))
        apart |= {group for group, count in recorded.items() if count > called.get(group, 0)}

    def mark(call: Operation) -> Operation:
        return dataclasses.replace(call, is_counted_apart=True) if _group(call) in apart else call

    return [dataclasses.replace(rank, calls=tuple(map(mark, rank.calls))) for rank in ranks]
