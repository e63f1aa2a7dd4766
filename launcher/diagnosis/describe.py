"""Evidence in words, with ranks that have the same story grouped together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from launcher.diagnosis.waits import SETUP_GROUPS, Wait
from launcher.model.evidence import Error, Frame, Group, Operation, RankEvidence
from launcher.worker.ranges import named


def agree(ranks: Sequence[int], predicate: str) -> str:
    """A sentence about some ranks, from a predicate in the singular."""
    if len(ranks) > 1:
        predicate = predicate.replace("is ", "are ", 1).replace("holds", "hold")
    return f"{named(ranks)} {predicate}"


def headline(error: Error) -> str:
    first = next(iter(error.message.strip().splitlines()), "")[:300]
    return f"{error.type}: {first}" if first else error.type


def operation(call: Operation) -> str:
    name = call.name or "a collective"
    if call.group in SETUP_GROUPS:
        return name
    if not call.seq:
        return f"{name} with {'any rank' if call.peer is None else f'rank {call.peer}'}"
    size = f"({call.size})" if call.size else ""
    members = f" (ranks {call.members})" if call.members else ""
    return f"{name}{size} #{call.seq} of group {call.group}{members}"


def _grouped(texts: Iterable[tuple[int, str]]) -> list[Group]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts):
        if text:
            ranks[text].append(rank)
    return [Group(tuple(numbers), text) for text, numbers in ranks.items()]


def calls(by_rank: Mapping[int, Operation]) -> str:
    groups = _grouped((rank, operation(call)) for rank, call in by_rank.items())
    parts = [f"{named(group.ranks)} called {group.text}" for group in groups[:3]]
    if len(groups) > 3:
        parts.append("and so on")
    return "; ".join(parts)


def waiting(waits: Mapping[int, Wait], hurt: Sequence[int]) -> tuple[Group, ...]:
    missing = {
        ranks: f", for {named(ranks)}" for ranks in {w.missing for w in waits.values()} if ranks
    }
    texts = [
        (n, f"in {operation(w.operation)}{missing.get(w.missing, '')}") for n, w in waits.items()
    ]
    return tuple(_grouped([*texts, *((rank, "lost contact, and failed") for rank in hurt)]))


def _stack(frames: Sequence[Frame]) -> str:
    lines = []
    for frame in frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if frame.source:
            lines.append(f"    {frame.source}")
    return "\n".join(lines)


def _stack_or_error(rank: RankEvidence, is_culprit: bool) -> str:
    error = rank.error
    if error and error.traceback and error.blame == "own":
        return error.traceback.rstrip()
    if error:  # a victim's message names its own peer, which would keep each one apart
        return f"{_stack(error.frames)}\n{error.type} (caused by another rank)".lstrip("\n")
    if stack := _stack(rank.exit_stack or rank.stack):
        return stack
    return rank.stderr.rstrip() if is_culprit else ""


def stacks(ranks: Sequence[RankEvidence], culprits: set[int]) -> tuple[Group, ...]:
    """Each distinct traceback or stack with its ranks, the culprits' first."""
    groups = _grouped((rank.rank, _stack_or_error(rank, rank.rank in culprits)) for rank in ranks)
    return tuple(sorted(groups, key=lambda group: culprits.isdisjoint(group.ranks)))
