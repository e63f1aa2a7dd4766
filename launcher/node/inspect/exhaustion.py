"""Add to a rank's evidence what is known of memory, once the kernel has killed for it."""

import dataclasses
import re

import psutil

from launcher.model.evidence import Error, Exhaustion, Frame, Location, RankEvidence
from launcher.node.inspect.samples import WatchedRank

NAMES_KILL = re.compile(r"\bKilled\b|SIGKILL")
_NAMES_A_PROCESS = re.compile(r"\bpid(?:\(s\))?\W{1,2}(\d{1,9})\b", re.IGNORECASE)
_IN_A_HANDOVER = ("/torch/utils/data/dataloader.py", "/multiprocessing/resource_sharer.py")
_HUNG_UP = ("BrokenPipeError", "ConnectionRefusedError", "ConnectionResetError", "EOFError")
_PERIODS = 8


def noted(
    found: RankEvidence, watched: WatchedRank | None, grew_at: Location | None
) -> RankEvidence:
    """It is the rank that was killed, or else perhaps a worker, whose death the rank has raised."""
    is_of_a_worker = not found.out_of_memory
    if is_of_a_worker and not (found.error and _tells_of_a_dead_worker(found.error)):
        return found
    found = dataclasses.replace(found, out_of_memory=True, exhaustion=Exhaustion(is_of_a_worker))
    found = dataclasses.replace(found, stack=found.stack or _as_a_stack(grew_at))
    if watched is None:
        return found
    found = dataclasses.replace(found, exhaustion=_measured(watched, is_of_a_worker))
    if is_of_a_worker and found.error and watched.samples.workers:
        frames = (*found.error.frames, *_as_a_stack(watched.samples.workers.location))
        return dataclasses.replace(found, error=dataclasses.replace(found.error, frames=frames))
    return found


def _as_a_stack(line: Location | None) -> tuple[Frame, ...]:
    return (Frame(line.file, line.line, line.function),) if line else ()


def _tells_of_a_dead_worker(error: Error) -> bool:
    """One that dies while it hands over a batch is noticed by its connection, before its signal."""
    in_a_handover = all(any(f.file.endswith(end) for f in error.frames) for end in _IN_A_HANDOVER)
    return (in_a_handover and error.type in _HUNG_UP) or _tells_of_a_killed_process(error.message)


def _tells_of_a_killed_process(message: str) -> bool:
    named = _NAMES_A_PROCESS.search(message)
    has_died = NAMES_KILL.search(message) or message.rstrip().endswith("exited unexpectedly")
    if not (named and has_died):
        return False
    try:
        return psutil.Process(int(named[1])).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def _measured(watched: WatchedRank, is_of_a_worker: bool) -> Exhaustion:
    sizes = [
        (period.end, period.workers_memory if is_of_a_worker else period.memory)
        for period in watched.samples.periods
    ]
    # The last few may have been measured when it was gone.
    peak = max(size for _, size in sizes[-_PERIODS:])
    while sizes[-1][1] < peak / 2:
        sizes.pop()
    (then, before), (now, size) = sizes[-_PERIODS:][0], sizes[-1]
    rate = (size - before) / (now - then) if now > then else 0
    return Exhaustion(is_of_a_worker, size, max(0, round(rate)))
