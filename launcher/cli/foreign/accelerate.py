"""What `accelerate launch` would start, given its flags and its config file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.cli.foreign import accelerate_file, accelerate_variables
from launcher.cli.foreign.translation import HIGHEST_PORT, Devices, Translation, whole_number
from launcher.errors import LaunchError
from launcher.model import values

_DEFAULT_PORT = 29500
_OF_A_WORLD = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE",
)  # fmt: skip


def translate(
    given: Mapping[str, str],
    shared: Mapping[str, str],
    environ: Mapping[str, str],
    command: list[str],
) -> Translation:
    if "cpu" in given and "multi_gpu" in given:
        raise LaunchError("--cpu and --multi_gpu exclude each other. Drop one.")
    path = _config_file(given, environ)
    if path is None:
        return _translated(_without_a_file(given, environ), shared, environ)
    settings = accelerate_file.read(path) | dict(given)
    try:
        return _translated(settings, shared, environ)
    except LaunchError as error:  # the user may not know that the default file is read
        raise LaunchError(f"with Accelerate's config {path}, {error}") from None


def _config_file(given: Mapping[str, str], environ: Mapping[str, str]) -> Path | None:
    if "config_file" in given:
        return Path(os.path.expanduser(given["config_file"]))
    default = accelerate_file.default_path(environ)
    return default if os.path.isfile(default) and "cpu" not in given else None


def _without_a_file(given: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
    """Accelerate then goes by the devices that it finds."""
    devices = 0 if "cpu" in given else Devices.here(environ).count
    settings: dict[str, Any] = {"num_processes": max(devices, 1), **given}
    has_several = whole_number(settings["num_processes"], "--num_processes") > 1
    if "multi_gpu" in given and not has_several:
        raise LaunchError("--multi_gpu needs at least 2 processes. Give --num_processes.")
    kind = "MULTI_GPU" if has_several and devices > 1 else "NO"
    return settings | {"distributed_type": kind, "use_cpu": "cpu" in given}


def _translated(
    settings: dict[str, Any], shared: Mapping[str, str], environ: Mapping[str, str]
) -> Translation:
    if settings["distributed_type"] == "NO":
        settings.setdefault("num_processes", 1)
    if settings.get("num_processes", -1) == -1:
        raise LaunchError("the number of processes is not set. Give --num_processes.")
    settings["num_processes"] = whole_number(settings["num_processes"], "num_processes")
    settings["num_machines"] = whole_number(settings.get("num_machines", 1), "num_machines")
    if "multi_gpu" in settings:  # which outranks the kind of job that the file describes
        settings |= {"distributed_type": "MULTI_GPU", "parallelism_config": {}}

    if "cpu" in settings or settings["distributed_type"] in ("NO", "MULTI_CPU"):
        found = _one_process(settings, shared, environ)
    else:
        flags = {**shared, **_shape(settings)}
        variables = accelerate_variables.for_ranks(settings, environ)
        found = Translation(flags, variables=variables, is_torchruns_command=True)
    found.variables |= _visible_devices(settings, environ)
    return found


def _one_process(
    settings: dict[str, Any], shared: Mapping[str, str], environ: Mapping[str, str]
) -> Translation:
    processes, machines = settings["num_processes"], settings["num_machines"]
    is_on_cpu = "cpu" in settings or settings.get("use_cpu")
    if processes > 1 or machines > 1:
        if is_on_cpu or settings["distributed_type"] == "MULTI_CPU":
            raise LaunchError(
                "Accelerate starts only one process on CPUs, whatever num_processes says. For "
                "more, write --nproc-per-node N job.env.ACCELERATE_USE_CPU=true in place of "
                "Accelerate's flags."
            )
        raise LaunchError(
            f"Accelerate would start one process here, though num_processes is {processes} and "
            f"num_machines is {machines}: it starts more only with several GPUs, or a "
            "distributed_type that asks for them. Add --multi_gpu to start them all."
        )
    # With these variables, the library would take the process for a rank, and wrap its model.
    wrapper = ["env", *(f"-u{name}" for name in _OF_A_WORLD if name not in environ)]
    keys: dict[str, Any] = {"job.wrapper": wrapper}
    if is_on_cpu:
        keys["accelerator"] = "cpu"
    return Translation(dict(shared), keys, accelerate_variables.for_one_process(settings, environ))


def _shape(settings: dict[str, Any]) -> dict[str, str]:
    """As torchrun's flags. Accelerate counts the processes of all machines, and torchrun of one."""
    processes, machines = settings["num_processes"], settings["num_machines"]
    if processes % machines:
        raise LaunchError(
            f"num_processes counts the ranks of all machines, and {processes} cannot be shared "
            f"evenly by {machines}. Give a multiple of num_machines."
        )
    flags = {"nnodes": str(machines), "nproc-per-node": str(processes // machines)}
    port = settings.get("main_process_port")
    if port is not None:
        port = whole_number(port, "main_process_port", 0, HIGHEST_PORT)
    if machines == 1:
        return flags | {"master-port": str(port)} if port else flags

    by = settings.get("deepspeed_multinode_launcher") or "pdsh"
    if settings["distributed_type"] == "DEEPSPEED" and by != "standard":
        raise LaunchError(
            f"launch does not take deepspeed_multinode_launcher {by}. Set it to standard, and run "
            "launch on each machine or add backend=ssh backend.hostfile=FILE."
        )
    rank = whole_number(settings.get("machine_rank", 0), "machine_rank", 0, machines - 1)
    if not settings.get("main_process_ip"):
        if rank:
            raise LaunchError("the first machine's address is not set. Give --main_process_ip.")
        return flags  # for a backend that starts all the machines, and knows their addresses
    if port == 0:
        raise LaunchError("several machines cannot meet on port 0. Give --main_process_port.")
    host = str(settings["main_process_ip"]).strip("[]")
    endpoint = values.join_endpoint(host, port or _DEFAULT_PORT)
    return flags | {"rdzv-endpoint": endpoint, "node-rank": str(rank)}


def _visible_devices(settings: dict[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    if settings.get("gpu_ids") in (None, "all"):
        return {}
    text = str(settings["gpu_ids"])
    if not re.fullmatch(r"[\w/-]+(, ?[\w/-]+)*", text):
        raise LaunchError(f"gpu_ids cannot be {text[:80]!r}. Write all, or a list like 0,1.")
    ids = text.split(",")
    is_multi_gpu = settings["distributed_type"] in accelerate_file.ON_DEVICES
    if is_multi_gpu and settings["num_machines"] == 1 and len(ids) < 2:
        raise LaunchError(f"gpu_ids is {text}, and a multi-GPU job needs at least two. Add one.")
    return Devices.here(environ).showing_only(ids)
