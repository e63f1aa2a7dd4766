"""Ranks that should each have their own data get the same batches."""

from collections import defaultdict

from launcher.diagnosis import positions
from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding
from launcher.model.samples import Feeding
from launcher.worker.ranges import named

KIND = "same_data"
_PASSES = 12
_FEWEST_DIFFERENT = 4
"""One batch again and again is a benchmark's, or a whole graph with labels that we do not see."""
_ADVICE = (
    "Give each rank its own part of the data: use a DistributedSampler, split an IterableDataset "
    "by rank, or add the rank to the seed that makes the data."
)


def find(seen: Seen) -> JobFinding | None:
    teams: dict[str, dict[int, Feeding]] = defaultdict(dict)
    for rank, own in sorted(seen.tensors.items()):
        if own.feeding:
            teams[own.feeding.members][rank] = own.feeding
    complete = [team for name, team in teams.items() if len(team) == len(positions.members(name))]
    groups = [group for team in complete for group in _fed_alike(team)]
    if not groups:
        return None
    summary = (
        f"{named(groups[0])} were given the same inputs in each of {_PASSES} passes in a row, so "
        f"they do the work of one, and a step sees less data than was meant."
    )
    if groups[1:]:
        summary += f" The same goes for {len(groups) - 1} more such sets of ranks."
    ranks = sorted(rank for group in groups for rank in group)
    return JobFinding(KIND, tuple(ranks), summary, advice=_ADVICE)


def _fed_alike(team: dict[int, Feeding]) -> list[list[int]]:
    numbers = [{batch.number for batch in feeding.batches} for feeding in team.values()]
    latest = sorted(set.intersection(*numbers))[-_PASSES:]
    if len(latest) < _PASSES:
        return []
    needs_the_loss = any(feeding.needs_equal_losses for feeding in team.values())
    alike: dict[object, list[int]] = defaultdict(list)
    for rank, feeding in team.items():
        batches = [batch for batch in feeding.batches if batch.number in latest]
        losses = tuple(batch.loss for batch in batches if needs_the_loss)
        if len({batch.inputs for batch in batches}) >= _FEWEST_DIFFERENT and None not in losses:
            alike[tuple(batch.inputs for batch in batches), losses].append(rank)
    return [ranks for ranks in alike.values() if len(ranks) > 1]
