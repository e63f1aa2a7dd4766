"""What is stored so that a later command can find a job that was given to sbatch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from .cluster import Cluster
from .queue import Scripts


@dataclass(frozen=True)
class Handle:
    folder: str
    """The job's `own_dir`."""
    scripts: Scripts
    clusters: tuple[Cluster, ...]
    """The one that has the job. Before sbatch has answered, each that may get it."""
    job_id: str = ""
    """Empty before sbatch has answered."""
    client: str = ""
    """Before sbatch has answered: the process that is to call it."""

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "Handle":
        clusters = tuple(map(Cluster.load, stored["clusters"]))
        return cls(
            stored["folder"], stored["scripts"], clusters, stored["job_id"], stored["client"]
        )

    def dump(self) -> dict[str, Any]:
        return {
            "job_id": self.job_id,
            "clusters": [each.dump() for each in self.clusters],
            "scripts": dict(self.scripts),
            "folder": self.folder,
            "client": self.client,
        }

    def is_being_submitted(self) -> bool:
        """Whether another process on this machine may yet call sbatch for the job."""
        if not self.client:
            return False
        pid = int(self.client.split()[1])
        return pid != os.getpid() and name_of_process(pid) == self.client


def name_of_process(pid: int) -> str:
    """Words that fit no other process, here or elsewhere. Empty if it has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return ""
        # Counted from the boot, so that it stays the same when the clock is set.
        started = process.create_time() - psutil.boot_time()
    except psutil.Error:
        return ""
    return f"{os.uname().nodename} {pid} {started:.2f}"
