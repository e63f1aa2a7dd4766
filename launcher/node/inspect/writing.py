"""The files that a rank has been seen to have open for writing."""

import dataclasses
import time

from launcher.diagnosis import threads
from launcher.model.evidence import File, Location, RankEvidence, Writing
from launcher.node.ranks.children import listed_children
from launcher.worker.files import open_for_writing

_MOST_FILES = 32
_MOST_CHILDREN = 32
_MOST_LINES = 3


class Writings:
    """They are remembered, since a writer may close its file while a failure is still weighed."""

    def __init__(self) -> None:
        self.seen: dict[File, Writing] = {}

    def look(self, pid: int, rank: RankEvidence | None = None) -> None:
        """`rank` has the stacks, if the process has just given them. Without those, a file keeps
        the lines at which it was last seen."""
        stacks = [rank.stack, *(thread.stack for thread in rank.threads)] if rank else []
        places = filter(None, map(threads.place, stacks))  # any of its threads may be the writer
        lines = tuple(dict.fromkeys(Location(f.file, f.line, f.function) for f in places))
        now = time.monotonic()
        for process in reversed(_family(pid)):  # the rank last, since children inherit its files
            for path, inode in open_for_writing(process):
                file = File(path, inode)
                earlier = self.seen.pop(file, Writing(file, now))
                shown = lines[:_MOST_LINES] or earlier.lines
                self.seen[file] = Writing(file, now, shown, process != pid)
        self.seen = dict(list(self.seen.items())[-_MOST_FILES:])

    def added_to(self, rank: RankEvidence) -> RankEvidence:
        return dataclasses.replace(rank, writing=tuple(self.seen.values()))


def _family(pid: int) -> list[int]:
    family = [pid]
    for process in family:  # which grows meanwhile
        if len(family) <= _MOST_CHILDREN:
            family += listed_children(process) or ()
    return family
