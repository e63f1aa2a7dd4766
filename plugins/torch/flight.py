"""Runs inside ranks: finds torch's flight recorders, reads them, and knows when they are of no use.

A backend's name proves nothing about its recorder. So we read every recorder that there is, and the
probe holds what they show against the collectives that it knows to have been made.
"""

from __future__ import annotations

import functools
import json
import os
import sys

from .recorder import ON_THE_HOST, WITH_EVENTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from launcher.hookspecs import Observer

    from .groups import Group

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_TRUE = ("1", "y", "yes", "t", "true")  # as torch reads a variable


def is_queued(backend: str) -> bool:
    return backend not in ON_THE_HOST


class Recorders:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.backends = {"gloo", *WITH_EVENTS}
        self.lost: set[bool] = set()
        """Has True if the devices' recorders are of no use, and False if the host's are not."""

    def add(self, group: Group) -> None:
        """Take in a new group's backends, and say so at once if one cannot be recorded."""
        self.backends = self.backends | group.backends.keys()  # anew, as another thread reads it
        backend = group.main_backend
        if group.communicates and (why := _why_unrecorded(backend)):
            self.give_up(backend, why)

    def give_up(self, backend: str, why: str) -> None:
        """Do without this recorder from now on, and without others of its kind: whatever a rank
        says of its position must be counted in the same way as on its peers."""
        if is_queued(backend) in self.lost:
            return
        self.lost.add(is_queued(backend))
        self.observer.is_blind = True
        text = (
            f"{why}, so a wait is judged by how many collectives each rank has made, and by stacks"
        )
        if is_queued(backend):
            text += ". Stragglers cannot be found"
        self.observer.notice(text)

    def give_up_reading(self, backend: str, error: Exception) -> None:
        why = f"the flight recorder for {backend} cannot be read ({type(error).__name__}: {error})"
        self.give_up(backend, why.partition("\n")[0])

    def read(
        self, queued: bool | None = None, **options: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each backend and its trace, of the devices or the host alone if `queued` says which.
        `options` are those of torch's dump functions."""
        for backend in sorted(self.backends):
            if is_queued(backend) in self.lost or queued not in (None, is_queued(backend)):
                continue
            if dump := _dump_function(backend):
                try:
                    trace = json.loads(dump(**options))
                except Exception as error:
                    self.give_up_reading(backend, error)
                else:
                    yield backend, trace

    def status(self, queued: bool) -> list[tuple[int, int]]:
        """For each group on record: its last operation to be issued, and its last to complete."""
        found = []
        for backend, trace in self.read(queued, includeCollectives=False):
            try:
                for each in (trace.get("pg_status") or {}).values():
                    issued, completed = (f"last_{n}_collective" for n in ("enqueued", "completed"))
                    found.append((int(each[issued]), int(each[completed])))
            except Exception as error:
                self.give_up_reading(backend, error)
        return found


def _why_unrecorded(backend: str) -> str | None:
    if _dump_function(backend) is None:
        return f"torch {sys.modules['torch'].__version__} has no flight recorder for {backend}"
    old_name = f"TORCH_{'HCCL' if backend == 'hccl' else 'NCCL'}_TRACE_BUFFER_SIZE"
    if os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get(old_name)) == "0":
        return "the flight recorder is off"
    # NCCL then starts no watchdog, and it is the watchdog that notes what has completed. Older
    # releases even keep pointers to events that have been freed, so reading is not safe.
    variable = next((name for name in _BLOCKING_WAIT if os.environ.get(name)), None)
    if "nccl" in backend and variable and os.environ[variable].lower() in _TRUE:
        return f"with {variable}, the flight recorder is not told what has completed"
    return None


def _dump_function(backend: str) -> Callable[..., bytes] | None:
    package = sys.modules.get("torch_npu" if backend == "hccl" else "torch")
    c10d = getattr(getattr(package, "_C", None), "_distributed_c10d", None)
    if backend in WITH_EVENTS:
        return getattr(c10d, f"_dump_{backend}_trace_json", None)
    general = getattr(c10d, "_dump_fr_trace_json", None)
    if general is None or backend == "gloo":
        return general
    if not _has_one_for_each_backend(general):
        return None
    return functools.partial(general, backend=backend.replace(":", "_"))


@functools.cache
def _has_one_for_each_backend(dump: Callable[..., bytes]) -> bool:
    try:
        dump(includeCollectives=False, backend="gloo")
    except Exception:
        return False
    return True
