"""Verdicts that concern more than one role: who failed first, and who waits for whom."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Sequence

from launcher.diagnosis import describe, quiet, threads
from launcher.model.evidence import Cause, Frame, Location, RankEvidence
from launcher.worker.ranges import named

_OF_A_CONNECTION = re.compile(
    r"Connect\w*Error|ConnectionRefused|ConnectionReset|RemoteDisconnected|RemoteProtocolError|"
    r"ServerDisconnected|IncompleteRead|BrokenPipe|ChunkedEncodingError|URLError|RpcError|"
    r"Connection (refused|reset|closed|aborted)"
)
_AWAITS_WORK = re.compile(r"/selectors\.py$|/asyncio/|/uvloop/")


def is_an_echo(cause: Cause, ranks: Sequence[RankEvidence]) -> bool:
    """Whether the failure may only follow from another role's, with which it was talking."""
    errors = [rank.error for rank in ranks if rank.rank in cause.ranks and rank.error]
    texts = ("\n".join([each.type, each.message, *each.causes]) for each in errors)
    return bool(errors) and all(map(_OF_A_CONNECTION.search, texts))


def failed_at(cause: Cause, ranks: Sequence[RankEvidence]) -> float | None:
    """On the coordinator's clock."""
    culprits = (rank for rank in ranks if rank.rank in cause.ranks)
    times = (rank.error.time if rank.error else rank.ended_at for rank in culprits)
    return min(filter(None, times), default=None)


def held_up(
    gang: str, waiting: Sequence[RankEvidence], chain: Sequence[str], ranks: Sequence[RankEvidence]
) -> Cause:
    """`waiting` are ranks of `gang` that wait for an answer from the first gang of the `chain`.
    Each of those waits for the next, and the last one has `ranks`."""
    other, numbers = chain[0], [rank.rank for rank in waiting]
    waits = "waits" if len(numbers) == 1 else "wait"
    summary = (
        f"{other} does not answer {gang}, whose {named(numbers)} {waits} on a connection to it"
    )
    if line := describe.line(waiting[0]):
        summary += f" at {line.rpartition('/')[2]}"
    summary += "".join(
        f"; {one} itself waits for {next}" for one, next in itertools.pairwise(chain)
    )
    advice = (
        f"Look at what {chain[-1]} is doing at that line. If it is only slow, raise the timeout."
    )
    return _where_it_stands("hang", ranks, summary, advice)


def not_ready(gang: str, seconds: float, awaited: str, ranks: Sequence[RankEvidence]) -> Cause:
    summary = f"{gang} was not ready after {seconds:g} s: it is ready when {awaited}"
    summary += _why_not(ranks)
    advice = "Check its `ready` against what it does. If it is only slow, raise its ready.timeout."
    return _where_it_stands("start_failed", ranks, summary, advice)


def never_ready(gang: str, awaited: str, ranks: Sequence[RankEvidence]) -> Cause:
    summary = f"{gang} has ended without getting ready: it is ready when {awaited}{_why_not(ranks)}"
    advice = (
        "Check its `ready` against what it does. If its end is all that counts, leave that out."
    )
    cause = quiet.about("early_exit", ranks, ranks, summary, advice)
    return dataclasses.replace(cause, last_lines=_last_lines(ranks))


def _why_not(ranks: Sequence[RankEvidence]) -> str:
    return next((f", but {rank.unready_because}" for rank in ranks if rank.unready_because), "")


def left_early(gang: str, ranks: Sequence[RankEvidence]) -> Cause:
    summary = f"{gang} is a service, and exited with code 0 before the other roles had finished"
    advice = "Keep it in the foreground. If it is meant to end, leave `service` out."
    gone = [rank for rank in ranks if rank.exit_code == 0]
    first = sorted(gone, key=lambda rank: rank.ended_at or 0)[:1]
    cause = quiet.about("early_exit", first, first, summary, advice)
    return dataclasses.replace(cause, last_lines=_last_lines(ranks))


def _where_it_stands(kind: str, ranks: Sequence[RankEvidence], summary: str, advice: str) -> Cause:
    """A server's main thread mostly waits for requests, and another one is stuck with its work."""
    ranks = sorted(ranks, key=lambda rank: rank.rank)
    cause = quiet.about(kind, ranks, ranks, summary, advice)
    cause = dataclasses.replace(cause, last_lines=_last_lines(ranks))
    main = [stack for rank in ranks for stack in [describe.frames(rank)] if _is_at_work(stack)]
    others = [
        thread.stack for rank in ranks for thread in rank.threads if _is_at_work(thread.stack)
    ]
    places = Counter(filter(None, map(threads.place, main or others)))
    for place, _ in places.most_common(1):
        location = Location(place.file, place.line, place.function)
        return dataclasses.replace(cause, location=location, source=place.source)
    return cause


def _is_at_work(stack: Sequence[Frame]) -> bool:
    python = [frame for frame in stack if not frame.library]
    return bool(threads.place(python)) and not _AWAITS_WORK.search(python[-1].file)


def _last_lines(ranks: Sequence[RankEvidence]) -> str:
    return next((rank.last_lines for rank in ranks if rank.last_lines), "")
