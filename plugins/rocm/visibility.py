"""Which GPUs a process sees. Two layers of ROCm filter them, one after the other.

The runtime, ROCr, keeps those in ROCR_VISIBLE_DEVICES and numbers them from 0. HIP then picks by
those new numbers, with HIP_VISIBLE_DEVICES or else CUDA_VISIBLE_DEVICES. We only ever set HIP's
variables, so a device's id is its number after the first filter.
"""

from collections.abc import Mapping

from .sysfs import Gpu

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def after_rocr(gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """ROCr stops at the first entry that names no GPU, or one that has been named already."""
    if ROCR not in environ:
        return gpus
    kept: list[int] = []
    for entry in environ[ROCR].split(","):
        index = _index(gpus, entry.strip())
        if index is None or index in kept:
            break
        kept.append(index)
    return [gpus[index] for index in kept]


def visible(gpus: list[Gpu], environ: Mapping[str, str]) -> dict[str, Gpu]:
    """By id. HIP stops at the first entry that names no GPU too, but passes over a repeat."""
    gpus = after_rocr(gpus, environ)
    variable = _hips_variable(environ)
    if variable is None:
        return {str(index): gpu for index, gpu in enumerate(gpus)}
    found = {}
    for entry in environ[variable].split(","):
        index = _index(gpus, entry)
        if index is None:
            break
        found[str(index)] = gpus[index]
    return found


def explain(environ: Mapping[str, str]) -> str:
    """Why some GPUs are hidden."""
    names = [name for name in (ROCR, _hips_variable(environ)) if name and name in environ]
    text = " and ".join(f"{name} is {environ[name]!r}" for name in names)
    if len(names) == 2:
        text += "; the second counts from 0 among those that the first leaves, so unset it"
    return text


def _hips_variable(environ: Mapping[str, str]) -> str | None:
    """One that is set but empty hides every GPU from torch, so it counts."""
    return next((name for name in (HIP, CUDA) if name in environ), None)


def _index(gpus: list[Gpu], entry: str) -> int | None:
    """An entry is a number, or a beginning that only one GPU's UUID has."""
    if entry.isdecimal():
        return int(entry) if int(entry) < len(gpus) else None
    if len(entry) <= len("GPU-"):
        return None
    named = [index for index, gpu in enumerate(gpus) if gpu.uuid.startswith(entry.upper())]
    return named[0] if len(named) == 1 else None
