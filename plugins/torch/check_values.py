"""Runs inside ranks, for job.check_training: which tensors can be read, and how.

Only sums and norms are taken. They draw no random number, and leave nothing in autograd's graph.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

_LAZY_DEVICES = ("meta", "xla", "lazy")
_DEEPEST = 4
_MOST_ITEMS = 32


def is_eager() -> bool:
    """False where an operation of ours would be compiled, traced or counted with the program's."""
    torch = sys.modules["torch"]
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def readable(value: Any) -> Any:
    """The plain tensor that this rank holds of it, or None."""
    torch = sys.modules["torch"]
    if is_distributed(value):
        value = value._local_tensor
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_complex():
        return None
    if value.device.type in _LAZY_DEVICES or (value.is_floating_point() and value.itemsize == 1):
        return None
    # A sharded model frees the storage of tensors that keep their shape.
    return value.detach() if value.numel() and value.untyped_storage().nbytes() else None


def is_distributed(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def tensors_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Those that can be read, in a batch or in a call's arguments."""
    if (tensor := readable(value)) is not None:
        yield tensor
        return
    items: Any = ()
    if isinstance(value, list | tuple):
        items = value[:_MOST_ITEMS]
    elif isinstance(value, dict):
        items = list(dict.values(value))[:_MOST_ITEMS]
    elif isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__"):
        items = [getattr(value, "__dict__", None)]  # its own methods could do anything
    if depth < _DEEPEST:
        for item in items:
            yield from tensors_in(item, depth + 1)


def total(tensor: Any) -> Any:
    """It stays on its device, so the host need not wait for it."""
    return tensor.sum(dtype=_wide(tensor))


def norm(tensor: Any) -> Any:
    return sys.modules["torch"].linalg.vector_norm(tensor, dtype=_wide(tensor))


def _wide(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def numbers(scalars: Sequence[Any]) -> list[float]:
    """This waits for each device, once."""
    alike: dict[object, list[int]] = {}
    for index, scalar in enumerate(scalars):
        alike.setdefault((scalar.device, scalar.dtype), []).append(index)
    found = [0.0] * len(scalars)
    for indices in alike.values():
        values = sys.modules["torch"].stack([scalars[index] for index in indices]).tolist()
        for index, value in zip(indices, values, strict=True):
            found[index] = value
    return found


def would_wait(scalars: Sequence[Any]) -> bool:
    """Whether a device has work left before these. It may never finish, if a rank has failed."""
    torch = sys.modules["torch"]
    devices = {each.device for each in scalars if each.device.type != "cpu"}
    return not all(getattr(torch, each.type).current_stream(each).query() for each in devices)
