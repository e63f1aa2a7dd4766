"""accelerator=rocm: AMD's GPUs, through HIP and RCCL."""

import os
from collections.abc import Iterator, Mapping, Sequence

from launcher.hookspecs import (
    Config,
    Device,
    Fault,
    Finding,
    Inventory,
    Provider,
    Resource,
    Slot,
    Usage,
    hookimpl,
)

from ..nccl import NcclGpus
from . import sysfs, visibility
from .visibility import CUDA, HIP, ROCR


class Rocm(NcclGpus):
    name = "rocm"
    summary = "AMD GPUs, with RCCL's settings."
    hardware_errors = r"hipErrorECCNotCorrectable"

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        if gpus := sysfs.gpus():
            return _inventory(gpus, environ)
        if not sysfs.has_a_driver():
            return Inventory(missing="sysfs shows no amdgpu driver; load it, or use another node")
        return Inventory(
            missing="no AMD GPU may be used through /dev/kfd and /dev/dri; join the group that "
            "owns them, or pass them to the container"
        )

    def imagine(self, config: Config, environ: Mapping[str, str], count: int) -> Inventory:
        entries = ",".join(environ.get(name, "") for name in (ROCR, HIP, CUDA)).upper().split(",")
        uuids = [*dict.fromkeys(each.strip() for each in entries if "GPU-" in each)]
        uuids += [""] * (count - len(uuids))
        return _inventory([sysfs.Gpu(uuid) for uuid in uuids[:count]], environ)

    def confine(self, ids: Sequence[str]) -> dict[str, str]:
        # HIP reads only the first, but some libraries read the second, or want the two to agree.
        return dict.fromkeys((HIP, CUDA), ",".join(ids))

    def device_variables(self, slot: Slot) -> dict[str, str]:
        if slot.config.accelerator.visibility == "own":
            return self.confine([device.id for device in slot.devices])
        return {}

    def resource(self, config: Config) -> Resource:
        return Resource(slurm="gpu", kubernetes="amd.com/gpu")

    def check_health(self, config: Config, devices: tuple[Device, ...]) -> Iterator[Fault]:
        gpus = _by_id(config)
        if lost := sum(device.id not in gpus for device in devices):
            yield Fault(f"{lost} of its {len(devices)} GPUs can no longer be found")

    def usage(self, config: Config, devices: tuple[Device, ...]) -> dict[str, Usage]:
        gpus, found = _by_id(config), {}
        for device in devices:
            if gpu := gpus.get(device.id):
                percent = gpu.number("gpu_busy_percent")
                busy = None if percent is None else percent / 100
                found[device.id] = Usage(busy, gpu.number("mem_info_vram_used"))
        return found

    def examine(self, config: Config) -> Iterator[Finding]:
        if sysfs.has_a_driver() and not (found := self.discover(config, os.environ)).devices:
            fix = "Check that rocminfo lists a GPU."
            yield Finding(f"there is an AMD driver, but no GPU to use: {found.missing}", fix)


def _inventory(gpus: list[sysfs.Gpu], environ: Mapping[str, str]) -> Inventory:
    seen = visibility.visible(gpus, environ)
    devices = tuple(Device(id, gpu.name, gpu.cpus()) for id, gpu in seen.items())
    return Inventory(devices, missing=visibility.explain(environ) if len(seen) < len(gpus) else "")


def _by_id(config: Config) -> dict[str, sysfs.Gpu]:
    """The GPUs of this node that the ranks' runtime has, whichever of them HIP then shows."""
    restriction = config.job.env.get(ROCR, os.environ.get(ROCR))
    return visibility.visible(sysfs.gpus(), {} if restriction is None else {ROCR: restriction})


@hookimpl
def launch_providers() -> list[Provider]:
    return [Rocm()]
