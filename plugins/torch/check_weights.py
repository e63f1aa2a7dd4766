"""Runs inside ranks, for job.check_training: the weights, their names, and who shares them."""

from __future__ import annotations

import math
import re
import sys
import weakref

from . import check_values as values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from launcher.hookspecs import Observer

    from .groups import Groups

    Named = list[tuple[str, Any]]

_STEPS_BETWEEN_READINGS = 8
_MOST_SUMS = 128
_MOST_NAMES = 8
_WRAPPERS = r"(^|\.)(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.)"


def _plain(name: str) -> str:
    return re.sub(_WRAPPERS, "", name).lstrip(".")


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class _Trained:
    """What is known of one optimizer's parameters, each by its id."""

    def __init__(self) -> None:
        self.steps = self.was_finite_at = 0
        self.names: dict[int, str] = {}
        self.never_finite: set[int] = set()
        """Such as a table of transitions, in which minus infinity forbids one."""


class Weights:
    def __init__(self, observer: Observer, groups: Groups) -> None:
        self.observer, self.groups = observer, groups
        self.modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Any, _Trained] = weakref.WeakKeyDictionary()
        self.in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The DDP wrappers that have been called since replicas were last compared."""

    def note_module(self, module: Any) -> None:
        self.modules[id(module)] = module

    def _names(self) -> dict[int, str]:
        """Each parameter's name in the outermost module that has it."""
        modules = list(self.modules.values())
        inner = {id(child) for module in modules for child in module._modules.values()}
        outermost = (module for module in modules if id(module) not in inner)
        return {id(p): _plain(name) for each in outermost for name, p in each.named_parameters()}

    # Whether they are finite.

    def before_step(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers:
            trained = self.optimizers[optimizer] = _Trained()
            trained.names = self._names()
            trained.never_finite = set(map(id, _not_finite(_parameters(optimizer))))

    def after_step(self, optimizer: Any, step: int) -> dict[str, Any] | None:
        """The fields of a Damage, if there is one."""
        if (trained := self.optimizers.get(optimizer)) is None:
            return None
        trained.steps += 1
        return None if trained.steps % _STEPS_BETWEEN_READINGS else self.damage(optimizer, step)

    def damage(self, optimizer: Any, step: int) -> dict[str, Any] | None:
        trained = self.optimizers[optimizer]
        parameters = [
            each for each in _parameters(optimizer) if id(each) not in trained.never_finite
        ]
        if damaged := _not_finite(parameters):
            names = [trained.names.get(id(each)) or _described(each) for each in damaged]
            return {
                "step": step,
                "was_finite_at": trained.was_finite_at,
                "names": names[:_MOST_NAMES],
            }
        trained.was_finite_at = step
        return None

    # Whether they are equal.

    def replicas(self, number: int, step: int) -> list[dict[str, Any]]:
        """The fields of Replicas, before the backward pass with that number."""
        found: list[dict[str, Any]] = []
        counts = self.groups.counts()
        for wrapper in self._wrappers():
            group, ignored = self.groups.get(wrapper.process_group), wrapper.parameters_to_ignore
            named = [
                (_plain(name), parameter)
                for name, parameter in wrapper.module.named_parameters()
                if parameter.requires_grad and name not in ignored
            ]
            # Under `join()`, ranks come to one number of passes at different times.
            moment = number, counts.get(group, 0), len(found)
            replica = {"members": group.members, "moment": moment, "sums": _sums(named)}
            found.append(replica | {"is_bypassed": id(wrapper) not in self.in_use})
        self.in_use.clear()
        for members, named in self._replicated().items():
            found.append({"members": members, "moment": (number, step), "sums": _sums(named)})
        return found

    def _wrappers(self) -> Iterator[Any]:
        kind = sys.modules["torch"].nn.parallel.DistributedDataParallel
        for module in list(self.modules.values()):
            if isinstance(module, kind) and hasattr(module, "reducer"):
                hooks = (str(getattr(hook, "__module__", "")) for hook, _ in module._comm_hooks)
                lets_them_drift = any("localSGD" in name for name in hooks)
                if not lets_them_drift and self.groups.exists(module.process_group):
                    yield module

    def _replicated(self) -> dict[str, Named]:
        """The DTensors that are trained, by the ranks that hold the same part of each."""
        found: dict[str, Named] = {}
        members: dict[object, str] = {}
        for optimizer, trained in list(self.optimizers.items()):
            for parameter in filter(values.is_distributed, _parameters(optimizer)):
                mesh, placements = parameter.device_mesh, parameter.placements
                key = id(mesh), tuple(each.is_replicate() for each in placements)
                if key not in members:
                    ranks = _holders(mesh, key[1])
                    members[key] = self.observer.members(ranks) if len(ranks) > 1 else ""
                if members[key]:
                    name = trained.names.get(id(parameter)) or _described(parameter)
                    found.setdefault(members[key], []).append((name, parameter))
        return found


def _holders(mesh: Any, is_replicated: tuple[bool, ...]) -> list[int]:
    """The ranks that differ from ours only along the dimensions that replicate."""
    if (place := mesh.get_coordinate()) is None:
        return []
    index = tuple(slice(None) if is_replicated[axis] else at for axis, at in enumerate(place))
    return sorted(mesh.mesh[index].flatten().tolist())


def _described(parameter: Any) -> str:
    return f"a parameter of shape {list(parameter.shape)}"


def _not_finite(parameters: list[Any]) -> list[Any]:
    pairs = [(each, values.readable(each)) for each in parameters]
    pairs = [(each, tensor) for each, tensor in pairs if tensor is not None]
    totals = values.numbers([values.total(tensor) for _, tensor in pairs])
    suspects = (pair for pair, total in zip(pairs, totals, strict=True) if not math.isfinite(total))
    # The sum of finite values can overflow.
    return [each for each, tensor in suspects if not tensor.isfinite().all()]


def _sums(named: Named) -> dict[str, list[float]]:
    """In a large model, several parameters share an entry, under the name of the first."""
    tensors = [(name, t) for name, each in named if (t := values.readable(each)) is not None]
    scalars = [measure(tensor) for _, tensor in tensors for measure in (values.total, values.norm)]
    numbers, size = values.numbers(scalars), math.ceil(len(tensors) / _MOST_SUMS) or 1
    found = {}
    for first in range(0, len(tensors), size):
        own = numbers[2 * first : 2 * (first + size)]
        if all(map(math.isfinite, own)):
            name = tensors[first][0] + (" or the next" if size > 1 else "")
            found[name] = [sum(own[::2]), math.hypot(*own[1::2])]
    return found
