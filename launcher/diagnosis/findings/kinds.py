"""Every kind of finding, by its name."""

from collections.abc import Callable

from launcher.diagnosis.findings import (
    garbage_collection,
    memory_grows,
    never_joined,
    not_finite,
    replicas_differ,
    same_data,
    too_many_threads,
    uneven_work,
    waits_for_data,
)
from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding

_MODULES = (
    never_joined, not_finite, replicas_differ, same_data, waits_for_data, garbage_collection,
    too_many_threads, uneven_work, memory_grows,
)  # fmt: skip
KINDS: dict[str, Callable[[Seen], JobFinding | None]] = {each.KIND: each.find for each in _MODULES}
DISPROOFS: dict[str, Callable[[Seen, JobFinding], str | None]] = {
    never_joined.KIND: never_joined.disproof,
    memory_grows.KIND: memory_grows.disproof,
}
"""For the kinds that rest on what a job will go on doing: why one no longer holds, if so."""
