"""Evidence in words, with ranks that have the same story grouped together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from launcher.diagnosis.waits import SETUP_GROUPS, Wait
from launcher.model.evidence import Error, Frame, Group, Operation, RankEvidence
from launcher.worker.ranges import named


def agree(ranks: Sequence[int], predicate: str) -> str:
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
    return "; ".join(parts + ["and so on"] * (len(groups) > 3))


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
        lines += [f"    {frame.source}"] * bool(frame.source)
    return "\n".join(lines)


def stacks(ranks: Sequence[RankEvidence], culprits: set[int]) -> tuple[Group, ...]:
    def story(rank: RankEvidence) -> str:
        if rank.error and rank.error.traceback and rank.error.blame == "own":
            return rank.error.traceback.rstrip()
        if rank.error:  # a victim's message names its own peer, which would keep each one apart
            return (
                f"{_stack(rank.error.frames)}\n{rank.error.type} (caused by another rank)".lstrip(
                    "\n"
                )
            )
        stack = _stack(rank.exit_stack or rank.stack)
        return stack or (rank.stderr.rstrip() if rank.rank in culprits else "")

    groups = _grouped((rank.rank, story(rank)) for rank in ranks)
    return tuple(sorted(groups, key=lambda group: culprits.isdisjoint(group.ranks)))
