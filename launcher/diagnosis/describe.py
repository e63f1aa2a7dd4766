"""Evidence in words, with ranks that have the same story grouped together."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from launcher.diagnosis import forks, messages, pytext, threads
from launcher.diagnosis.positions import is_setup
from launcher.diagnosis.waits import Wait
from launcher.model.evidence import Error, Frame, Group, Operation, RankEvidence, Thread
from launcher.worker.ranges import named

_PLURALS = {"is ": "are ", "holds ": "hold ", "has ": "have ", "waits ": "wait ", "its ": "their "}
_NATIVE_LINES = 4


def agree(ranks: Sequence[int], predicate: str) -> str:
    """A sentence about some ranks, from a predicate in the singular."""
    predicate = f" {predicate}"
    if len(ranks) > 1:
        for singular, plural in _PLURALS.items():
            predicate = predicate.replace(f" {singular}", f" {plural}", 1)
    return f"{named(ranks)}{predicate}"


def headline(error: Error) -> str:
    gist = messages.gist(error.message, "" if error.origin else error.reason)
    text = f"{error.type}: {gist}" if gist else error.type
    if not error.origin:
        return text
    return f"{messages.gist(error.origin, error.reason)}, passed on as {text[:120]}"


def operation(call: Operation) -> str:
    name = call.called_as if "object" in call.called_as else call.name or "a collective"
    size = f"({call.size})" if call.size and "object" not in name else ""
    if call.inputs:  # a program's size is only there to be compared
        size = ""
    if is_setup(call):
        return f"{name}{size}"
    if not call.seq and not call.group:
        return "a collective, when last heard from"
    if not call.seq:
        name = name if call.name not in ("", "coalesced") else "a send or receive"
        return f"{name} with {'any rank' if call.peer is None else f'rank {call.peer}'}"
    group = f" of group {call.group}" if call.group else ""
    members = f" (ranks {call.members})" if call.members else ""
    number = "" if call.is_counted_apart else f" #{call.seq}"
    return f"{name}{size}{number}{group}{members}"


def grouped(texts: Iterable[tuple[int, str]]) -> tuple[Group, ...]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts):
        if text:
            ranks[text].append(rank)
    return tuple(Group(tuple(numbers), text) for text, numbers in ranks.items())


def calls(by_rank: Mapping[int, Operation], verb: str = "called") -> str:
    groups = grouped((rank, operation(call)) for rank, call in by_rank.items())
    parts = [agree(group.ranks, f"{verb} {group.text}") for group in groups[:3]]
    if len(groups) > 3:
        parts.append("and so on")
    return "; ".join(parts)


def waiting(
    waits: Mapping[int, Wait], others: Mapping[int, str], culprits: set[int]
) -> tuple[Group, ...]:
    """`others` has words for the victims whose wait is not known. Those who wait for a culprit
    come first."""
    missing = {
        ranks: f", for {named(ranks)}" for ranks in {w.missing for w in waits.values()} if ranks
    }

    def words(wait: Wait) -> str:
        says_whom = not wait.operation.seq  # a send or a receive does
        return f"in {operation(wait.operation)}{'' if says_whom else missing.get(wait.missing, '')}"

    groups = grouped([*((number, words(wait)) for number, wait in waits.items()), *others.items()])
    nearest = {ranks for ranks in missing if not ranks.isdisjoint(culprits)}
    near = {number for number, wait in waits.items() if wait.missing in nearest}
    return tuple(sorted(groups, key=lambda group: group.ranks[0] not in near))


def frames(rank: RankEvidence) -> Sequence[Frame]:
    """The stack that says most about a rank."""
    if rank.error and rank.error.frames:
        return rank.error.frames
    thread = threads.awaited(rank) if rank.exit_code is None else None
    if thread and (rank.is_exiting or threads.place(threads.frames_of(thread))):
        return threads.frames_of(thread)
    return rank.exit_stack or rank.stack


def _goes_by_its_call(rank: RankEvidence, call: Operation | None) -> bool:
    has_a_stack = any(not frame.library for frame in frames(rank))
    return bool(call and call.site and not (has_a_stack and pytext.is_library(call.site)))


def line(rank: RankEvidence, call: Operation | None = None) -> str:
    """Where the rank made this call, or else where it is."""
    python = [frame for frame in frames(rank) if not frame.library]
    if call and _goes_by_its_call(rank, call):
        return ", from ".join((call.site, *call.callers))
    frame = threads.place(python) or next(reversed(python), None)
    return f"{frame.file}:{frame.line}, in {frame.function}" if frame else ""


def places(
    ranks: Iterable[RankEvidence], made: Mapping[int, Operation] | None = None
) -> tuple[Group, ...]:
    """Each rank's line, with the way that it has gone from there if all are inside one call of a
    library. `made` has the calls that matter. The smaller groups come first."""
    ranks, made = list(ranks), made or {}
    lines = {rank.rank: line(rank, made.get(rank.rank)) for rank in ranks}
    ways = forks.inside_one_call({rank.rank: frames(rank) for rank in ranks})
    for rank in ranks:
        if rank.rank in ways and not _goes_by_its_call(rank, made.get(rank.rank)):
            lines[rank.rank] += f", then {ways[rank.rank]}"
    return smallest_first(grouped(lines.items()))


def places_in_a_library(ranks: Sequence[RankEvidence], culprits: set[int]) -> tuple[Group, ...]:
    """The same, but only if a culprit's line is no different from the other ranks'."""
    running = [rank for rank in ranks if rank.exit_code is None or rank.error]
    ways = forks.inside_one_call({rank.rank: frames(rank) for rank in running})
    return () if culprits.isdisjoint(ways) else places(running)


def smallest_first(groups: Iterable[Group]) -> tuple[Group, ...]:
    return tuple(sorted(groups, key=lambda group: len(group.ranks)))


def _stack(stack: Sequence[Frame]) -> str:
    lines = []
    for frame in (frame for frame in stack if not frame.library):
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if frame.source:
            lines.append(f"    {frame.source}")
    native = []
    for library, run in itertools.groupby((f for f in stack if f.library), lambda f: f.library):
        names = [frame.function for frame in run if not frame.function.startswith("0x")]
        native.append(f"  Native {library}{f', in {names[-1]}' if names else ''}")
    return "\n".join([*lines, *native[-_NATIVE_LINES:]])


def whose(thread: Thread) -> str:
    if thread.pid:
        return "a child process"
    return f"thread {thread.name}" if thread.name else "another thread"


def _of_thread(thread: Thread) -> str:
    if thread.error:
        return f"{whose(thread)}, which has died:\n{thread.error.traceback.rstrip()}"
    return f"{thread.name if thread.pid else whose(thread)}:\n{_stack(thread.stack)}"


def _stack_or_error(rank: RankEvidence, is_culprit: bool, with_threads: bool) -> str:
    error = rank.error
    if error and error.traceback and error.blame == "own":
        return error.traceback.rstrip()
    if error:  # a victim's message names its own peer, which would keep each one apart
        return f"{_stack(error.frames)}\n{error.type} (caused by another rank)".lstrip("\n")
    if not (stack := _stack(rank.exit_stack or rank.stack)):
        return rank.stderr.rstrip() if is_culprit else ""
    if not with_threads or rank.exit_code is not None:
        return stack
    # A verdict that is cut short shows the end of this text, so what matters most comes last.
    awaited = threads.awaited(rank)
    others = [_of_thread(t) for t in rank.threads if t is not awaited and threads.is_of_interest(t)]
    parts = [*others, f"main thread:\n{stack}" if others else stack]
    return "\n".join([*parts, _of_thread(awaited)] if awaited else parts)


def stacks(ranks: Sequence[RankEvidence], culprits: set[int]) -> tuple[Group, ...]:
    """Each distinct traceback or stack with its ranks, the culprits' first."""
    groups = grouped(
        (
            rank.rank,
            messages.without_colours(
                _stack_or_error(rank, rank.rank in culprits, rank.rank in culprits or not culprits)
            ),
        )
        for rank in ranks
    )
    return tuple(sorted(groups, key=lambda group: culprits.isdisjoint(group.ranks)))


def unseen(ranks: Iterable[RankEvidence]) -> tuple[str, ...]:
    return tuple(
        f"native frames and child processes of {named(group.ranks)} are not shown: {group.text}"
        for group in grouped((rank.rank, rank.unseen) for rank in ranks)
    )
