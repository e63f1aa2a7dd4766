"""Runs inside ranks: gives preloaded modules the process group that they would have captured.

`torch._dynamo` imports modules whose functions have `group.WORLD` as a default argument. Imported
after `init_process_group`, they keep that group alive until the process ends. Without them it is
freed with the last model, under the GIL, which one of gloo's threads may be waiting for.
"""

from __future__ import annotations

import sys
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# By module: the class that has such functions, if any, and the name of their parameter.
CAPTURING = {
    "torch.distributed.nn.functional": (None, "group"),
    "torch.distributed.fsdp.sharded_grad_scaler": ("ShardedGradScaler", "process_group"),
}


def capture_default_group(module: Any) -> None:
    world = sys.modules["torch.distributed"].group.WORLD
    owner, parameter = CAPTURING[module.__name__]
    for function in vars(getattr(module, owner) if owner else module).values():
        if type(function) is FunctionType and function.__module__ == module.__name__:
            defaults, code = function.__defaults__ or (), function.__code__
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            if parameter in names:
                function.__defaults__ = tuple(
                    world if name == parameter else value for name, value in zip(names, defaults)
                )
