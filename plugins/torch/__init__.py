"""framework=torch"""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from launcher.hookspecs import (
    Config,
    Finding,
    Framework,
    Provider,
    RankEvidence,
    Slot,
    hookimpl,
    option,
)

TESTED = ((2, 13), (2, 13))
"""The versions whose TCPStore client has been run against our server."""


@dataclass(frozen=True)
class Options:
    version: str | None = option(None, "torch: its version in `job.python`; found when unset.")


def _installed_version(python: str) -> str | None:
    for found in Path(python).parent.parent.glob("lib*/python3*/*-packages/torch-*.dist-info"):
        return found.name.removeprefix("torch-").removesuffix(".dist-info")
    return None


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
        r"timed out in monitoredBarrier|Dist(Store|Network)Error: .*([Tt]imeout|timed out)"
    )
    peer_errors = (
        r"Connection closed by peer \[|gloo/transport/.*(by peer|Broken pipe|Read error|"
        r"Socket closed|unexpectedly closed|pair closure)|Gloo connectFullMesh failed|"
        r"DistNetworkError: .*(Failed to (recv|send)|reset by peer|Broken pipe|closed)"
    )

    def _version(self, config: Config) -> tuple[int, ...] | None:
        match = re.match(r"(\d+)\.(\d+)", self.settings(config).version or "")
        return tuple(map(int, match.groups())) if match else None

    def detect(self, modules: frozenset[str]) -> bool:
        return True  # even behind a shell script: it does nothing until torch is imported

    def adapt(self, config: Config) -> Config:
        version = self.settings(config).version or _installed_version(config.job.python or "")
        extra = config.framework.extra | {"version": version}
        config = dataclasses.replace(
            config, framework=dataclasses.replace(config.framework, extra=extra)
        )
        known = self._version(config)
        if config.store.name == "tcp" and known and not TESTED[0] <= known <= TESTED[1]:
            return dataclasses.replace(
                config, store=dataclasses.replace(config.store, name="native")
            )
        return config

    def env(self, slot: Slot) -> dict[str, str]:
        recorder = slot.config.flight_recorder
        size, base = recorder.size if recorder.enabled else 0, f"{slot.dump_dir}/rank_"
        names = ("TORCH_FR_BUFFER_SIZE", "TORCH_FR_DUMP_TEMP_FILE")
        older = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        variables: dict[str, object] = {
            "GLOO_SOCKET_IFNAME": slot.node.interface or None,
            "TP_SOCKET_IFNAME": slot.node.interface or None,
            "LAUNCH_COLLECTIVE_TIMEOUT": slot.config.timeouts.barrier,
        }
        old_torch = (self._version(slot.config) or TESTED[0]) < (2, 8)
        for new, old, value in zip(names, older, (size, base), strict=True):
            if old not in slot.inherited:
                variables |= {
                    new: value,
                    old: value if old_torch else None,
                }  # new torch warns of it
        return slot.defaults(variables)

    def read_dump(self, path: Path) -> RankEvidence | None:
        from .dumps import read

        return read(path)

    def examine(self, config: Config) -> Iterator[Finding]:
        version = _installed_version(config.job.python or "")
        if version is None:
            yield Finding(f"torch is not installed for {config.job.python}")
        elif self.adapt(config).store.name == "native":
            yield Finding(f"torch {version} (untested with our store, so it hosts its own)")
        else:
            yield Finding(f"torch {version}")


@hookimpl
def launch_providers() -> list[Provider]:
    return [Torch()]
