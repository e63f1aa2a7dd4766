"""Ranks that join a group whose size is not the job's.

That need be no fault: the other members may be another role's ranks, or processes that a rank has
started, and some ranks may form a smaller group by themselves.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from launcher.diagnosis import describe, positions, quiet, threads, waits
from launcher.model.evidence import Cause, Operation, RankEvidence
from launcher.worker.ranges import named

ADVICE = (
    "Leave the size and the rank out of that call, or take them from $WORLD_SIZE and $RANK. Or "
    "start as many ranks as the script expects, with topology.processes_per_node."
)
NO_SUCH_PEER = (
    "Check how that peer is worked out: ranks count from 0, and the last has no next one."
)
_LOOK_OUTSIDE = (
    "Look at what the group's other members are doing. If there are none, the size that was given "
    "for the group is too large."
)


def _joining(rank: RankEvidence) -> Operation | None:
    """Its latest call to join a group, if that group's size is known."""
    calls = [call for call in rank.calls if call.group == "init" and call.members]
    return calls[-1] if calls else None


def _size(call: Operation) -> int:
    return len(positions.members(call.members))


def _count(size: int) -> str:
    return f"{size} rank" if size == 1 else f"{size} ranks"


def exists(number: int, ranks: Sequence[RankEvidence]) -> bool:
    """Whether the job has such a rank. Where its size is not known, as in dumps, it may."""
    return not ranks[0].world_size or number < ranks[0].world_size


def _may_have_company(ranks: Sequence[RankEvidence]) -> bool:
    """Whether the job has other processes that could be members."""
    children = [thread for rank in ranks for thread in rank.threads if thread.pid]
    run_the_users_code = any(threads.place(child.stack) for child in children)
    return run_the_users_code or any(rank.gang or rank.spawned for rank in ranks)


def wrong_sizes(ranks: Sequence[RankEvidence]) -> dict[int, Operation]:
    """The calls whose size is what keeps a group from forming, by rank."""
    calls = {rank.rank: call for rank in ranks if rank.world_size and (call := _joining(rank))}
    unfinished = {number for number, call in calls.items() if call.state != "done"}
    if not unfinished:
        return {}
    world_size, has_company = ranks[0].world_size, _may_have_company(ranks)
    is_the_job_meeting = any(_size(calls[number]) == world_size for number in unfinished)

    def is_wrong(rank: RankEvidence, size: int) -> bool:
        if rank.rank not in unfinished:  # it has had a group of its own, and will join no other
            return is_the_job_meeting and rank.exit_code == 0
        if rank.joined_as is not None and rank.joined_as >= size:
            return True
        if has_company or (rank.error and rank.error.blame == "own"):
            return False
        return size > world_size or (is_the_job_meeting and len(unfinished) == world_size)

    sizes = {number: _size(call) for number, call in calls.items() if _size(call) != world_size}
    return {r.rank: calls[r.rank] for r in ranks if r.rank in sizes and is_wrong(r, sizes[r.rank])}


def _called_with(calls: Mapping[int, Operation]) -> str:
    groups = describe.grouped(
        (number, f"called {call.name} with a world size of {_size(call)}")
        for number, call in calls.items()
    )
    return "; ".join(f"{named(group.ranks)} {group.text}" for group in groups[:3])


def the_job_has(ranks: Sequence[RankEvidence]) -> str:
    return f"the {'role' if ranks[0].gang else 'job'} has {_count(ranks[0].world_size)}"


def summary(calls: Mapping[int, Operation], ranks: Sequence[RankEvidence]) -> str:
    """For what `wrong_sizes` has found."""
    return f"{_called_with(calls)}, but {the_job_has(ranks)}"


def calls_to_nobody(graph: waits.Graph) -> dict[int, Operation]:
    """Sends and receives whose peer is neither in their group nor in the job, by rank."""
    ranks = list(graph.ranks.values())
    calls = {number: wait.operation for number, wait in graph.waits.items()}
    return {
        number: call
        for number, call in calls.items()
        if call.peer is not None and not exists(call.peer, ranks)
        if call.peer not in positions.members(call.members)
    }


def are_absent(awaited: Collection[int], graph: waits.Graph) -> bool:
    """Whether none of these is a process that is known to exist."""
    ranks = list(graph.ranks.values())
    if ranks[0].world_size:
        return not any(exists(number, ranks) for number in awaited)
    is_joining = all(wait.operation.group == "init" for wait in graph.waits.values())
    return is_joining and graph.ranks.keys().isdisjoint(awaited)


def waiting_for_the_absent(graph: waits.Graph) -> Cause:
    """It points to the ranks that wait, since nothing is known of those that they wait for."""
    ranks = list(graph.ranks.values())
    absent = graph.roots()
    calls = {n: wait.operation for n, wait in graph.waits.items() if wait.missing & absent}
    calls = calls or {number: wait.operation for number, wait in graph.waits.items()}
    if all(call.group == "init" for call in calls.values()):
        text = f"{_called_with(calls)}, and the group is not complete"
    else:
        text = f"{describe.calls(calls, 'is in')}, and it does not end"
    if ranks[0].world_size:
        text += f"; {the_job_has(ranks)}, so its other members would be other processes"
    else:
        text += f"; only {_count(len(ranks))} came"
    cause = quiet.about("hang", [graph.ranks[n] for n in calls], ranks, text, _LOOK_OUTSIDE)
    return dataclasses.replace(cause, certain=False)


def waiting_for_outsiders(evidence: Sequence[RankEvidence]) -> Cause | None:
    """For ranks that wait only for members that are no ranks of the job, and may be doing well."""
    ranks = sorted(evidence, key=lambda rank: rank.rank)
    graph = waits.Graph(positions.settled(ranks))
    if (awaited := graph.roots()) and are_absent(awaited, graph):
        return waiting_for_the_absent(graph)
    return None
