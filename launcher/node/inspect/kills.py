"""Tell which of a control group's kills for memory may have hit a rank.

The kernel counts them without saying whom they hit, and other jobs may share the group.
"""

import signal
from collections.abc import Iterable

import psutil

from launcher.model.evidence import Error
from launcher.node.inspect import cgroup, exhaustion
from launcher.node.ranks import tree
from launcher.node.ranks.rank import Rank

_BETWEEN_LOOKS = 5
"""Seconds. It is also the least time that a rank gets to raise the death of a worker."""


class Kills:
    def __init__(self, ranks: Iterable[Rank]) -> None:
        self.at_the_start = self.at_the_last_look = cgroup.oom_kills()
        self.since_the_last_look = 0.0
        self.outlived = dict.fromkeys(ranks, self.at_the_start)

    def tick(self, seconds: float) -> None:
        self.since_the_last_look += seconds
        if self.since_the_last_look < _BETWEEN_LOOKS:
            return
        for rank, count in self.outlived.items():
            if count < self.at_the_last_look and _is_unharmed(rank):
                self.outlived[rank] = self.at_the_last_look
        self.at_the_last_look, self.since_the_last_look = cgroup.oom_kills(), 0

    def explain_the_exit_of(self, rank: Rank) -> bool:
        """A wrapper may report a KILL long after it came."""
        if rank.exit_code == -signal.SIGKILL:
            return cgroup.oom_kills() > self.outlived[rank]
        return rank.exit_code == 128 + signal.SIGKILL and cgroup.oom_kills() > self.at_the_start

    def may_explain(self, error: Error, rank: Rank) -> bool:
        """An error that names KILL may come long after it, if the rank first saves its work."""
        is_of_a_kill = any(map(exhaustion.NAMES_KILL.search, (error.message, *error.causes)))
        return cgroup.oom_kills() > (self.at_the_start if is_of_a_kill else self.outlived[rank])


def _is_unharmed(rank: Rank) -> bool:
    """A large process takes long to die."""
    has_raised = rank.has_raised or (rank.link and rank.link.snapshot.get("error"))
    if has_raised or not (rank.running and rank.process):
        return False
    try:
        processes = [rank.process, *rank.process.children(recursive=True)]
    except psutil.Error:
        return False
    return not any(tree.has_been_sent(each, signal.SIGKILL) for each in processes)
