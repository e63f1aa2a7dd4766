"""Runs inside ranks: follows the compiled programs that make JAX's processes wait for each other.

XLA's collectives cannot be seen one by one. But every process has to dispatch the programs that
contain them in the same order, so their count is a position, as a collective's number is in torch.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque

from . import shapes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from launcher.hookspecs import Observer

LOSS = "JAX's programs are not seen, so a wait is judged by the ranks' stacks alone"
_REMEMBERED = 64
_PROOF = 3
"""With this many programs called, one has been run. The others may still be compiling."""
_RUN_AT_ONCE_BELOW = 10_000  # flops. XLA runs a small program on the CPU in the calling thread.


class _Program:
    def __init__(self, name: str, members: str, may_block: bool) -> None:
        self.name, self.members, self.may_block = name, members, may_block
        self.size = ""
        self.inputs: list[str] = []


class _Dispatch:
    __slots__ = ("has_failed", "is_returned", "outputs", "program", "seq", "site")

    def __init__(self, program: _Program, seq: int, site: tuple[str, int] | None) -> None:
        self.program, self.seq, self.site = program, seq, site
        self.is_returned = self.has_failed = False
        self.outputs: list[weakref.ref[Any]] = []

    @property
    def place(self) -> str:
        return f"{self.site[0]}:{self.site[1]}" if self.site else ""

    def returned(self, outputs: Sequence[Any]) -> None:
        """Weak references keep no memory on a device alive."""
        self.outputs = [weakref.ref(each) for each in (*outputs[:2], *outputs[-2:])]
        self.is_returned = True

    def is_ready(self) -> bool | None:
        """None if its outputs have been dropped or donated."""
        if not self.is_returned:
            return False
        for output in self.outputs:
            if (array := output()) is not None and not array.is_deleted():
                return bool(array.is_ready())
        return None


class _Outputs:
    """The root of a program's tree of outputs. JAX builds that tree from C++ after each dispatch,
    and this is the only Python that it calls on the way."""

    def __init__(self, program: _Program, tree: Any) -> None:
        self.program, self.tree = program, tree


def _functions_called() -> int:
    """JAX keeps an entry for each call of a jitted function with new shapes, and none for one that
    is only compiled ahead of its use."""
    pjit = sys.modules["jax._src.pjit"]
    caches = pjit._cpp_pjit_cache_fun_only, pjit._cpp_pjit_cache_explicit_attributes
    return sum(cache.size() for cache in caches)


class Dispatches:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.programs: dict[int, tuple[weakref.ref[Any], _Program | None]] = {}
        """By the id of an executable, for as long as what runs it is alive."""
        self.counts: dict[str, int] = {}
        self.latest: deque[_Dispatch] = deque(maxlen=_REMEMBERED)
        self.runs = self.programs_run = 0
        """Of any kind, through Python."""
        self.has_seen_a_fast_path = False

    def watch(self, pxla: Any) -> None:
        """Patch `jax._src.interpreters.pxla`. A program's first run goes through Python, and so do
        all runs of one that has effects. For the others, JAX then sets up a path through C++."""
        tree_util = sys.modules["jax._src.tree_util"]
        execute, fast_path = pxla.ExecuteReplicated.__call__, pxla.MeshExecutableFastpathData
        tree_util.register_pytree_node(
            _Outputs, lambda root: ([0] * root.tree.num_leaves, root), self._after_fast_path
        )

        @functools.wraps(execute)
        def call(runner: Any, *args: Any) -> Any:
            dispatch = None
            self.runs += 1
            with self.observer.relying(LOSS, blinds=True):
                if program := self._program(runner, args):
                    dispatch = self._begin(program)
            try:
                outputs = execute(runner, *args)
            except BaseException as error:
                if dispatch:
                    dispatch.has_failed = True
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise
            if dispatch:
                with self.observer.relying(LOSS, blinds=True):
                    dispatch.returned(outputs)
            return outputs

        def make_fast_path(*args: Any, **kwargs: Any) -> Any:
            data = fast_path(*args, **kwargs)
            self.has_seen_a_fast_path = True
            with self.observer.relying(LOSS, blinds=True):
                _, program = self.programs.get(id(data.xla_executable), (None, None))
                if program and program.may_block:  # a process that waits in it would not be seen
                    return None
                if program:
                    root = _Outputs(program, data.out_pytree_def)
                    tree = tree_util.dispatch_registry.flatten(root)[1]
                    return data._replace(out_pytree_def=tree)
            return data

        pxla.ExecuteReplicated.__call__, pxla.MeshExecutableFastpathData = call, make_fast_path

    def _after_fast_path(self, root: _Outputs, outputs: Sequence[Any]) -> Any:
        self._begin(root.program).returned(outputs)
        return root.tree.unflatten(outputs)

    def _program(self, runner: Any, args: Sequence[Any]) -> _Program | None:
        key = id(runner.xla_executable)
        if key not in self.programs:
            self.programs_run += 1
            forget = weakref.ref(runner, lambda _: self.programs.pop(key, None))
            self.programs[key] = forget, None
            self.programs[key] = forget, self._examine(runner, args)
        return self.programs[key][1]

    def _examine(self, runner: Any, args: Sequence[Any]) -> _Program | None:
        """None for a program that needs no other process."""
        shardings = (*runner.in_handler.in_shardings, *runner.out_handler.out_shardings)
        shared = next((each for each in shardings if not each.is_fully_addressable), None)
        if shared is None:
            return None
        executable = runner.xla_executable
        collectives: list[str] = []
        with self.observer.swallow(RuntimeError):  # not every runtime shows its programs
            collectives = shapes.collectives(each.to_string() for each in executable.hlo_modules())
            if not collectives:
                return None
        may_block = False
        if runner.backend.platform == "cpu":
            is_async = sys.modules["jax"].config.read("jax_cpu_enable_async_dispatch")
            is_small = executable.cost_analysis().get("flops", 0) < _RUN_AT_ONCE_BELOW
            may_block = not is_async or (is_small and len(executable.local_devices()) == 1)
        members = self.observer.members([device.process_index for device in shared.device_set])
        program = _Program(runner.name, members, may_block)
        with self.observer.relying(shapes.LOSS):
            program.inputs = shapes.inputs(runner, args)
            program.size = shapes.exchanged(collectives)
        return program

    def _begin(self, program: _Program) -> _Dispatch:
        seq = self.counts[program.members] = self.counts.get(program.members, 0) + 1
        frame: Any = sys._getframe(2)
        while frame and self.observer._is_library(frame.f_code.co_filename):
            frame = frame.f_back
        dispatch = _Dispatch(program, seq, frame and (frame.f_code.co_filename, frame.f_lineno))
        self.latest.append(dispatch)
        self._log(dispatch)
        return dispatch

    def _log(self, dispatch: _Dispatch) -> None:
        """A process that gets data of the wrong size is aborted, and leaves only this log."""
        log, program = self.observer._calls, dispatch.program
        if (kind := log.kinds.get((program, dispatch.site))) is None:
            sites = [dispatch.place]
            kind = log.describe(
                program.name, "", program.members, program.size, -1, sites, program.inputs
            )
            log.kinds[program, dispatch.site] = kind
        log.add_returned(kind, dispatch.seq)

    def _check_that_runs_are_seen(self) -> None:
        """What we have replaced may still be there, and no longer be what JAX calls."""
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge and not self.runs:
            backends = list(getattr(bridge, "_backends", {}).values())
            compiled = sum(len(backend.live_executables()) for backend in backends)
            if compiled >= _PROOF and _functions_called() >= _PROOF:
                raise LookupError("programs have been called, and none was seen to run")
        # Programs that have no fast path would be seen to run more than once.
        if self.runs == self.programs_run >= _PROOF and not self.has_seen_a_fast_path:
            raise LookupError("only the first run of each program is seen")

    def progress(self) -> tuple[object, bool]:
        if not self.observer.is_blind:
            with self.observer.relying(LOSS, blinds=True):
                self._check_that_runs_are_seen()
        unfinished = self._unfinished(self.latest.copy())
        return (dict(self.counts), len(unfinished)), any(not e.has_failed for e in unfinished)

    def _unfinished(self, dispatches: deque[_Dispatch]) -> list[_Dispatch]:
        """Programs run in order, so one whose outputs are gone is judged by those around it."""
        found: list[_Dispatch] = []
        for each in dispatches:
            is_ready = each.is_ready()
            if is_ready or (each.has_failed and each is not dispatches[-1]):
                found = []
            elif is_ready is False or found:
                found.append(each)
        return found

    def operations(self, dump: bool) -> list[dict[str, Any]]:
        dispatches = self.latest.copy()
        unfinished = self._unfinished(dispatches)
        latest = {each.program.members: each.seq for each in dispatches}
        found = [
            {"name": "", "members": members, "seq": count}
            for members, count in list(self.counts.items())
            if members not in latest
        ]
        for each in dispatches:
            program, state = each.program, "pending" if each in unfinished else "done"
            place = {"members": program.members, "seq": each.seq, "site": each.place}
            data = {"size": program.size, "inputs": program.inputs}
            found.append({"name": program.name, "state": state, **place, **data})
        return [each | {"group": "", "queued": True, "computes": True} for each in found]
