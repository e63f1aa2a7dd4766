"""What squeue says of the user's jobs, asked gently: one call serves all the jobs of a sweep."""

import functools
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from . import cluster, commands

_SHORTEST_INTERVAL = 0.5
_LONGEST_INTERVAL = 20
# A script's path may hold any character, even a line break, so it has a mark after it.
_FORMAT = "%i|%T|%r|%o|end"
_ROW = re.compile(r"^(\d\S*?)\|(\w+)\|([^\n]*?)\|(.*?)\|end$", re.MULTILINE | re.DOTALL)

Scripts = Mapping[str, str]
"""How a job is recognised: the path of each script that it may have been submitted with, and its
index if that script is an array's, or else an empty string."""


@dataclass(frozen=True)
class Row:
    id: str
    """Such as 12, or 12_3 for an element of an array."""
    state: str
    reason: str
    choice: str
    """That of its cluster."""


class Listing:
    """One answer of squeue: all the user's jobs that a cluster remembers, ended ones included."""

    def __init__(self, choice: str) -> None:
        self.choice = choice
        self.asked_at = time.monotonic()
        words = ["-h", "--all", "--states=all", "--array", f"--user={os.getuid()}", "-o", _FORMAT]
        reply = commands.call("squeue", *cluster.flags(choice), *words)
        self.answered_at = time.monotonic()
        self.problem = reply.complaint if reply.code else ""
        """Why there is no answer. The listing is then empty, which proves nothing."""
        self.ids: set[str] = set()
        self._rows: dict[tuple[str, str], list[Row]] = {}
        if self.problem:
            return
        for job_id, state, reason, script in _ROW.findall(reply.out):
            index = job_id.partition("_")[2]
            self.ids.add(job_id)
            self._rows.setdefault((script, index), []).append(Row(job_id, state, reason, choice))

    def find(self, scripts: Scripts) -> list[Row]:
        """The jobs that were submitted with one of these scripts."""
        found: list[Row] = []
        for script, index in scripts.items():
            found += self._rows.get((script, index), [])
        return found

    @functools.cached_property
    def cluster(self) -> cluster.Cluster:
        """Who has answered. That takes another call, so it is found out only when needed."""
        return cluster.identify(self.choice)


class Queue:
    """The latest listing of one cluster, renewed less and less often."""

    def __init__(self, choice: str) -> None:
        self._choice = choice
        self._latest: Listing | None = None
        self._interval = _SHORTEST_INTERVAL

    def expect_a_change(self) -> None:
        """Go back to asking often."""
        self._interval = _SHORTEST_INTERVAL

    def listing(self, soon: bool, not_before: float = float("-inf")) -> Listing:
        """A recent listing, which was asked for no earlier than `not_before`."""
        interval = _SHORTEST_INTERVAL if soon else self._interval
        if self._latest and self._latest.asked_at >= not_before:
            if time.monotonic() - self._latest.answered_at < interval:
                return self._latest
        self._latest = Listing(self._choice)
        self._interval = min(self._interval * 1.5, _LONGEST_INTERVAL)
        return self._latest


class Queues(dict[str, Queue]):
    """A queue for each `Cluster.choice`, made when it is first needed."""

    def __missing__(self, choice: str) -> Queue:
        self[choice] = Queue(choice)
        return self[choice]


def has_none_of_ours() -> bool:
    """Whether Slurm says that the user has no job that waits or runs."""
    reply = commands.call("squeue", "-h", "--all", f"--user={os.getuid()}", "-o", "%i")
    return reply.code == 0 and not reply.out.strip()
