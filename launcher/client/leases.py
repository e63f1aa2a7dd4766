"""Share this machine's devices among the trials of a sweep."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.model.job import Job
from launcher.node.inspect import cgroup
from launcher.planning.survey import survey
from launcher.registry import installed


@dataclass(frozen=True)
class _Need:
    devices: tuple[str, ...] = ()
    """Those that it could use."""
    count: int = 0
    company: int = 1
    """How many trials may run at once, with this one."""


def _need(job: Job) -> _Need:
    config, backend = job.config, installed().backend(job.config.backend.name)
    if backend.remote or config.topology.all_nodes > 1 or config.store.endpoint:
        return _Need()
    limit = getattr(backend.settings(config), "max_parallel", None)
    node, _ = survey(config, installed(), os.environ)
    if not node.devices:  # CPUs, of which nobody can tell how many a trial will use
        return _Need(company=limit or 1)
    count = config.devices_for(node.processes)
    if count >= len(node.devices):
        return _Need()
    return _Need(tuple(device.id for device in node.devices), count, limit or len(node.devices))


def _cores() -> int:
    return math.ceil(min(len(os.sched_getaffinity(0)), cgroup.cpu_quota()))


class Leases:
    """Trials are known by their place in `jobs`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.needs = jobs, [_need(job) for job in jobs]
        self.held: dict[int, tuple[str, ...]] = {}
        fewest = min(need.count for need in self.needs)
        self.are_side_by_side = len(jobs) > 1 and any(
            need.company > 1 and need.count + fewest <= len(need.devices) for need in self.needs
        )
        self.starts = _cores() if self.are_side_by_side else 1
        """How many may start at once. Imports that share a core all end later than in turn."""

    def take(self, index: int) -> Job | None:
        """The job with its devices, or None if it has to wait."""
        need, taken = self.needs[index], {each for held in self.held.values() for each in held}
        room = min(self.needs[each].company for each in (index, *self.held))
        free = tuple(device for device in need.devices if device not in taken)
        if len(self.held) >= (room if self.are_side_by_side else 1) or len(free) < need.count:
            return None
        self.held[index] = free[: need.count] if self.are_side_by_side else ()
        return dataclasses.replace(self.jobs[index], devices=self.held[index])

    def release(self, index: int) -> None:
        del self.held[index]
