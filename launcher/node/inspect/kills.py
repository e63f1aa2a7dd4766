"""Tell which of a control group's kills for memory may have hit a rank.

The kernel counts them without saying whom they hit, and other jobs may share the group.
"""

import signal
from collections.abc import Iterable

import psutil

from launcher.node.inspect import cgroup
from launcher.node.ranks import tree
from launcher.node.ranks.rank import Rank

_BETWEEN_LOOKS = 5
"""Seconds. It is also the least time that a rank gets to raise the death of a worker."""


class Kills:
    def __init__(self, ranks: Iterable[Rank]) -> None:
        self.at_the_last_look = cgroup.oom_kills()
        self.since_the_last_look = 0.0
        self.outlived = dict.fromkeys(ranks, self.at_the_last_look)

    def tick(self, seconds: float) -> None:
        self.since_the_last_look += seconds
        if self.since_the_last_look < _BETWEEN_LOOKS:
            return
        for rank, count in self.outlived.items():
            if count < self.at_the_last_look and _is_unharmed(rank):
                self.outlived[rank] = self.at_the_last_look
        self.at_the_last_look, self.since_the_last_look = cgroup.oom_kills(), 0

    def may_have_hit(self, rank: Rank) -> bool:
        return cgroup.oom_kills() > self.outlived[rank]


def _is_unharmed(rank: Rank) -> bool:
    """A large process takes long to die, and a wrapper may go on for a while without its Python."""
    has_lost_its_python = rank.link is not None and not rank.link.open
    if not (rank.running and rank.process) or rank.has_raised or has_lost_its_python:
        return False
    try:
        processes = [rank.process, *rank.process.children(recursive=True)]
    except psutil.Error:
        return False
    return not any(tree.has_been_sent(each, signal.SIGKILL) for each in processes)
