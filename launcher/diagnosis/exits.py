"""Ranks whose program is over, and which cannot exit until one of their threads has ended."""

import dataclasses
from collections.abc import Iterable, Sequence

from launcher.diagnosis import describe, quiet, threads
from launcher.model.evidence import Cause, RankEvidence

ADVICE = (
    "Python does not exit before such a thread has ended. Unless it is still doing useful work, "
    "tell it to stop at the end of the program, or start it with daemon=True."
)


def _held(evidence: Iterable[RankEvidence]) -> list[RankEvidence]:
    held = [rank for rank in evidence if rank.is_exiting and rank.exit_code is None]
    return sorted(held, key=lambda rank: rank.rank)


def predicate(rank: RankEvidence) -> str:
    thread = threads.awaited(rank)
    what = describe.whose(thread) if thread else "a thread"
    return f"has finished the program, but cannot exit until {what} ends"


def _summary(held: Sequence[RankEvidence]) -> str:
    # In a large job, the threads of only a few ranks have been fetched.
    example = next((rank for rank in held if rank.threads), held[0])
    is_one_thread = all(predicate(r) == predicate(example) for r in held if r.threads)
    text = predicate(example if is_one_thread else RankEvidence(example.rank))
    return describe.agree([rank.rank for rank in held], text)


def held_by_threads(evidence: Iterable[RankEvidence]) -> tuple[Cause, float] | None:
    """The cause, and for how many seconds the first of these ranks has been held."""
    if not (held := _held(evidence)):
        return None
    cause = quiet.about("hang", held, held, _summary(held), ADVICE)
    places = describe.places(rank for rank in held if rank.threads)
    if cause.location is None or len(places) > 1:
        cause = dataclasses.replace(cause, places=places)
    return cause, max(rank.exit_wait for rank in held)


def explain_ending(cause: Cause, evidence: Sequence[RankEvidence]) -> Cause:
    """For a job that a limit has ended: say so if all that was left of it were such threads."""
    held = _held(evidence)
    running = [rank for rank in evidence if rank.exit_code is None and not rank.has_finished]
    if not held or len(held) < len(running):
        return cause
    return dataclasses.replace(cause, summary=f"{cause.summary}; {_summary(held)}", advice=ADVICE)
