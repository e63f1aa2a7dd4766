"""Look from outside at a process that loads a rank's data: how busy it is, and at which line."""

import re
from collections import Counter
from collections.abc import Mapping

from launcher.diagnosis import pytext
from launcher.model.evidence import Location
from launcher.model.samples import Workers
from launcher.node.inspect.spy import CannotRead, Spy

_SECONDS = 1
_FEWEST_SAMPLES = 8
_FRAME = re.compile(r"^(\S+) \((.*):(\d+)\)$", re.MULTILINE)


async def look_at(spy: Spy, pid: int, work: str, now: float) -> Workers:
    """`work` ends the path of the file that the process is in while it loads."""
    try:
        return summed_up(await spy.profile(pid, _SECONDS), work, now)
    except CannotRead:
        return Workers(now)


def summed_up(stacks: Mapping[str, int], work: str, now: float) -> Workers:
    if sum(stacks.values()) < _FEWEST_SAMPLES:
        return Workers(now)
    lines: Counter[Location | None] = Counter()
    for stack, count in stacks.items():
        # What comes before is the stack of the rank that forked it.
        _, is_loading, inside = stack.rpartition(f"{work}:")
        if is_loading:
            frames = (Location(file, int(n), name) for name, file, n in _FRAME.findall(inside))
            own = [frame for frame in frames if not pytext.is_library(frame.file)]
            lines[own[-1] if own else None] += count
    usual = max(lines, key=lines.__getitem__, default=None)
    return Workers(now, round(lines.total() / sum(stacks.values()), 2), usual)
