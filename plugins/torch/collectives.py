"""Runs inside ranks: wraps torch.distributed's calls, to log their errors and record their place.

The wrappers go in before anything else has imported the functions, so code that recognises them
by identity, as torch.compile does, sees only ours.
"""

from __future__ import annotations

import functools
import os
import sys
from collections import deque
from time import time_ns

from . import errors
from .groups import Group, Groups
from .probe import Probe
from .works import Works

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from launcher.hookspecs import Observer

    from .meeting import Meeting

_SAME_SIZE = {"all_reduce": "tensor", "broadcast": "tensor", "reduce": "tensor"}
_SAME_SIZE |= {"all_gather_single": "input_tensor", "all_gather_into_tensor": "input_tensor"}
_SAME_SIZE |= {
    "all_gather": "tensor",
    "reduce_scatter_tensor": "input",
    "reduce_scatter_single": "input",
}
_DDP_START = "_verify_params_across_processes"  # where NCCL first connects, unseen by its recorder
_COLLECTIVES = (
    *_SAME_SIZE, "all_gather_coalesced", "all_gather_object", "all_reduce_coalesced", "all_to_all",
    "all_to_all_single", "barrier", "broadcast_object_list", "gather", "gather_object",
    "gather_single", "gather_into_tensor", "reduce_scatter", "scatter", "scatter_object_list",
    "monitored_barrier", _DDP_START,
)  # fmt: skip
_DIRECT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_SETUP = ("init_process_group", "new_group", "split_group")
_OUTER = (
    "batch_isend_irecv", "destroy_process_group", "new_subgroups", "new_subgroups_by_enumeration",
)  # fmt: skip
"""The calls that these make are the ones that wait, and stand for themselves."""
_IN_EVERY_RELEASE = ("init_process_group", "new_group", "all_reduce", "barrier", "send", "recv")
_UNSEEN = "some calls of torch.distributed are left out of verdicts and of c10d.jsonl"
_IN_SEVERAL_PARTS = (*_SETUP, *_OUTER, "monitored_barrier", _DDP_START)
_FRAMES = 3
_STILL_DESCRIBED = 512


class Call:
    """All that a call has in common with the next one from the same line."""

    def __init__(
        self, owner: Collectives, name: str, group: Group, caller: FrameType, size: str, peer: int
    ) -> None:
        self.name, self.group, self.size, self.peer = name, group, size, peer
        frames = [caller]
        while len(frames) < _FRAMES and frames[-1].f_back:
            frames.append(frames[-1].f_back)
        self.is_inner = _is_inside_a_call(caller)
        """Whether it is a part of another call, as `all_gather` is of `all_gather_object`."""
        self.code = caller.f_code  # so that its id stays its own
        own = [each for each in frames if not owner.observer._is_library(each.f_code.co_filename)]
        self.sites = [f"{each.f_code.co_filename}:{each.f_lineno}" for each in own or frames[:1]]
        self.log = owner.observer._calls
        self.describe()
        self.count = None if name in _DIRECT else owner.groups.calls.setdefault(group.name, [0])
        """Holds the number of calls that Python has made in the group."""
        self.is_first = bool(self.count and group.backends)
        """Whether it is a collective of a real group, of which none has returned yet."""

    def describe(self) -> None:
        group = self.group
        self.kind = self.log.describe(
            self.name, group.name, group.members, self.size, self.peer, self.sites
        )
        self.described = self.log.described

    def begin_again(self, seq: int) -> int:
        """For a wait, which may come long after the call."""
        if self.log.described - self.described > _STILL_DESCRIBED:
            self.describe()
        return self.log.begin(self.kind, seq)


class Collectives:
    def __init__(self, observer: Observer, c10d: Any, meeting: Meeting) -> None:
        self.observer, self.c10d, self.meeting = observer, c10d, meeting
        self.torch = sys.modules["torch"]
        self.groups = Groups(observer, c10d)
        self.kinds: dict[object, Call] = observer._calls.kinds
        self.history: deque[tuple[int, Call]] = deque(maxlen=1024)
        """When each call began, by the clock that the flight recorder uses."""
        self.probe = Probe(observer, self.groups, self.history)
        self.works = Works(observer, self.failed)
        self.wrappers: set[object] = set()
        self.after_init: list[Callable[[], None]] = []
        for name in _IN_EVERY_RELEASE:
            with observer.relying(_UNSEEN, blinds=True):
                getattr(c10d, name)
        self.wrap_all(c10d)
        with observer.relying(_UNSEEN):
            self.works.watch(c10d.Work)

    def wrap_all(self, *modules: Any) -> None:
        """Wrap whichever of the functions in these modules are not ours yet."""
        made: dict[object, object] = {}
        for module in modules:
            for name in (*_COLLECTIVES, *_DIRECT, *_SETUP, *_OUTER):
                function = getattr(module, name, None)
                if function is None or function in self.wrappers:
                    continue
                with self.observer.relying(_UNSEEN):
                    if function not in made:
                        made[function] = functools.wraps(function)(self.wrapper(function, name))
                        self.wrappers.add(made[function])
                    setattr(module, name, made[function])

    def wrapper(self, function: Callable[..., Any], name: str) -> Any:
        import inspect

        parameters = ["group"] if name == _DDP_START else [*inspect.signature(function).parameters]
        if name in _SETUP or name in _OUTER:
            return self.wrap_setup(function, name, parameters)
        return self.wrap_collective(function, name, parameters)

    # Collectives, sends and receives.

    def wrap_collective(
        self, function: Callable[..., Any], name: str, parameters: list[str]
    ) -> Any:
        """A training step may make hundreds of these calls, so each does little but look up what
        an earlier one from the same line has worked out."""
        observer, kinds, remember = self.observer, self.kinds, self.history.append
        log, torch, get_frame = observer._calls, self.torch, sys._getframe
        if "group" not in parameters:
            raise TypeError(f"{name} takes no group")
        group_at = parameters.index("group")
        sized = _SAME_SIZE.get(name) if _SAME_SIZE.get(name) in parameters else None
        sized_at = parameters.index(sized) if sized else 0
        is_direct = name in _DIRECT
        is_overridden = sys.modules["torch.overrides"].has_torch_function
        work_type = self.c10d.Work

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            group = args[group_at] if len(args) > group_at else kwargs.get("group")
            call = slot = trouble = None
            began = time_ns()
            try:
                detail: Any = None
                if sized:
                    tensor = args[sized_at] if len(args) > sized_at else kwargs[sized]
                    # A subclass or a mode, such as a tracer's, would see us ask.
                    if type(tensor) is torch.Tensor and not is_overridden((tensor,)):
                        detail = tensor.numel(), tensor.dtype
                elif is_direct:
                    detail = self.peer(name, group, dict(zip(parameters, args), **kwargs))
                caller = get_frame(1)
                second = caller.f_back or caller
                third = second.f_back or second
                lines = id(caller.f_code), caller.f_lasti, second.f_lasti, third.f_lasti
                key = name, id(group), detail, lines
                if (call := kinds.get(key)) is None:
                    if sized and detail and tensor.is_sparse:  # those may differ in size
                        detail = None
                    call = kinds[key] = self.describe(name, group, caller, detail)
                remember((began, call))
                if not call.is_inner:
                    seq = 0
                    if count := call.count:
                        seq = count[0] = count[0] + 1
                    slot = log.begin(call.kind, seq)
            except Exception as error:  # bad arguments, most likely, which torch will explain
                trouble = error.with_traceback(None)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self.failed(name, group, error, slot, None if slot is None else count, began)
                raise
            if slot is not None:
                observer.end(slot)
                assert call
                if result is not None and isinstance(result, work_type):
                    self.works.add(result, call, seq, group)
                if call.is_first:
                    self.after_first_return(call)
            elif trouble and not isinstance(group, int):  # which a rank has for another's group
                observer.lose(_UNSEEN, trouble)
            return result

        return wrapper

    def after_first_return(self, call: Call) -> None:
        call.is_first = False
        if not call.group.is_checked:
            call.group.is_checked = True
            with self.observer.swallow(Exception):
                self.probe.after_first_return(call.group)

    def peer(self, name: str, group: Any, given: dict[str, Any]) -> int:
        side = "dst" if "send" in name else "src"
        if given.get(f"group_{side}") is not None:
            return self.groups.get(group).ranks[int(given[f"group_{side}"])]
        return -1 if given.get(side) is None else int(given[side])

    def describe(self, name: str, chosen: Any, caller: FrameType, detail: Any) -> Call:
        group, size, peer = self.groups.get(chosen), "", -1
        self.groups.claim_name(group)
        if name in _DIRECT:
            group.has_direct_calls, peer = True, detail
        elif name == "all_gather" and group.backends.keys() != {"gloo"}:
            pass  # other backends can gather tensors of different sizes
        elif detail:
            size = f"{detail[0]} x {str(detail[1]).removeprefix('torch.')}"
        elif name == "monitored_barrier":
            group.has_direct_calls = True  # which are what it is made of
            group = Group(f"monitored {group.name}", group.ranks, group.members)
        elif name == _DDP_START:
            name = "DistributedDataParallel"
        return Call(self, name, group, caller, size, peer)

    # Making and ending groups, and batches.

    def wrap_setup(self, function: Callable[..., Any], name: str, parameters: list[str]) -> Any:
        def set_up(*args: Any, **kwargs: Any) -> Any:
            if self.torch.compiler.is_compiling():
                return function(*args, **kwargs)
            given = dict(zip(parameters, args), **kwargs)
            takes_timeout = name in _SETUP and "timeout" in parameters[len(args) :]
            if takes_timeout and given.get("timeout") is None and name != "split_group":
                kwargs.update(_default_timeout())
            if name in _SETUP and _is_inside_a_call(sys._getframe(1)):
                return function(*args, **kwargs)
            call, slot, trouble, began = None, None, None, time_ns()
            try:
                if call := self.before(name, given, sys._getframe(1)):
                    assert call.count
                    call.count[0] += 1
                    slot = self.observer._calls.begin(call.kind, call.count[0])
            except Exception as error:  # bad arguments, most likely, which torch will explain
                trouble = error.with_traceback(None)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self.failed(name, given.get("group"), error, slot, call.count if call else None)
                raise
            if slot is not None:
                self.observer.end(slot)
            with self.observer.relying(_UNSEEN):
                if trouble:
                    self.observer.lose(_UNSEEN, trouble)
                if name == "batch_isend_irecv":
                    self.after_batch(given["p2p_op_list"], result, began, sys._getframe(1))
                else:
                    self.after(name, call, result)
            return result

        return set_up

    def before(self, name: str, given: dict[str, Any], caller: FrameType) -> Call | None:
        """None if this call does not wait for other ranks by itself."""
        size = ""
        if name == "init_process_group":
            group = self.before_init(given)
        elif name == "new_group":
            world = self.groups.get(None)
            chosen = given.get("ranks")
            members = self.observer.members(world.ranks if chosen is None else [*map(int, chosen)])
            if given.get("use_local_synchronization"):
                group = Group(f"new_group of {members}", [], members)
            else:
                # With a device bound, every rank takes part in splitting the communicator.
                is_split = self.c10d.GroupMember.WORLD.bound_device_id is not None
                group = Group(name, [], world.members if is_split else members)
                size = f"ranks {members}"
        elif name == "split_group":
            parent = self.groups.get(given.get("parent_pg"))
            group = Group(f"split_group of {parent.name}", [], parent.members)
        else:
            if name == "destroy_process_group" and given.get("group") is None:
                self.groups.all()
                self.observer.leave()
            return None
        return Call(self, name, group, caller, size, -1)

    def before_init(self, given: dict[str, Any]) -> Group:
        self.groups.start_again()
        self.history.clear()
        rank, size, apart = self.meeting.before_init(given)
        self.observer.join(rank, size, apart)
        return Group("init", [], f"0-{size - 1}")

    def after(self, name: str, call: Call | None, result: Any) -> None:
        self.kinds.clear()  # they go by the ids of groups
        if name == "init_process_group":  # first, because it must happen even if the rest fails
            self.observer.joined = True
            self.meeting.after_init()
        self.groups.note_those_alive()
        self.probe.after_groups_change()
        if name == "init_process_group":
            for callback in self.after_init:
                callback()
        elif call and call.count and call.group.name == "new_group":
            made = {"name": name, "group": name, "members": call.group.members, "size": call.size}
            made |= {"site": call.sites[0]}
            self.groups.note_new(made | {"seq": call.count[0], "callers": call.sites[1:]}, result)

    def after_batch(
        self, batch: list[Any], works: list[Any], began: int, caller: FrameType
    ) -> None:
        if isinstance(batch[0].group, int):  # this rank is no member
            return
        group = self.groups.get(batch[0].group)
        self.probe.after_batch(group, began, works)
        # Some releases of torch_npu issue a batch as one collective, without `isend`.
        if not self.history or self.history[-1][0] < began:
            group.has_direct_calls = True
            group.numbered_batches += 1
            peer = batch[0].peer if len({each.peer for each in batch}) == 1 else -1
            call = Call(self, "batch_isend_irecv", group, caller, "", peer)
            self.history.append((began, call))

    # Calls that fail.

    def failed(
        self,
        name: str,
        group: Any,
        error: BaseException,
        slot: int | None,
        count: list[int] | None = None,
        began: int | None = None,
    ) -> None:
        """For a wrapper: record and log the error, and take the wrapper out of its traceback.
        `began` is given for a call that the recorder may have seen."""
        is_refusal = _is_refusal(name, error)
        with self.observer.swallow(Exception):
            if slot is not None:
                self.observer.end(slot, error)
            if count and is_refusal:
                count[0] -= 1
            is_logged = error.__dict__.get("_launch_logged") or _is_inside_a_call(sys._getframe(2))
            if isinstance(error, Exception) and not is_logged:
                error.__dict__["_launch_logged"] = True
                errors.log(self.groups, name, group, error)
        with self.observer.swallow(Exception):  # there may be no such group
            if slot is not None and is_refusal and began:
                self.probe.after_refusal(self.groups.get(group), began)
            elif slot is not None and isinstance(error, RuntimeError) and name not in _SETUP:
                self.groups.get(group).failed_at = time_ns()
        error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]


def _is_refusal(name: str, error: BaseException) -> bool:
    """Whether the call has failed without reaching the other ranks, so that they do not count it.

    A backend refuses with a plain RuntimeError too. Trouble on the way to other ranks is either a
    DistError, or is raised by the wait that follows the call.
    """
    if isinstance(error, (TypeError, ValueError)):
        return True
    if name in _IN_SEVERAL_PARTS or "object" in name or "_launch_waited" in error.__dict__:
        return False
    return type(error) in (RuntimeError, NotImplementedError)


def _is_inside_a_call(frame: FrameType | None) -> bool:
    """Whether one of our wrappers has led to this frame, leaving out those of `_OUTER`."""
    while frame is not None:
        if frame.f_globals is globals() and frame.f_locals.get("name") not in _OUTER:
            return True
        frame = frame.f_back
    return False


def _default_timeout() -> dict[str, Any]:
    import datetime

    seconds = os.environ.get("LAUNCH_COLLECTIVE_TIMEOUT")
    return {"timeout": datetime.timedelta(seconds=float(seconds))} if seconds else {}
