"""Takes the place of pynvml: four GPUs, whose state is in `nvml.json` in $NVML_STATE or here."""

import json
import os
from types import SimpleNamespace

NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC = 1, 0


class NVMLError(Exception):
    pass


class NVMLError_NotSupported(NVMLError):
    pass


class NVMLError_NoPermission(NVMLError):
    pass


class NVMLError_GpuIsLost(NVMLError):
    pass


def _state(name, handle):
    path = os.environ.get("NVML_STATE", "nvml.json")
    if not os.path.exists(path):
        return None
    with open(path) as file:
        return json.load(file).get(name, {}).get(handle[4])


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return 4


def nvmlDeviceGetHandleByIndex(index):
    if _state("lost", f"GPU-{index}"):
        raise NVMLError("GPU is lost")
    return f"GPU-{index}abc"


def _fail_if_told(question, handle):
    if error := _state(question, handle):
        raise {"lost": NVMLError_GpuIsLost, "unknown": NVMLError}[error](error)


def nvmlDeviceGetUUID(handle):
    _fail_if_told("uuid", handle)
    return handle


def nvmlDeviceGetName(handle):
    _fail_if_told("name", handle)
    return "H100"


def nvmlDeviceGetCpuAffinity(handle, words):
    return [1 << int(handle[4]) % 2]


def nvmlDeviceGetMigMode(handle):
    return [int(handle[4] == os.environ.get("MIG")), 0]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, slot):
    if slot > 1:
        raise NVMLError()
    return f"MIG-{slot}"


def nvmlDeviceGetTotalEccErrors(handle, errorType, counterType):
    if (count := _state("ecc", handle)) is None:
        raise NVMLError_NotSupported()
    return count


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=80 << 30, used=_state("used", handle) or 500 << 20)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_state("busy", handle) or 0, memory=0)
