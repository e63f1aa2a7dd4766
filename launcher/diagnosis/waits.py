"""Who waits for whom.

On a device, a call only queues work, and the host runs ahead. So a rank is at its oldest unfinished
operation, and it can hold others up although it has made every call that they have.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from launcher.diagnosis import positions
from launcher.diagnosis.positions import GroupKey, Positions, is_unfinished, key, members
from launcher.model.evidence import Operation, RankEvidence

_ROOTED = ("", "broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop")
"""Some members can finish these before the others have begun. One without a name may be such."""
_NOBODY: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Wait:
    operation: Operation
    missing: frozenset[int]
    """The ranks that have not come to it."""
    later: tuple[frozenset[int], ...] = ()
    """The same for what the rank has queued behind it."""


def is_victim(rank: RankEvidence) -> bool:
    error = rank.error or rank.last_failure
    return error is not None and error.blame != "own"


def _could_be_waiting(rank: RankEvidence) -> bool:
    if rank.stopped or (rank.error and rank.error.blame == "own"):
        return False
    return rank.exit_code is None or is_victim(rank)


def unfinished_call(rank: RankEvidence) -> Operation | None:
    """The call from Python that it is in, or in which another rank made it fail."""
    if pending := [call for call in rank.calls if call.state == "pending"]:
        return pending[-1]
    if is_victim(rank) and rank.calls and rank.calls[-1].state == "failed":
        return rank.calls[-1]
    return None


def _unfinished_operations(rank: RankEvidence) -> list[Operation]:
    """The same by the framework's recorder, oldest first."""
    operations = positions.recorded(rank)
    # On the host, only a call that shows in `calls` waits for a send or a receive.
    found = [e for e in operations if is_unfinished(e) and (e.seq or e.queued or not rank.calls)]
    on_host = [each for each in operations if not each.queued]
    # gloo marks a collective that failed as complete, so for a victim the last one counts.
    return found or (on_host[-1:] if is_victim(rank) and not unfinished_call(rank) else [])


def _route(rank: int, operation: Operation) -> tuple[str, int | None, int | None]:
    """Equal for a send and the receive that it is for."""
    if "send" in operation.name:
        return operation.group, rank, operation.peer
    return operation.group, operation.peer, rank


class Graph:
    def __init__(self, ranks: Sequence[RankEvidence]) -> None:
        self.ranks = {rank.rank: rank for rank in ranks}
        self.recorded = Positions(ranks, positions.recorded)
        self.called = Positions(ranks, positions.called)
        self.unrecorded = frozenset(n for n, r in self.ranks.items() if not positions.recorded(r))
        could_wait = [rank for rank in ranks if _could_be_waiting(rank)]
        self.unfinished = {rank.rank: _unfinished_operations(rank) for rank in could_wait}
        self.queues = {n: [e for e in ops if e.queued] for n, ops in self.unfinished.items()}
        self.queues = {number: queue for number, queue in self.queues.items() if queue}
        self._cache: dict[tuple[GroupKey, int], frozenset[int]] = {}
        self._completions = {g: sorted(by.values()) for g, by in self.recorded.completed.items()}

        self.late = self._late()
        """Ranks whose device has not begun the operation that their peers are in, by that."""
        self.routes = Counter(
            _route(number, each)
            for number, queue in self.queues.items()
            if number not in self.late
            for each in {_route(number, e): e for e in _leading_directs(queue)}.values()
        )
        self.left_behind = {n: op for n in self.queues if (op := self._completed_by_peers(n))}
        """Ranks that are still in a collective which their peers have completed, by that."""
        stuck = self.late.keys() | self.left_behind.keys()
        found = {rank.rank: self._wait(rank) for rank in could_wait if rank.rank not in stuck}
        self.waits = {number: wait for number, wait in found.items() if wait}
        """For each rank that is blocked, or failed while it was."""

    def _late(self) -> dict[int, Operation]:
        """Only with timing does a device say what it has begun."""

        def identity(number: int, each: Operation) -> object:
            return (key(each), each.seq) if each.seq else _route(number, each)

        started = {n: [each for each in queue if each.started] for n, queue in self.queues.items()}
        begun = {identity(n, each) for n, operations in started.items() for each in operations}
        return {
            number: queue[0]
            for number, queue in self.queues.items()
            if not started[number] and identity(number, queue[0]) in begun
        }

    def _completed_by_peers(self, number: int) -> Operation | None:
        queue = self.queues[number]
        for operation in (each for each in queue if each.seq and not each.computes):
            # Peers that have got beyond all that it has issued were seen at a later time.
            reached, completions = (
                self.recorded.reached[key(operation)][number],
                self._completions[key(operation)],
            )
            past = bisect.bisect(completions, reached) - bisect.bisect_left(
                completions, operation.seq
            )
            if past and operation.name not in _ROOTED:
                return operation
            if (
                operation is queue[0]
                and 2 * past >= len(completions)
                and not self._lacks(operation)
            ):
                return operation
        return None

    def _lacks(self, operation: Operation) -> frozenset[int]:
        """The members that have not issued it, or whose device is held up ahead of it."""
        place = key(operation), operation.seq
        if place not in self._cache:
            lacking = set(self.recorded.missing(operation))
            for number, completed in self.recorded.completed[place[0]].items():
                if operation.queued and completed < operation.seq and number in self.queues:
                    head = self.queues[number][0]
                    is_elsewhere = head.seq and (key(head), head.seq) != place
                    if is_elsewhere or number in self.late:
                        lacking.add(number)
            self._cache[place] = frozenset(lacking)
        return self._cache[place]

    def _peers(self, number: int, operation: Operation) -> frozenset[int]:
        if operation.peer is None:
            return members(operation.members) - {number}
        is_matched = operation.queued and self.routes[_route(number, operation)] > 1
        return _NOBODY if is_matched else frozenset([operation.peer]) - {number}

    def _wait(self, rank: RankEvidence) -> Wait | None:
        number, call, unfinished = rank.rank, unfinished_call(rank), self.unfinished[rank.rank]
        found: list[tuple[Operation, frozenset[int]]] = []
        for each in unfinished:
            missing = self._lacks(each) if each.seq else self._peers(number, each)
            if call and call.seq and call.group == each.group and missing & self.unrecorded:
                missing -= self.unrecorded - self.called.missing(call)  # its calls place it
            found.append((each, missing))
        if call and not (call.seq and any(each.group == call.group for each in unfinished)):
            missing = self.called.missing(call) if call.seq else self._peers(number, call)
            found.insert(len(found) if number in self.queues else 0, (call, missing))
        if not found:
            if rank.responsive or not rank.was_waiting:
                return None
            return Wait(Operation("", "", "", 0), frozenset(self.ranks) - {number})
        # Sends and receives that were issued together make progress together.
        together = found[: max(1, len(_leading_directs([each for each, _ in found])))]
        operation, missing = next((each for each in together if each[1]), together[0])
        return Wait(operation, missing, tuple({each for _, each in found} - {missing, _NOBODY}))

    def awaited(self) -> set[int]:
        lacking = {each for wait in self.waits.values() for each in (wait.missing, *wait.later)}
        return set().union(*lacking)

    def roots(self) -> set[int]:
        """Those who hold others up, and wait for nobody. Missing evidence is no guilt: a rank that
        cannot be placed is among them only if nobody else is."""
        suspects = self.awaited() - self.waits.keys()
        is_on_devices = bool(self.queues)
        proven = {number for number in suspects if self._is_placed(number, is_on_devices)}
        return (proven | self.left_behind.keys()) or suspects

    def _is_placed(self, number: int, is_on_devices: bool) -> bool:
        rank = self.ranks.get(number)
        if rank is None or number not in self.unrecorded or rank.stopped:
            return rank is not None
        if is_victim(rank):
            return False
        if rank.responsive or not is_on_devices:  # a wait on the host does not keep the GIL
            return True
        for call in rank.calls[-1:]:
            others = [seq for n, seq in self.called.reached[key(call)].items() if n in self.waits]
            return bool(call.seq and others and call.seq < min(others))
        return False

    def deadlock(self) -> set[int]:
        """The ranks that wait for each other, or, if no two do, all those in a longer circle."""
        by_awaited: dict[frozenset[int], set[int]] = defaultdict(set)
        for number, wait in self.waits.items():
            by_awaited[wait.missing].add(number)
        stuck = set(self.waits)
        while True:
            live = [
                missing
                for missing, ranks in by_awaited.items()
                if ranks & stuck and missing & stuck
            ]
            narrowed = (
                stuck & set().union(*live) & set().union(*(by_awaited[each] for each in live))
            )
            if narrowed == stuck:
                break
            stuck = narrowed
        mutual = set()
        for missing in live:
            for theirs in {self.waits[other].missing for other in missing & stuck}:
                mutual |= by_awaited[missing] & theirs & stuck
        return mutual or stuck

    def unexplained(self) -> dict[int, Operation]:
        """Ranks in an operation that nobody is missing from. A program may simply be running."""
        waits = self.waits.items()
        return {n: w.operation for n, w in waits if not w.missing and not w.operation.computes}

    def unmatched(self) -> dict[int, Operation]:
        """Ranks in a send or a receive for which the peer has queued no partner."""
        waits = self.waits.items()
        return {n: w.operation for n, w in waits if w.missing and w.operation.peer is not None}

    def lagging(self, among: Iterable[int]) -> set[int]:
        """Those whose host has not issued a collective that most of its group have."""
        found = set()
        for (_, listed, queued), reached in self.recorded.reached.items():
            counts = sorted(reached.values(), reverse=True)
            majority = len(members(listed) or reached) // 2
            if queued and majority < len(counts):
                found |= {number for number, seq in reached.items() if seq < counts[majority]}
        return found & set(among)

    def least_crowded(self, among: set[int]) -> set[int]:
        """Those whose call the fewest ranks have made. A point-to-point call is a crowd of one."""
        places = {n: (key(w.operation), w.operation.seq or -1 - n) for n, w in self.waits.items()}
        crowds = Counter(places.values())
        fewest = min(crowds[places[number]] for number in among)
        return {number for number in among if crowds[places[number]] == fewest}


def _leading_directs(queue: Sequence[Operation]) -> Sequence[Operation]:
    """The sends and receives at the head of a queue that can make progress at the same time."""
    for index, each in enumerate(queue):
        if each.seq:
            return queue[:index]
        if each.is_alone:
            return queue[: index + 1]
    return queue


def at_rest(ranks: Sequence[RankEvidence]) -> bool:
    """Whether no rank can get any further. A call that all have reached is about to return."""
    waits = Graph(positions.settled(ranks)).waits
    blocked = {number for number, wait in waits.items() if wait.missing}
    return all(r.exit_code is not None or r.error or r.rank in blocked for r in ranks)
