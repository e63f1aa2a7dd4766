"""Runs inside ranks: tells the sampler when a step ends, and when the rank waits for others."""

from __future__ import annotations

import sys
import time

from . import devices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from launcher.hookspecs import Observer

    from .probe import Probe

_ALWAYS_WAITS = ("/torch/collectives.py", "/torch/distributed/distributed_c10d.py")
_WAITS_IF_ASLEEP = (
    "/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/", "/torch/futures/",
    "/torch/_ops.py", "/torch/_tensor.py", "/torchinductor_",
)  # fmt: skip
"""These compute, and wait for collectives from C++."""
_BETWEEN_READINGS = 20
"""Reading a device's recorder holds the GIL for some hundredths of a second."""


class Pacer:
    """See `Pacer` in worker/sampler.py."""

    def __init__(self, observer: Observer, probe: Probe) -> None:
        self.observer, self.probe, self.groups = observer, probe, probe.groups
        self.optimizer_steps: int | None = None
        self.runs_ahead = self.is_on_a_device = False
        self.calls_seen, self.last_call = 0, 0
        self.held: list[dict[str, Any]] = []
        self.read_in = 0.0

    def begin(self) -> None:
        """After `init_process_group`."""
        self.is_on_a_device = self.runs_ahead = self.groups.is_queued(None)
        self.observer._sampler.pacer = self

    def count_optimizer_steps(self, module: Any) -> None:
        """torch keeps this empty method for tools to watch. A hook would change what it runs."""
        torch = sys.modules["torch"]

        def _optimizer_step_code(optimizer: Any) -> None:
            if not torch.compiler.is_compiling():
                self.optimizer_steps = (self.optimizer_steps or 0) + 1

        module.Optimizer._optimizer_step_code = _optimizer_step_code
        code = _optimizer_step_code.__code__
        self.observer.on_import("torch._dynamo.eval_frame", lambda dynamo: dynamo.skip_code(code))

    def steps(self) -> int:
        """Without an optimizer or DDP, each call of torch.distributed has to count as a step."""
        if steps := self.optimizer_steps or self.observer._calls.forwards:
            return steps
        history = self.probe.collectives.history
        if history and history[-1][0] != self.last_call:
            self.calls_seen, self.last_call = self.calls_seen + 1, history[-1][0]
        return self.calls_seen

    def is_waiting(self, frame: FrameType, is_asleep: Callable[[], bool]) -> bool:
        file = frame.f_code.co_filename
        if self.is_on_a_device:
            return False
        if file.endswith(_ALWAYS_WAITS):
            return True
        return any(part in file for part in _WAITS_IF_ASLEEP) and is_asleep()

    def collectives(self) -> dict[str, int]:
        found: dict[str, int] = {}
        known = self.groups.all()
        for name, (count, queued) in self.groups.counts().items():
            if group := known.get(name):
                if queued and group.has_direct_calls:  # which such a backend does not count
                    count += self.steps()
                found[group.members] = found.get(group.members, 0) + count
        return found

    def settle(self, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.is_on_a_device:
            return steps
        self.held += steps
        # All ranks read at the same moment, so that their pauses do not add up.
        period = time.time() // _BETWEEN_READINGS
        if period == self.read_in or not self.held:
            return []
        self.read_in, entries = period, self.probe.device_entries()
        self.runs_ahead = not devices.are_timed(entries)
        settled, self.held = devices.settle(self.held, entries, time.monotonic() - time.time())
        return settled
