"""accelerator=cuda. NVML lists the GPUs, and needs no CUDA context to do so."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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

from .nccl import NcclGpus

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class _Gpu:
    index: int
    uuid: str
    name: str = ""
    cpus: tuple[int, ...] = ()
    instances: tuple[str, ...] = ()
    handle: Any = None


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def _label(nvml: Any, ask: Callable[[Any], str], handle: Any) -> str:
    """A GPU's UUID or name, or "" if it does not tell. Raises only if the GPU is lost."""
    try:
        return ask(handle)
    except nvml.NVMLError_GpuIsLost:
        raise
    except nvml.NVMLError:
        return ""


def _gpus(nvml: Any) -> Iterator[_Gpu]:
    """NVML also counts GPUs that are lost, or that this job may not use. CUDA numbers the rest."""
    usable = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = _label(nvml, nvml.nvmlDeviceGetUUID, handle)
            usable.append((handle, uuid, _label(nvml, nvml.nvmlDeviceGetName, handle)))
    for index, (handle, uuid, name) in enumerate(usable):
        cpus, instances = [], []
        with contextlib.suppress(nvml.NVMLError):
            words = nvml.nvmlDeviceGetCpuAffinity(handle, math.ceil((os.cpu_count() or 1) / 64))
            cpus = [
                64 * i + bit for i, word in enumerate(words) for bit in range(64) if word >> bit & 1
            ]
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetMigMode(handle)[0] == 1:
                for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                    with contextlib.suppress(nvml.NVMLError):
                        instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                        instances.append(nvml.nvmlDeviceGetUUID(instance))
        yield _Gpu(index, uuid, name, tuple(cpus), tuple(instances), handle)


def _named(gpus: list[_Gpu], entry: str) -> list[_Gpu]:
    return [
        gpu
        for gpu in gpus
        if entry == str(gpu.index)
        or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        or (entry.startswith("MIG-") and entry in gpu.instances)
        or (entry.startswith("MIG-") and gpu.uuid and gpu.uuid in entry)
    ]


def _faults(nvml: Any, gpu: _Gpu) -> Iterator[Fault]:
    unknowable = nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission
    with contextlib.suppress(*unknowable):
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        if errors := nvml.nvmlDeviceGetTotalEccErrors(gpu.handle, *kind):
            yield Fault(
                f"GPU {gpu.index} has had {errors} uncorrected ECC errors since it was last reset "
                "(accelerator.check_health=false ignores them)"
            )
    with contextlib.suppress(*unknowable):
        memory = nvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        # It may be a desktop's, or that of a colleague with whom the GPU is shared on purpose.
        if memory.used > max(memory.total / 10, 1 << 30) and not gpu.instances:
            held = f"{memory.used / 2**30:.1f} of {memory.total / 2**30:.0f} GiB"
            yield Fault(f"other processes hold {held} on GPU {gpu.index}", is_certain=False)


def _visible(gpus: list[_Gpu], restriction: str | None) -> Inventory:
    """As CUDA reads the variable: it stops at the first entry that names no device."""
    devices: list[Device] = []
    entries = [str(gpu.index) for gpu in gpus] if restriction is None else restriction.split(",")
    for entry in map(str.strip, entries):
        named = _named(gpus, entry)
        if len(named) != 1 or any(device.id == entry for device in devices):
            break
        gpu = named[0]
        ids = gpu.instances if gpu.instances and not entry.startswith("MIG-") else (entry,)
        devices += [Device(each, gpu.name, gpu.cpus) for each in ids]
    restricted = restriction is not None and len(devices) < len(gpus)
    return Inventory(tuple(devices), missing=f"{VISIBLE} is {restriction!r}" if restricted else "")


class Cuda(NcclGpus):
    name = "cuda"
    summary = "NVIDIA GPUs and MIG instances, with NCCL's settings."
    # Not CUDA_ERROR_CONTAINED, whose first cause is a program's bad access to a peer's memory.
    hardware_errors = r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|GPU is lost|fallen off the bus"

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        import pynvml

        try:
            with _nvml() as nvml:
                gpus = list(_gpus(nvml))
        except pynvml.NVMLError as error:
            return Inventory(missing=f"no NVIDIA driver answers: {error}")
        return _visible(gpus, environ.get(VISIBLE))

    def imagine(self, config: Config, environ: Mapping[str, str], count: int) -> Inventory:
        restriction = environ.get(VISIBLE)
        if restriction and restriction.startswith(("GPU-", "MIG-")):
            return Inventory(tuple(map(Device, restriction.split(",")[:count])))
        return _visible([_Gpu(index, "") for index in range(count)], restriction)

    def confine(self, ids: Sequence[str]) -> dict[str, str]:
        return {VISIBLE: ",".join(ids)}

    def check_health(self, config: Config, devices: tuple[Device, ...]) -> Iterator[Fault]:
        import pynvml

        try:
            with _nvml() as nvml:
                gpus = list(_gpus(nvml))
                named = [_named(gpus, device.id) for device in devices]
                if lost := sum(not each for each in named):
                    yield Fault(f"{lost} of its {len(devices)} GPUs can no longer be found")
                for gpu in {each[0].index: each[0] for each in named if each}.values():
                    yield from _faults(nvml, gpu)
        except pynvml.NVMLError as error:
            yield Fault(f"its NVIDIA driver says: {error}")

    def usage(self, config: Config, devices: tuple[Device, ...]) -> dict[str, Usage]:
        found = {}
        with _nvml() as nvml:
            gpus = [gpu for gpu in _gpus(nvml) if not gpu.instances]  # those share one figure
            for device in devices:
                for gpu in _named(gpus, device.id):
                    with contextlib.suppress(nvml.NVMLError):
                        busy = nvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu / 100
                        found[device.id] = Usage(
                            busy, nvml.nvmlDeviceGetMemoryInfo(gpu.handle).used
                        )
        return found

    def resource(self, config: Config) -> Resource:
        return Resource(slurm="gpu", kubernetes="nvidia.com/gpu")

    def device_variables(self, slot: Slot) -> dict[str, str]:
        config = slot.config
        own = ",".join(device.id for device in slot.devices)
        env = {}
        if "MIG-" in own:
            # A process can use one MIG instance only, and it is always its device 0.
            env = {VISIBLE: own, "LOCAL_RANK": "0"}
        elif config.accelerator.visibility == "own":
            env = {VISIBLE: own}
        if config.accelerator.bind_cpus and VISIBLE not in slot.inherited:
            env |= slot.defaults({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})  # the order that NVML has
        return env

    def examine(self, config: Config) -> Iterator[Finding]:
        if (
            os.path.exists("/dev/nvidiactl")
            and not (found := self.discover(config, os.environ)).devices
        ):
            fix = f"Check that nvidia-smi works, and that {VISIBLE} names a GPU."
            yield Finding(f"there is an NVIDIA device, but no GPU to use: {found.missing}", fix)


@hookimpl
def launch_providers() -> list[Provider]:
    return [Cuda()]
