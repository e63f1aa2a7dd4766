"""Runs inside ranks: tells the sampler when a step ends, and when the rank waits for others."""

from __future__ import annotations

import math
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

_ALWAYS_WAITS = (
    "/torch/collectives.py",
    "/torch/works.py",
    "/torch/distributed/distributed_c10d.py",
)
_WAITS_IF_ASLEEP = (
    "/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/", "/torch/futures/",
    "/torch/_ops.py", "/torch/_tensor.py", "/torchinductor_",
)  # fmt: skip
"""These compute, and wait for collectives from C++."""
_SHORTEST_PAUSE = 2.5
_SHARE_FOR_READING = 0.003
"""Of a rank's time. Reading a device's recorder holds the GIL, for longer the more it holds."""
_READINGS_IN_VAIN = 3
_OTHER_WAYS_TO_JOIN = ("horovod", "mpi4py.MPI", "torch_xla", "torchft")
_CALLS_THAT_SET_UP = ("barrier", "broadcast", "scatter", "object", "init", "group")
_MOST_HELD = 1000
"""Steps that wait for the next reading."""


def pause_after(cost: float) -> float:
    """The seconds between readings that each take `cost`. It goes up by doubling, so that ranks
    whose costs differ a little still read at the same moments, and their pauses do not add up."""
    needed = max(cost / _SHARE_FOR_READING, _SHORTEST_PAUSE)
    return _SHORTEST_PAUSE * 2.0 ** math.ceil(math.log2(needed / _SHORTEST_PAUSE))


class Pacer:
    """See `Pacer` in worker/sampler.py."""

    wait_for_an_optimizer: float = 30

    def __init__(self, observer: Observer, probe: Probe) -> None:
        self.observer, self.probe, self.groups = observer, probe, probe.groups
        self.optimizer_steps: int | None = None
        self.runs_ahead = self.is_on_a_device = False
        self.calls_seen = self.calls_of_a_loop = self.last_call = 0
        self.held: list[dict[str, Any]] = []
        self.read_at = 0.0
        """When the recorder is read next, by the wall clock."""
        self.readings_in_vain = 0

    def begin(self) -> None:
        """After `init_process_group`."""
        self.is_on_a_device = self.runs_ahead = self.groups.get(None).is_queued
        self.observer._sampler.pacer = self

    def count_optimizer_steps(self, module: Any) -> None:
        torch = sys.modules["torch"]

        def count_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                return
            self.optimizer_steps = (self.optimizer_steps or 0) + 1
            if self.optimizer_steps == 1:
                self.observer._trains(self)

        def stop_before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and self.optimizer_steps == last:
                if not self.probe.graphs.capture:
                    self.observer._rehearsed()

        module.register_optimizer_step_post_hook(count_step)
        if last := self.observer._last_step():
            module.register_optimizer_step_pre_hook(stop_before_step)

    def steps_are_calls(self) -> bool:
        return not (self.optimizer_steps or self.observer._calls.forwards)

    def is_alone(self) -> bool:
        if self.groups.since or self.observer.is_blind:
            return False
        rpc = sys.modules.get("torch.distributed.rpc")
        has_rpc = rpc and rpc.is_available() and rpc._is_current_rpc_agent_set()
        return not has_rpc and not any(name in sys.modules for name in _OTHER_WAYS_TO_JOIN)

    def steps(self) -> int:
        """Without an optimizer or DDP, each call of torch.distributed has to count as a step."""
        if steps := self.optimizer_steps or self.observer._calls.forwards:
            return steps
        history = self.probe.history
        if history and history[-1][0] != self.last_call:
            self.last_call, call = history[-1]
            self.calls_seen += 1
            self.calls_of_a_loop += not any(word in call.name for word in _CALLS_THAT_SET_UP)
        return self.calls_seen

    def training_steps(self) -> int:
        steps = self.steps()
        return self.calls_of_a_loop if self.steps_are_calls() else steps

    def is_waiting(self, frame: FrameType, is_asleep: Callable[[], bool]) -> bool:
        file = frame.f_code.co_filename
        if self.is_on_a_device:
            return False
        if file.endswith(_ALWAYS_WAITS):
            return True
        return any(part in file for part in _WAITS_IF_ASLEEP) and is_asleep()

    def collectives(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for group, count in self.groups.counts().items():
            # A device's backend may not count sends and receives, and Python cannot count DDP's.
            misses_direct_calls = group.is_queued and group.has_direct_calls
            if misses_direct_calls or (count and not group.has_counter):
                count += self.steps()
            found[group.members] = found.get(group.members, 0) + count
        return found

    def settle(self, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.is_on_a_device:
            return steps
        self.held = [*self.held, *steps][-_MOST_HELD:]
        if time.time() < self.read_at or not self.held:
            return []
        began = time.thread_time()
        entries, held = self.probe.device_entries(), self.held
        self.runs_ahead = not devices.are_timed(entries)
        settled, self.held = devices.settle(held, entries, time.monotonic() - time.time())
        pause = pause_after(time.thread_time() - began)
        self.read_at = (time.time() // pause + 1) * pause
        if entries and len(self.held) < len(held):
            self._say_if_in_vain(settled, entries)
        return settled

    def _say_if_in_vain(self, settled: list[dict[str, Any]], entries: list[Any]) -> None:
        self.readings_in_vain = 0 if settled else self.readings_in_vain + 1
        if self.readings_in_vain == _READINGS_IN_VAIN and (why := devices.why_of_no_use(entries)):
            self.observer.notice(f"stragglers cannot be found, because {why}")
