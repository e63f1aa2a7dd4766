"""What CUDA and ROCm share. AMD's RCCL has NCCL's interface, and torch drives both as `nccl`."""

import math
from dataclasses import dataclass
from typing import Literal

from launcher.hookspecs import Accelerator, Slot, option

_ERROR_HANDLING = {"off": 0, "abort": 1, "clean_up": 2, "exit": 3}


@dataclass(frozen=True)
class Options:
    nccl_errors: Literal["off", "abort", "clean_up", "exit"] | None = option(
        None,
        "CUDA, ROCm: `TORCH_NCCL_ASYNC_ERROR_HANDLING` 0 to 3; by default inherited, or `abort`.",
    )


class NcclGpus(Accelerator):
    unit = "GPU"
    device_type = "cuda"
    options = Options
    timeout_errors = r"Watchdog caught collective operation timeout|Received a dump signal"
    peer_errors = r"ncclRemoteError|NCCL communicator was aborted|remote process exited"

    def device_variables(self, slot: Slot) -> dict[str, str]:
        """The vendor's variables that say which GPUs a rank sees."""
        raise NotImplementedError

    def env(self, slot: Slot) -> dict[str, str]:
        config, recorder = slot.config, slot.config.flight_recorder
        env = self.device_variables(slot)
        # NCCL would listen on the network all the same. Another role may be on another node.
        if config.topology.max_nodes == 1 and (not slot.gang or slot.node.interface == "lo"):
            env |= slot.defaults({"NCCL_SOCKET_IFNAME": "lo"})
        if handling := self.settings(config).nccl_errors:
            env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = str(_ERROR_HANDLING[handling])
        pipe = f"{slot.dump_dir}/nccl_" if recorder.pipe else None
        # A watchdog that does not dump on a timeout looks at its pipe only every eight minutes.
        dumping = recorder.enabled and (recorder.dump_on_timeout or recorder.pipe)
        watchdog = {
            "TORCH_NCCL_DUMP_ON_TIMEOUT": int(dumping),
            "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": pipe,
            "TORCH_NCCL_ENABLE_TIMING": 1 if recorder.timing else None,
            "TORCH_NCCL_ENABLE_MONITORING": 1 if recorder.heartbeat or pipe else None,
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": recorder.heartbeat
            and math.ceil(recorder.heartbeat),
        }
        return env | slot.defaults(watchdog)
