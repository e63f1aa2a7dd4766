"""Runs inside ranks: job.check_training, the only part of ours that reads a tensor's values.

It makes no collective. Each rank sends a few numbers, and diagnosis/findings compares them.
"""

from __future__ import annotations

import functools
import sys
import weakref

from . import check_values as values
from .check_passes import Passes
from .check_weights import Weights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from launcher.hookspecs import Observer

    from .pace import Pacer

LOSS = "job.check_training has stopped"
_NO_INPUTS = "job.check_training does not see a model's inputs, so same_data cannot be found"
_PASSES_BETWEEN_READINGS = 8
_COMPARED_EVERY = ((64, 8), (1024, 32), (sys.maxsize, 256))
"""Up to which backward pass, and how often."""


class Checks:
    def __init__(self, observer: Observer, pacer: Pacer) -> None:
        self.observer, self.pacer, self.groups = observer, pacer, pacer.groups
        self.passes, self.weights = Passes(), Weights(observer, self.groups)
        self.is_over = False
        self.has_trouble = False
        self.has_dropout = False
        """In a model under DDP."""
        self.hooked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def attach(self) -> None:
        on_import = self.observer.on_import
        on_import("torch.nn.modules.module", self._watch_modules, LOSS)
        on_import("torch.optim.optimizer", self._watch_optimizers, LOSS)
        on_import("torch.autograd", self._watch_backward, LOSS)
        on_import("torch.utils.data.dataloader", self._watch_loaders)
        on_import("torch.nn.parallel.distributed", self._watch_ddp, _NO_INPUTS)
        fsdp = "torch.distributed.fsdp"
        on_import(
            f"{fsdp}.fully_sharded_data_parallel", self._watch_fsdp, _NO_INPUTS, is_optional=True
        )
        on_import(
            f"{fsdp}._fully_shard._fsdp_state", self._watch_fsdp2, _NO_INPUTS, is_optional=True
        )
        self.observer.before_ending.append(self._guarded(self._finish))

    def _guarded(self, check: Callable[..., None]) -> Callable[..., None]:
        """It does nothing where tensors must not be touched, and it never raises."""
        torch = sys.modules["torch"]

        def guarded(*arguments: Any) -> None:
            if torch.compiler.is_compiling():  # first, as the rest would be traced
                return
            if self.is_over or self.pacer.probe.graphs.capture:
                return
            try:
                if values.is_eager():
                    check(*arguments)
            except Exception as error:
                self.is_over = True
                self.observer.lose(LOSS, error)

        return guarded

    def _before(self, owner: Any, name: str, check: Callable[..., None]) -> None:
        """Have `check` called with the arguments of that function, as a tuple and a dict."""
        original, guarded = getattr(owner, name), self._guarded(check)

        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            guarded(args, kwargs)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise

        setattr(owner, name, checked)

    # Where we hear of the program.

    def _watch_modules(self, torch_module: Any) -> None:
        note = self._guarded(lambda module, name, part: self.weights.note_module(module))
        torch_module.register_module_module_registration_hook(note)
        torch_module.register_module_parameter_registration_hook(note)

    def _watch_optimizers(self, module: Any) -> None:
        before = self._guarded(lambda optimizer, *_: self.weights.before_step(optimizer))
        module.register_optimizer_step_pre_hook(before)
        module.register_optimizer_step_post_hook(self._guarded(self._after_step))

    def _watch_backward(self, autograd: Any) -> None:
        self._before(autograd, "_engine_run_backward", self._before_backward)

    def _watch_loaders(self, module: Any) -> None:
        fetch, note = module._BaseDataLoaderIter.__next__, self._guarded(self.passes.note_loaded)

        @functools.wraps(fetch)
        def fetch_and_note(self: Any) -> Any:
            batch = fetch(self)
            if not module.get_worker_info():
                note(batch)
            return batch

        module._BaseDataLoaderIter.__next__ = fetch_and_note

    def _watch_ddp(self, module: Any) -> None:
        def before(args: tuple[Any, ...], kwargs: Any) -> None:
            wrapper = args[0]
            self.weights.in_use[id(wrapper)] = wrapper
            if self._is_training():
                members = self.groups.get(wrapper.process_group).members
                self._note_inputs((args[1:], kwargs), members)
                self._get_to_know(wrapper)

        self._before(module.DistributedDataParallel, "_pre_forward", before)

    def _watch_fsdp(self, module: Any) -> None:
        def before(args: tuple[Any, ...], kwargs: Any) -> None:
            if self._is_training():
                self._note_inputs(
                    (args[1:], kwargs), self.groups.get(args[0].process_group).members
                )

        self._before(module.FullyShardedDataParallel, "forward", before)

    def _watch_fsdp2(self, module: Any) -> None:
        def before(args: tuple[Any, ...], kwargs: Any) -> None:
            if not self._is_training():
                return
            state, members = args[0], self.passes.members
            if not members:  # the outermost module may have no parameters of its own
                several = getattr(state, "_fsdp_param_groups", None)
                groups = [state._fsdp_param_group] if several is None else several
                for group in filter(None, groups[:1]):
                    members = self.observer.members(group.mesh_info.mesh.mesh.flatten().tolist())
            self._note_inputs(args[2:], members)

        self._before(module.FSDPState, "_root_pre_forward", before)

    def _is_training(self) -> bool:
        """In a forward pass that a backward pass may follow, and that is no part of one."""
        torch = sys.modules["torch"]
        return bool(torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0)

    def _note_inputs(self, arguments: Any, members: str) -> None:
        self.passes.members = self.passes.members or members
        self.passes.note_inputs(arguments)

    def _get_to_know(self, wrapper: Any) -> None:
        """Its first parameter's gradient is watched, since a NaN flows back to that."""
        if id(wrapper) in self.hooked:
            return
        self.hooked[id(wrapper)] = wrapper
        dropout = sys.modules["torch.nn.modules.dropout"]._DropoutNd
        self.has_dropout |= any(isinstance(m, dropout) and m.p > 0 for m in wrapper.modules())
        first = next((each for each in wrapper.module.parameters() if each.requires_grad), None)
        if first is not None and not values.is_distributed(first):
            hooks = sys.modules["torch.utils.hooks"]
            first.register_hook(hooks.unserializable_hook(self._guarded(self.passes.note_gradient)))

    # What is read, and when.

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_nested = sys.modules["torch"]._C._current_graph_task_id() >= 0
        if is_nested or not kwargs.get("accumulate_grad", True):
            return
        if len(self.passes.unread) >= _PASSES_BETWEEN_READINGS:
            self._read_passes()
        step, location = (self.pacer.optimizer_steps or 0) + 1, self.observer.call_site()
        self.passes.begin_backward(args[0], step, location)
        number = self.passes.count
        every = next(every for up_to, every in _COMPARED_EVERY if number <= up_to)
        if number % every == 0 and (replicas := self.weights.replicas(number, step)):
            self._send(replicas=[each | {"step": step, "location": location} for each in replicas])

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if damage := self.weights.after_step(optimizer, self.pacer.optimizer_steps or 0):
            self._read_passes()
            self._send(damage=damage)
            self.is_over = True  # nothing else means anything from here on

    def _finish(self, may_wait: bool) -> None:
        if not may_wait and (not self.passes.unread or values.would_wait(self.passes.scalars())):
            return
        self._read_passes()
        if not (may_wait or self.has_trouble):
            return
        for optimizer in list(self.weights.optimizers):
            if damage := self.weights.damage(optimizer, self.pacer.optimizer_steps or 0):
                self._send(damage=damage)

    def _read_passes(self) -> None:
        batches, troubles = self.passes.read()
        if troubles:
            self.has_trouble = True
            self._send(troubles=troubles)
        if batches and self.passes.members:
            used = [group for group, count in self.groups.counts().items() if count]
            needs_equal_losses = len(used) > 1 or not self.has_dropout
            feeding = {"members": self.passes.members, "needs_equal_losses": needs_equal_losses}
            self._send(feeding=feeding | {"batches": batches})

    def _send(self, **fields: Any) -> None:
        self.observer._link.send("tensors", **fields)
