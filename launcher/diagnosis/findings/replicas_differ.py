"""Parameters that should be equal across ranks are not."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from launcher.diagnosis import positions
from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding
from launcher.model.samples import Replica
from launcher.worker.ranges import named

KIND = "replicas_differ"
_TOLERANCE = 1e-4
"""Of a parameter's norm. Machines that round differently stay well within it."""
_ROUNDING = 1e-5
_MOST_NAMES = 4
_BYPASSED = (
    "The model was called without its DDP wrapper, as `model.module(...)` does, so no gradient is "
    "averaged. Call the wrapper."
)
_ADVICE = (
    "Look for a step that only some ranks take, a learning rate or clipping that differs by rank, "
    "no_sync() around the last pass before a step, or a change to the weights on one rank."
)


def find(seen: Seen) -> JobFinding | None:
    """They must differ twice. Once may be a moment in the middle of an exchange."""
    moments: dict[tuple[str, tuple[int, ...]], dict[int, Replica]] = defaultdict(dict)
    for rank, own in seen.tensors.items():
        for replica in own.replicas:
            moments[replica.members, replica.moment][rank] = replica
    first_seen: dict[tuple[str, str], Replica] = {}
    for (members, _), replicas in sorted(moments.items()):
        if len(replicas) < len(positions.members(members)):
            continue
        own_replica, names = replicas[min(replicas)], _differing(replicas)
        if again := [first_seen[members, name] for name in names if (members, name) in first_seen]:
            return _describe(replicas, names, again[0])
        for name in own_replica.sums:
            first_seen.pop((members, name), None)
        first_seen |= {(members, name): own_replica for name in names}
    return None


def _are_alike(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    (total, norm), (other_total, other_norm) = one, other
    allowed = _TOLERANCE * max(norm, other_norm)
    is_total_alike = abs(total - other_total) <= allowed + _ROUNDING * abs(total)
    return is_total_alike and abs(norm - other_norm) <= allowed


def _differing(replicas: Mapping[int, Replica]) -> list[str]:
    first, *others = (replicas[rank].sums for rank in sorted(replicas))
    others = [each for each in others if each is not first]
    return [
        name
        for name, sums in first.items()
        if any(name in each and not _are_alike(sums, each[name]) for each in others)
    ]


def _describe(replicas: Mapping[int, Replica], names: list[str], first: Replica) -> JobFinding:
    sums = {rank: each.sums[names[0]] for rank, each in replicas.items() if names[0] in each.sums}
    usual, count = Counter(sums.values()).most_common(1)[0]
    ranks, where = sorted(replicas), f"between {named(replicas)}"
    odd = sorted(rank for rank in sums if not _are_alike(sums[rank], usual))
    if odd and 2 * count > len(replicas):
        ranks, where = odd, f"between {named(odd)} and the others"
    listed = ", ".join(names[:_MOST_NAMES])
    if names[_MOST_NAMES:]:
        listed += f" and {len(names) - _MOST_NAMES} more"
    summary = (
        f"parameters that should be equal differ {where}, and have since step {first.step:,} or "
        f"before: {listed}. So the ranks train different models."
    )
    if all(each.is_bypassed for each in replicas.values()):
        return JobFinding(KIND, tuple(ranks), summary, first.location, _BYPASSED)
    return JobFinding(KIND, tuple(ranks), summary, advice=_ADVICE)
