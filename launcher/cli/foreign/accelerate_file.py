"""Read the file that `accelerate config` writes, with the values that Accelerate finds in it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.cli.foreign import known
from launcher.config import yamlfile
from launcher.errors import LaunchError

ON_DEVICES = (
    "MULTI_GPU", "MULTI_NPU", "MULTI_MLU", "MULTI_SDAA", "MULTI_MUSA", "MULTI_XPU", "MULTI_HPU",
    "MULTI_NEURON",
)  # fmt: skip
_KINDS = ("NO", "MULTI_CPU", "FSDP", "DEEPSPEED", *ON_DEVICES)
_REFUSED_KINDS = {"XLA": known.ON_A_TPU, "TPU": known.ON_A_TPU, "MEGATRON_LM": known.WITH_MEGATRON}
_SECTIONS = {
    "deepspeed_config": "",
    "parallelism_config": "",
    "megatron_lm_config": "",
    "mpirun_config": "",
    "fsdp_config": "fsdp_",
    "fp8_config": "fp8_",
    "dynamo_config": "dynamo_",
}
"""Each with the prefix that its keys may leave out."""
_USED = (
    "compute_environment", "distributed_type", "mixed_precision", "use_cpu", "debug",
    "num_processes", "num_machines", "machine_rank", "gpu_ids", "main_process_ip",
    "main_process_port", "fp16", "dynamo_backend",
)  # fmt: skip
# `accelerate launch` prefers its flags' defaults to the first three. The rest are for TPUs.
_WITHOUT_EFFECT = (
    "rdzv_backend", "same_network", "enable_cpu_affinity", "main_training_function",
    "downcast_bf16", "tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "command_file",
    "commands", "tpu_vm", "tpu_env",
)  # fmt: skip
_ONLY_OUTSIDE_SECTIONS = {
    *_USED,
    *_WITHOUT_EFFECT,
    *_SECTIONS,
    *known.taken(known.ACCELERATE),
    *known.SHARED_WITH_TORCHRUN[known.ACCELERATE],
} - {"dynamo_backend"}


def default_path(environ: Mapping[str, str]) -> Path:
    cache = os.path.join(environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = os.path.expanduser(environ.get("HF_HOME", cache))
    return Path(home, "accelerate", "default_config.yaml")


def read(path: Path) -> dict[str, Any]:
    """The file's settings. Those inside a section are also given by their own full names."""
    settings = _load(path)
    if settings.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        raise LaunchError(f"{path}: compute_environment is not LOCAL_MACHINE. {known.ON_SAGEMAKER}")
    settings["distributed_type"] = _kind(path, settings)
    for key in settings:
        if key not in (*_USED, *_WITHOUT_EFFECT, *_SECTIONS):
            raise LaunchError(
                f"{path}: Accelerate's config has no key {key}. Remove or correct it."
            )

    # Early releases of Accelerate wrote these two keys.
    if settings.pop("fp16", False):
        settings.setdefault("mixed_precision", "fp16")
    if "dynamo_backend" in settings:
        settings["dynamo_config"] = {"dynamo_backend": settings.pop("dynamo_backend")}

    for section, prefix in _SECTIONS.items():
        settings[section] = settings.get(section) or {}
        settings |= _inside(path, section, prefix, settings[section])
    if settings.get("mpirun_hostfile") is not None:
        raise LaunchError(f"{path}: launch does not take mpirun_hostfile. {known.UNDER_MPI}")
    return settings


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".json":
            found = json.loads(yamlfile.decode(path))
        else:
            # Our reader finds the faults. The values must be plain YAML's, as Accelerate's are.
            found = yaml.safe_load(yamlfile.read(path).text)
    except json.JSONDecodeError as error:
        raise LaunchError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        problem = " ".join(str(getattr(error, "problem", error)).split())
        raise LaunchError(f"{path}: a value cannot be read: {problem}.") from None
    if not isinstance(found, dict) or not found:
        raise LaunchError(f"{path} has no settings. `accelerate config` writes such a file.")
    return found


def _kind(path: Path, settings: dict[str, Any]) -> str:
    if "distributed_type" not in settings:
        raise LaunchError(
            f"{path} has no distributed_type, so it is not a config of Accelerate's. A job file "
            "of launch's own is named without --config_file."
        )
    kind = settings["distributed_type"]
    kind = "NO" if kind is False else str(kind)  # YAML reads an unquoted NO as false
    if kind not in _KINDS:
        instead = _REFUSED_KINDS.get(kind, f"Choose from: {', '.join(_KINDS)}.")
        raise LaunchError(f"{path}: launch does not take distributed_type {kind[:80]}. {instead}")
    return kind


def _inside(path: Path, section: str, prefix: str, entries: object) -> dict[str, Any]:
    if not isinstance(entries, dict):
        raise LaunchError(f"{path}: {section} is a section. Put `key: value` lines under it.")
    found = {}
    for key, value in entries.items():
        name = prefix + str(key).removeprefix(prefix)
        if name in _ONLY_OUTSIDE_SECTIONS:
            raise LaunchError(f"{path}: {key} does not belong under {section}. Move it out.")
        found[name] = value
    return found
