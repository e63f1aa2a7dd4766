"""Find the line that a rank is really stuck at, which its main thread may only be waiting for."""

import re
from collections.abc import Sequence

from launcher.model.evidence import Frame, RankEvidence, Thread

_WAITS = re.compile(
    r"/(threading|queue|selectors|subprocess)\.py$|/concurrent/futures/|/multiprocessing/|/asyncio/"
)
_FOR_A_PROCESS = re.compile(r"/multiprocessing/|/subprocess\.py$|/dataloader\.py$")


def place(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame in the user's own code."""
    return next((frame for frame in reversed(frames) if frame.user), None)


def frames_of(thread: Thread) -> Sequence[Frame]:
    return thread.error.frames if thread.error else thread.stack


def _library_part(stack: Sequence[Frame]) -> list[Frame]:
    """The Python frames that the user's innermost line has called."""
    first = max((index + 1 for index, frame in enumerate(stack) if frame.user), default=0)
    return [frame for frame in stack[first:] if not frame.library]


def _is_waiting(stack: Sequence[Frame]) -> bool:
    """Whether it is in one of the standard library's ways to wait for a thread or a process."""
    return any(_WAITS.search(frame.file) for frame in _library_part(stack)[-1:])


def is_of_interest(thread: Thread) -> bool:
    """Libraries keep many threads and processes that wait for work."""
    return bool(thread.error or place(thread.stack)) or not _is_waiting(thread.stack)


def _keeping_alive(rank: RankEvidence) -> Thread | None:
    """Of the threads that are no daemons, the newest in the user's code. Failing that, a library's,
    unless that only waits for a child process which is in the user's code."""
    alive = [each for each in rank.threads if not each.error]
    keepers = [each for each in alive if not (each.is_daemon or each.pid)]
    if own := [each for each in keepers if place(each.stack)]:
        return own[-1]
    if any(each.pid and place(each.stack) for each in alive):
        return None
    return max(reversed(keepers), key=is_of_interest, default=None)


def awaited(rank: RankEvidence) -> Thread | None:
    """The thread or child process that holds the rank's main thread up, if one seems to."""
    holder = next((thread for thread in rank.threads if thread.holds_gil), None)
    if holder and not rank.responsive:  # or else it only happened to be running
        return holder
    if rank.is_exiting and (keeper := _keeping_alive(rank)):
        return keeper
    if not _is_waiting(rank.stack):
        return None
    inside = _library_part(rank.stack)
    for_a_process = any(_FOR_A_PROCESS.search(frame.file) for frame in inside)
    for_a_future = any("/concurrent/futures/" in frame.file for frame in inside)
    for_an_end = any(frame.function in ("join", "_shutdown") for frame in inside)

    def likelihood(thread: Thread) -> tuple[bool, ...] | None:
        is_in_a_pool = any(frame.file.endswith("/futures/thread.py") for frame in thread.stack)
        is_users = place(frames_of(thread)) is not None
        if thread.error:  # whoever waits for its result or its end learns of that
            return None if for_a_future or for_an_end else (not for_a_process, True, True)
        if thread.pid:
            fits = for_a_process
        else:
            fits = (for_a_future and is_in_a_pool) or (for_an_end and not thread.is_daemon)
        is_busy = not _is_waiting(thread.stack)
        if not (is_users or (fits and is_busy and not thread.pid)):
            return None
        return fits and is_busy, is_busy, is_users, bool(thread.pid and for_a_future)

    # Of equals, the newest is taken: threads that only watch or log are started early.
    ranked = [
        (odds, index) for index, each in enumerate(rank.threads) if (odds := likelihood(each))
    ]
    return rank.threads[max(ranked)[1]] if ranked else None
