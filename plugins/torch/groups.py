"""Runs inside ranks: the process groups that a rank has made, and whether others agree on them."""

from __future__ import annotations

import os
import time

from .recorder import ON_THE_HOST

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.hookspecs import Observer

    from .recorder import Entry

_REMEMBERED = 32


class Group:
    """What is known of a process group. It holds no reference that would keep the group alive."""

    def __init__(self, name: str, ranks: list[int], members: str) -> None:
        self.name, self.ranks, self.members = name, ranks, members
        self.backends: dict[str, Any] = {}
        """By what each calls itself, a device that it serves. `nccl` may be nccl2, for one."""
        self.has_counter = False
        """Whether its main backend says how many operations it has been given."""
        self.is_checked = False
        """Whether we have looked for its first collective in the recorder."""
        self.has_direct_calls = False
        """Whether sends and receives have been made in it, which some backends count."""
        self.numbered_batches = 0
        """Batches of sends and receives to which the backend gave a collective's number."""
        self.failed_at = 0
        """When a call in it last failed, in nanoseconds."""
        self.is_destroyed = False
        self.refused: list[Entry] = []
        """The recorder's entries for calls that the backend then refused."""

    @property
    def main_backend(self) -> str:
        return min(self.backends.keys() - ON_THE_HOST or self.backends)

    @property
    def is_queued(self) -> bool:
        """Whether its main backend queues work on a device, so that calls return at once."""
        return not self.backends.keys() <= ON_THE_HOST

    @property
    def communicates(self) -> bool:
        return len(self.ranks) > 1 and "fake" not in self.backends


class Groups:
    def __init__(self, observer: Observer, c10d: Any) -> None:
        import weakref

        self.observer, self.c10d = observer, c10d
        self.known: dict[str, Group] = {}
        self.alive: Any = weakref.WeakSet()
        self.calls: dict[str, list[int]] = {}
        """By group, a list that holds the number of collective calls that Python has made."""
        self.since = 0
        """When the default group was made, in nanoseconds."""
        self.generation = 0
        self.made: list[dict[str, Any]] = []
        """The latest calls of `new_group`, as fields of Operation."""
        self.unclaimed: dict[str, dict[str, Any]] = {}

    def start_again(self) -> None:
        self.known, self.made, self.unclaimed = {}, [], {}
        self.calls = {"init": self.calls.get("init", [0])}
        self.since, self.generation = time.time_ns(), self.generation + 1

    def get(self, process_group: Any) -> Group:
        """None stands for the default group."""
        if process_group is None:
            process_group = self.c10d.GroupMember.WORLD
        name = process_group.group_name
        if name not in self.known:
            ranks = self.c10d.get_process_group_ranks(process_group)
            group = Group(name, ranks, self.observer.members(ranks))
            group.backends = self._backends(process_group)
            with self.observer.swallow(Exception):  # a backend need not have one
                group.has_counter = _count(process_group, group) >= 0
            return self.known.setdefault(name, group)  # another thread may have been quicker
        return self.known[name]

    def _backends(self, process_group: Any) -> dict[str, Any]:
        with self.observer.swallow(Exception):
            if devices := process_group._device_types:
                return {process_group._get_backend(each).name(): each for each in devices}
        # A subclass of ProcessGroup has no backends inside. Go by what was asked for.
        asked_for = self.c10d.get_backend_config(process_group).split(",")
        return dict.fromkeys(each.rpartition(":")[2] for each in asked_for)

    def _existing(self) -> list[Any]:
        """The process groups that have been made, and not destroyed."""
        try:
            return list(self.c10d._world.pg_names)
        except AttributeError as error:
            loss = "only the default group's collectives are counted"
            self.observer.lose(loss, error)
            return list(filter(None, [self.c10d.GroupMember.WORLD]))

    def exists(self, process_group: Any) -> bool:
        return any(each is process_group for each in self._existing())

    def all(self) -> dict[str, Group]:
        for process_group in self._existing():
            with self.observer.swallow(Exception):  # it is being made or destroyed just now
                self.get(process_group)
        return dict(self.known)

    def note_those_alive(self) -> None:
        """After a call that makes or destroys groups has returned."""
        existing = self._existing()
        self.alive.update(existing)
        names = {each.group_name for each in existing}
        for name, group in list(self.known.items()):
            group.is_destroyed = name not in names

    def are_all_freed(self) -> bool:
        """torch 2.14 leaves a group's sockets open if it is freed while Python exits."""
        return self.since > 0 and not self.alive

    def counts(self) -> dict[Group, int]:
        """How many operations each group has been given. This needs no recorder. It includes those
        from C++ if the group `has_counter`."""
        found = {}
        for process_group in self._existing():
            with self.observer.swallow(Exception):  # it is being made or destroyed just now
                group = self.get(process_group)
                if group.has_counter:
                    found[group] = _count(process_group, group)
                else:
                    found[group] = self.calls.get(group.name, [0])[0]
        return found

    # torch names a new group by counting the calls of `new_group`. Ranks that disagree about one
    # therefore meet under one name, and may be wired to each other's groups without any error.

    def note_new(self, call: dict[str, Any], process_group: Any) -> None:
        self.made = [*self.made, call][-_REMEMBERED:]
        if not isinstance(process_group, self.c10d.ProcessGroup):
            return  # this rank is no member
        group = self.get(process_group)
        if group.communicates:
            self.unclaimed[group.name] = call
            if "gloo" in group.backends:  # the others may connect only when they are first used
                self.claim_name(group)

    def claim_name(self, group: Group) -> None:
        """Have the first member make sure that no other group goes by this name."""
        call = self.unclaimed.pop(group.name, None)
        if call is None or self.c10d.get_rank() != min(group.ranks):
            return
        key = f"launch/names/{os.environ.get('LAUNCH_ATTEMPT')}/{self.generation}/{group.name}"
        holder = ""
        with (
            self.observer.relying("calls of new_group that disagree may go unnoticed"),
            self.observer.swallow(RuntimeError),  # the store is lost, as the program will find
        ):
            holder = self.c10d._get_default_store().compare_set(key, "", group.members).decode()
        if holder not in (group.members, ""):
            self.made = [*(each for each in self.made if each is not call), call]
            call["state"] = "failed"
            self.observer._mismatched()


def _count(process_group: Any, group: Group) -> int:
    device = group.backends[group.main_backend]
    backend = process_group if device is None else process_group._get_backend(device)
    return int(backend._get_sequence_number_for_group())
