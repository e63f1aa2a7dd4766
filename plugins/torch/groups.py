"""Runs inside ranks: the process groups that a rank has made, and whether others agree on them."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

_REMEMBERED = 32


class Group:
    """What is known of a process group. It holds no reference that would keep the group alive."""

    def __init__(self, name: str, ranks: list[int], members: str) -> None:
        self.name, self.ranks, self.members = name, ranks, members
        self.has_direct_calls = False
        self.numbered_batches = 0
        """Batches of sends and receives to which the backend gave a collective's number."""


class Groups:
    def __init__(self, observer: Observer, c10d: Any) -> None:
        import weakref

        self.observer, self.c10d = observer, c10d
        self.known: dict[str, Group] = {}
        self.alive: Any = weakref.WeakSet()
        self.since = 0
        """When the default group was made, in nanoseconds."""
        self.generation = 0
        self.made: list[dict[str, Any]] = []
        """The latest calls of `new_group`, as fields of Operation."""
        self.unclaimed: dict[str, dict[str, Any]] = {}

    def start_again(self) -> None:
        self.known, self.made, self.unclaimed = {}, [], {}
        self.since, self.generation = time.time_ns(), self.generation + 1

    def get(self, group: Any) -> Group:
        group = self.c10d._world.default_pg if group is None else group
        name = group.group_name
        if name not in self.known:
            ranks = self.c10d.get_process_group_ranks(group)
            self.known[name] = Group(name, ranks, self.observer.members(ranks))
        return self.known[name]

    def all(self) -> dict[str, Group]:
        for group in list(self.c10d._world.pg_names):
            with self.observer.swallow(Exception):
                self.get(group)
        return self.known

    def note_those_alive(self) -> None:
        self.alive.update(self.c10d._world.pg_names)

    def are_all_freed(self) -> bool:
        """torch 2.14 leaves a group's sockets open if it is freed while Python exits."""
        return self.since > 0 and not self.alive

    def backends(self, group: Any) -> set[str]:
        return {each.rpartition(":")[2] for each in self.c10d.get_backend_config(group).split(",")}

    def counts(self) -> dict[str, tuple[int, bool]]:
        """By group: how many operations its backend has numbered, and whether it queues them on a
        device. This needs no recorder, and includes what is called from C++."""
        found = {}
        for group, name in list(self.c10d._world.pg_names.items()):
            with self.observer.swallow(RuntimeError, AttributeError, ValueError):
                found[name] = group._get_sequence_number_for_group(), self.is_queued(group)
        return found

    def is_queued(self, group: Any) -> bool:
        return not self.backends(group) <= {"gloo", "mpi"}

    # torch names a new group by counting the calls of `new_group`. Ranks that disagree about one
    # therefore meet under one name, and may be wired to each other's groups without any error.

    def note_new(self, call: dict[str, Any], group: Any) -> None:
        self.made = [*self.made, call][-_REMEMBERED:]
        if group in self.c10d._world.pg_names and len(self.get(group).ranks) > 1:
            self.unclaimed[group.group_name] = call
            if "gloo" in self.backends(group):  # the others connect when they are first used
                self.claim_name(self.get(group))

    def claim_name(self, group: Group) -> None:
        """Have the first member make sure that no other group goes by this name."""
        call = self.unclaimed.pop(group.name, None)
        if call is None or self.c10d.get_rank() != min(group.ranks):
            return
        key = f"launch/names/{os.environ.get('LAUNCH_ATTEMPT')}/{self.generation}/{group.name}"
        holder = self.c10d._get_default_store().compare_set(key, "", group.members).decode()
        if holder not in (group.members, ""):
            self.made = [*(each for each in self.made if each is not call), call]
            call["state"] = "failed"
            self.observer._mismatched()
