"""framework=torch"""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from launcher.hookspecs import (
    Abort,
    Config,
    Finding,
    Framework,
    Provider,
    RankEvidence,
    Slot,
    hookimpl,
    option,
)

from . import versions, watchdog

_SHARED_DEVICE = r"Duplicate GPU detected|Multiple Ranks are using the same GPU"
_ONE_DEVICE_EACH = (
    "Several ranks use the same GPU, and NCCL needs one for each. Call "
    'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, put no '
    "tensor on cuda:0 by name, and start no more ranks than the node has GPUs."
)


@dataclass(frozen=True)
class Options:
    version: str | None = option(None, "torch: its version; asked of the ranks' Python when unset.")


class Torch(Framework):
    name = "torch"
    summary = "PyTorch: c10d error log, flight recorder, and who waits for whom."
    options = Options
    observer = Path(__file__).with_name("observer.py")
    late_imports: ClassVar = {
        "torch._dynamo": r"\boptim\b|DistributedDataParallel|Trainer|torch\.compile|fsdp"
    }
    mismatch_errors = (
        r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match|"
        r"Detected mismatch between collectives"
    )
    timeout_errors = (
        r"Timed out waiting \d+ms for (recv|send) operation|wait timeout after \d+ms|"
        r"failed to pass monitoredBarrier|Timed out after \d+ seconds waiting for clients|"
        r"timed out in monitoredBarrier|Dist(Store|Network)Error: .*([Tt]imeout|timed out)|"
        + watchdog.TIMED_OUT
    )
    peer_errors = (
        r"Connection closed by peer \[|gloo/transport/.*(by peer|Broken pipe|Read error|"
        r"Socket closed|unexpectedly closed|pair closure)|Gloo connectFullMesh failed|"
        r"DistNetworkError: .*(Failed to (recv|send)|reset by peer|Broken pipe|closed)|"
        r"is setting up NCCL communicator.*got error"
    )

    hardware_errors = rf"(CUDA|NPU|ACL|NCCL|HCCL)(?s:.){{0,2000}}({watchdog.HARDWARE})"
    error_reasons = rf"(?:{watchdog.LAST_ERROR}|WeightsUnpickler error:\s*)(\S.*)"

    def detect(self, modules: frozenset[str]) -> bool:
        return True  # even behind a shell script: it does nothing until torch is imported

    def adapt(self, config: Config) -> Config:
        version = self.settings(config).version or self.installed_version(config)
        extra = config.framework.extra | {"version": version}
        return dataclasses.replace(
            config, framework=dataclasses.replace(config.framework, extra=extra)
        )

    def cautions(self, config: Config) -> Iterator[str]:
        version, recorder = self.settings(config).version, config.flight_recorder
        if version and not versions.is_tested(version):
            yield versions.untested(version, config.job.observe)
        if version and versions.has_nccl2(version) and config.accelerator.name != "npu":
            for key in ("pipe", "heartbeat"):
                if getattr(recorder, key):
                    yield f"flight_recorder.{key} has no effect on the nccl of torch {version}"

    def ports(self, config: Config, processes: int) -> int:
        """One for torch's own store, should the ranks' torch be unable to use ours."""
        return 1 if config.store.name == "tcp" else 0

    def env(self, slot: Slot) -> dict[str, str]:
        recorder, first = slot.config.flight_recorder, slot.nodes[0]
        variables: dict[str, object] = {
            "GLOO_SOCKET_IFNAME": slot.node.interface or None,
            "TP_SOCKET_IFNAME": slot.node.interface or None,
            "LAUNCH_COLLECTIVE_TIMEOUT": slot.config.timeouts.barrier,
        }
        wanted = recorder.size if recorder.enabled else 0, f"{slot.dump_dir}/rank_"
        # If the version is not known here, the ranks set the old names once they see it.
        is_old = versions.has_old_recorder(self.settings(slot.config).version or "")
        for (new, old), value in zip(versions.RECORDER_VARIABLES.items(), wanted, strict=True):
            if old not in slot.inherited:
                variables |= {new: value, old: value if is_old else None}
        if recorder.pipe and recorder.enabled:  # torch 2.9 makes its pipe only by the old name
            variables["TORCH_NCCL_TRACE_BUFFER_SIZE"] = recorder.size
        env = slot.defaults(variables)
        for port in first.ports.get(self.name, ()):
            env["LAUNCH_TORCH_STORE"] = f"{first.address}:{port}"
        return env

    def read_dump(self, path: Path) -> RankEvidence | None:
        from .dumps import read

        return read(path)

    def read_abort(self, stderr: str) -> Abort | None:
        return watchdog.read_abort(stderr)

    def advise(self, error: str) -> str | None:
        return _ONE_DEVICE_EACH if re.search(_SHARED_DEVICE, error) else None

    def examine(self, config: Config) -> Iterator[Finding]:
        version = self.installed_version(config)
        if version is None:
            yield Finding(f"torch is not installed for {config.job.python}")
        elif versions.is_tested(version):
            yield Finding(f"torch {version}")
        else:
            yield Finding(versions.untested(version, config.job.observe))


@hookimpl
def launch_providers() -> list[Provider]:
    return [Torch()]
