"""Runs inside ranks: wraps torch.distributed's calls, to log their errors and record their place.

The wrappers go in before anything else has imported the functions, so code that recognises them
by identity, as torch.compile does, sees only ours.
"""

from __future__ import annotations

import _thread
import functools
import json
import os
import sys
import time
from typing import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from launcher.hookspecs import Observer

    from .meeting import Meeting

_SAME_SIZE = {"all_reduce": "tensor", "broadcast": "tensor", "reduce": "tensor"}
_SAME_SIZE |= {"all_gather_single": "input_tensor", "all_gather_into_tensor": "input_tensor"}
_COLLECTIVES = (
    *_SAME_SIZE, "all_gather", "all_gather_coalesced", "all_gather_object", "all_reduce_coalesced",
    "all_to_all", "all_to_all_single", "barrier", "broadcast_object_list", "gather",
    "gather_object", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor", "scatter",
    "scatter_object_list", "monitored_barrier",
)  # fmt: skip
_DIRECT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_SETUP = {"init_process_group": "init", "new_group": "new_group"}
_FROM_VARIABLES = {"world_size": "WORLD_SIZE", "global_rank": "RANK", "local_rank": "LOCAL_RANK"}
_MAKE_GROUPS = (*_SETUP, "split_group")
_OTHERS = (
    "batch_isend_irecv", "destroy_process_group", "new_subgroups", "new_subgroups_by_enumeration",
    "split_group",
)  # fmt: skip


class _Position(NamedTuple):
    """Where a call stands among its group's. These are the arguments of `Observer.begin`."""

    name: str
    group: str
    members: str
    seq: int
    size: str
    peer: int


class Collectives:
    def __init__(self, observer: Observer, c10d: Any, meeting: Meeting) -> None:
        import inspect
        import weakref

        self.observer, self.c10d, self.torch = observer, c10d, sys.modules["torch"]
        self.meeting = meeting
        self.inside: set[int] = set()  # threads that are in a wrapped call
        self.groups: dict[str, tuple[list[int], str]] = {}
        self.counts: dict[tuple[str, str], int] = {}
        self.works: Any = weakref.WeakKeyDictionary()
        self.alive: Any = weakref.WeakSet()
        self.since = 0
        self.world: tuple[str, list[int], str] | None = None  # asked for on nearly every call
        for name in (*_COLLECTIVES, *_DIRECT, *_SETUP, *_OTHERS):
            if function := getattr(c10d, name, None):
                setattr(
                    c10d,
                    name,
                    self.wrap(function, name, list(inspect.signature(function).parameters)),
                )
        self.wrap_wait(c10d.Work)

    def group(self, group: Any) -> tuple[str, list[int], str]:
        group = self.c10d._world.default_pg if group is None else group
        name = group.group_name
        if name not in self.groups:
            ranks = self.c10d.get_process_group_ranks(group)
            self.groups[name] = ranks, self.observer.members(ranks)
        return name, *self.groups[name]

    def groups_by_name(self) -> dict[str, tuple[list[int], str]]:
        for group in list(self.c10d._world.pg_names):
            with self.observer.swallow(Exception):
                self.group(group)
        return self.groups

    def say_if_unrecorded(self) -> None:
        has_recorder = hasattr(self.torch._C._distributed_c10d, "_dump_fr_trace_json")
        backends = {each.rpartition(":")[2] for each in self.c10d.get_backend_config().split(",")}
        if backends == {"gloo"} and not has_recorder:
            self.observer.notice(
                f"torch {self.torch.__version__} has no flight recorder for gloo, so "
                "timeouts.hang and timeouts.stall cannot see ranks that wait inside DDP or FSDP"
            )

    def all_groups_freed(self) -> bool:
        """torch 2.14 leaves a group's sockets open if it is freed while Python exits."""
        return self.since > 0 and not self.alive

    def describe(self, name: str, given: dict[str, Any]) -> _Position | None:
        """None if this call waits for nobody."""
        size, peer = "", -1
        if name == "init_process_group":
            self.groups, self.since, self.world = {}, time.time_ns(), None
            self.counts = {key: count for key, count in self.counts.items() if key[0] == "init"}
            self.observer.join()
            self.meeting.before_init()
            world = max(given.get("world_size", -1), 0) or int(os.environ["WORLD_SIZE"])
            group, members = "init", f"0-{world - 1}"
        elif name == "new_group":
            ranks = given.get("ranks") or self.group(None)[1]
            if self.c10d.get_rank() not in ranks:
                return None
            group, members = name, self.observer.members(ranks)
        elif name in _OTHERS:
            if name == "destroy_process_group" and given.get("group") is None:
                self.groups_by_name()
                self.observer.leave()
                self.world = None
            return None
        else:
            if (chosen := given.get("group")) is None:
                group, ranks, members = self.world = self.world or self.group(None)
            else:
                group, ranks, members = self.group(chosen)
            group = "monitored" if name == "monitored_barrier" else group
        if name in _DIRECT:
            side = "dst" if "send" in name else "src"
            if given.get(f"group_{side}") is not None:
                peer = ranks[given[f"group_{side}"]]
            elif given.get(side) is not None:
                peer = int(given[side])
            return _Position(name, group, members, 0, size, peer)
        if name in _SAME_SIZE and not (tensor := given[_SAME_SIZE[name]]).is_sparse:
            size = f"{tensor.numel()} x {_dtype_name(tensor.dtype)}"
        seq = self.counts[group, members] = self.counts.get((group, members), 0) + 1
        return _Position(name, group, members, seq, size, peer)

    def wrap(self, function: Callable[..., Any], name: str, parameters: list[str]) -> Any:
        torch, is_setup = self.torch, name in _SETUP

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            given = dict(zip(parameters, args), **kwargs)
            if is_setup and given.get("timeout") is None:
                if "timeout" not in parameters[: len(args)]:
                    kwargs.update(_default_timeout())
            call = _Call(self, name, given, sys._getframe(1))
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                call.failed(error)
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise
            call.returned(result)
            return result

        return wrapper

    def wrap_wait(self, work_type: Any) -> None:
        original, collectives = work_type.wait, self

        # pybind11 tells a subclass's call to its base by this name and first argument.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                _thread.get_ident() in collectives.inside
                or collectives.torch.compiler.is_compiling()
            ):
                return original(self, *args, **kwargs)
            call = _Call(collectives, "wait", {}, sys._getframe(1), work=self)
            try:
                result = original(self, *args, **kwargs)
            except BaseException as error:
                call.failed(error)
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise
            call.returned(None)
            return result

        wait.__doc__ = original.__doc__
        work_type.wait = wait

    def log(self, name: str, group: Any, error: BaseException) -> None:
        c10d, rank_dir = self.c10d, os.environ["LAUNCH_RANK_DIR"]
        line: dict[str, Any] = {"format": 1, "time": time.time(), "host": os.uname().nodename}
        line |= dict.fromkeys(("pg_name", "backend", "group_size", "group_rank"))
        line |= {"func_name": name, "error": str(error), "error_type": type(error).__name__}
        for key, variable in _FROM_VARIABLES.items():
            line[key] = int(os.environ[variable]) if variable in os.environ else None
        with self.observer.swallow(Exception):  # there may be no process group, yet or any more
            line |= {"world_size": c10d.get_world_size(), "global_rank": c10d.get_rank()}
            line |= {"pg_name": self.group(group)[0], "backend": str(c10d.get_backend(group))}
            line |= {"group_size": c10d.get_world_size(group), "group_rank": c10d.get_rank(group)}
            if "nccl" in line["backend"]:
                line["nccl_version"] = ".".join(map(str, self.torch.cuda.nccl.version()))
        site = self.observer.call_site()
        line["call_site"] = site and {key: site[key] for key in ("file", "line", "function")}
        with open(os.path.join(rank_dir, "c10d.jsonl"), "ab", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")


class _Call:
    """One wrapped call. No method of it raises."""

    __slots__ = ("group", "name", "outermost", "owner", "position", "slot")

    def __init__(
        self, owner: Collectives, name: str, given: dict[str, Any], caller: Any, work: Any = None
    ) -> None:
        self.owner, self.name, self.group = owner, name, given.get("group")
        self.position: _Position | None = None
        self.slot: int | None = None
        thread = _thread.get_ident()
        self.outermost = thread not in owner.inside
        # The calls that these make are the ones that wait, and stand for themselves.
        if name not in _OTHERS:
            owner.inside.add(thread)
        try:
            if work is not None:
                self.name, self.group, self.position = owner.works.get(work, (name, None, None))
            elif self.outermost:
                self.position = owner.describe(name, given)
            if self.position:
                site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                self.slot = owner.observer.begin(*self.position, site)
        except Exception as error:  # bad arguments, which torch is about to explain
            owner.observer.debug(f"{name} is not recorded, because of {error!r}")

    def _leave(self, error: BaseException | None) -> None:
        if self.outermost:
            self.owner.inside.discard(_thread.get_ident())
        if self.slot is not None:
            self.owner.observer.end(self.slot, error)

    def returned(self, result: Any) -> None:
        self._leave(None)
        if self.name in _MAKE_GROUPS:
            with self.owner.observer.swallow(Exception):
                self.owner.alive.update(self.owner.c10d._world.pg_names)
        if self.name == "init_process_group":
            self.owner.observer.joined = True
            with self.owner.observer.swallow(Exception):
                self.owner.meeting.after_init()
                self.owner.say_if_unrecorded()
        elif result is not None and self.position and isinstance(result, self.owner.c10d.Work):
            self.owner.works[result] = self.name, self.group, self.position

    def failed(self, error: BaseException) -> None:
        with self.owner.observer.swallow(Exception):
            self._leave(error)
            at = self.position
            if at and at.seq and isinstance(error, (TypeError, ValueError)):
                self.owner.counts[at.group, at.members] -= 1  # it never reached the other ranks
            logged = error.__dict__.get("_launch_logged")
            if self.outermost and isinstance(error, Exception) and not logged:
                error.__dict__["_launch_logged"] = True
                self.owner.log(self.name, self.group, error)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _default_timeout() -> dict[str, Any]:
    import datetime

    seconds = os.environ.get("LAUNCH_COLLECTIVE_TIMEOUT")
    return {"timeout": datetime.timedelta(seconds=float(seconds))} if seconds else {}
