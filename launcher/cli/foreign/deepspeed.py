"""What `deepspeed` would start, given its flags."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from launcher.cli.foreign import deepspeed_hosts
from launcher.cli.foreign.deepspeed_hosts import Slots
from launcher.cli.foreign.translation import HIGHEST_PORT, Devices, Translation, whole_number
from launcher.config import yamlfile
from launcher.errors import LaunchError
from launcher.model import values

_DEFAULT_HOSTFILE = "/job/hostfile"
_DEFAULT_PORT = "29500"
_FORWARDED = ("NCCL", "PYTHON", "MLFLOW", "MV2", "UCX")
"""The beginnings of the variables that DeepSpeed takes along to other hosts."""


def translate(
    given: Mapping[str, str],
    shared: Mapping[str, str],
    environ: Mapping[str, str],
    command: list[str],
) -> Translation:
    if not command or command[0].startswith("-"):
        raise LaunchError("DeepSpeed's flags need a script after them, or --module and a module.")
    # To DeepSpeed, these values are the same as leaving the flag out.
    given = {
        name: value
        for name, value in given.items()
        if (name, value)
        not in (("num_nodes", "-1"), ("num_gpus", "-1"), ("include", ""), ("exclude", ""))
    }
    hostfile = given.get("hostfile")
    if hostfile is None and os.path.isfile(_DEFAULT_HOSTFILE):
        hostfile = _DEFAULT_HOSTFILE
    # DeepSpeed numbers all of a machine's devices, including those that a variable hides.
    restrictions = Devices.here(environ).showing_only([])
    devices = Devices.here({k: v for k, v in environ.items() if k not in restrictions})
    if hostfile is None:
        visible = next(filter(None, map(environ.get, restrictions)), "")
        hosts = _chosen(_this_machine(given, devices, visible), given)
    else:
        hosts = _chosen(deepspeed_hosts.read(Path(os.path.expanduser(hostfile))), given)
    slots = _same_on_all(hosts)

    flags = {name: shared[name] for name in ("module", "no-python") if name in shared}
    found = Translation(flags | {"nnodes": str(len(hosts)), "nproc-per-node": str(len(slots))})
    if "master-port" in shared:
        whole_number(shared["master-port"], "--master_port", most=HIGHEST_PORT)
    if "no_ssh" in given:
        found.torchrun |= _started_on_each_host(shared, len(hosts))
    elif len(hosts) > 1 or "force_multi" in given:
        _send_over_ssh(found, hosts, given, shared, environ)
    elif "master-port" in shared:
        found.torchrun["master-port"] = shared["master-port"]
    if given.keys() & {"include", "exclude"}:
        found.variables |= devices.showing_only(slots)
    else:
        found.first_devices = devices.showing_only(slots)
    found.variables |= {"CROSS_SIZE": str(len(hosts)), "LOCAL_SIZE": str(len(slots))}
    found.keys["job.env.CROSS_RANK"] = "${node_rank}"
    if "no_local_rank" not in given:
        found.first_arguments = [f"--local_rank={values.placeholder('local_rank')}"]
    return found


def _this_machine(given: Mapping[str, str], devices: Devices, visible: str) -> Slots:
    if whole_number(given.get("num_nodes", 1), "--num_nodes") > 1:
        raise LaunchError(
            "DeepSpeed's --num_nodes takes hosts from a hostfile. Give --hostfile, or write "
            "topology.nodes=N with a backend such as backend=slurm."
        )
    if visible and not given.keys() & {"num_gpus", "include", "exclude"}:
        if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", visible):
            raise LaunchError(
                f"DeepSpeed picks devices by number, and the visible ones are {visible[:80]}. "
                "Write --nproc-per-node gpu in place of its flags."
            )
        return deepspeed_hosts.named_by("include", f"localhost:{visible}")
    if devices.count or "num_gpus" in given:
        return {"localhost": list(range(devices.count))}
    # With no device here to check them against, the numbers are taken as they are given.
    if "include" in given:
        if slots := deepspeed_hosts.named_by("include", given["include"]).get("localhost"):
            return {"localhost": slots}
    raise LaunchError("this machine has no GPU to count. Give --num_gpus, or a --hostfile.")


def _chosen(hosts: Slots, given: Mapping[str, str]) -> Slots:
    filters = [name for name in ("include", "exclude") if name in given]
    choices = filters + [name for name in ("num_nodes", "num_gpus") if name in given]
    if filters and len(choices) > 1:
        raise LaunchError(f"--{choices[0]} and --{choices[1]} exclude each other. Drop one.")
    if filters:
        return deepspeed_hosts.filtered(hosts, filters[0], given[filters[0]])
    if "num_nodes" in given:
        count = whole_number(given["num_nodes"], "--num_nodes")
        if count > len(hosts):
            raise LaunchError(
                f"--num_nodes is {count}, and the hostfile has {len(hosts)}. Add hosts, or ask "
                "for fewer."
            )
        hosts = dict(list(hosts.items())[:count])
    if "num_gpus" in given:
        count = whole_number(given["num_gpus"], "--num_gpus", most=values.MAX_PROCESSES_PER_NODE)
        hosts = {host: list(range(count)) for host in hosts}
    return hosts


def _same_on_all(hosts: Slots) -> list[int]:
    first, slots = next(iter(hosts.items()))
    for host in hosts:
        if hosts[host] != slots:
            raise LaunchError(
                f"with DeepSpeed's flags, launch needs the same devices on every host, and {first} "
                f"and {host} differ. For hosts of different sizes, write backend=ssh "
                "backend.hostfile=FILE in place of the flags."
            )
    return slots


def _started_on_each_host(shared: Mapping[str, str], nodes: int) -> dict[str, str]:
    if "node-rank" not in shared or (nodes > 1 and "master-addr" not in shared):
        raise LaunchError("--no_ssh needs --node_rank and --master_addr. Give both.")
    whole_number(shared["node-rank"], "--node_rank", 0, nodes - 1)
    return dict(shared)


def _send_over_ssh(
    found: Translation,
    hosts: Slots,
    given: Mapping[str, str],
    shared: Mapping[str, str],
    environ: Mapping[str, str],
) -> None:
    found.keys |= {"backend": "ssh", "backend.hosts": list(hosts)}
    if "ssh_port" in given:
        port = whole_number(given["ssh_port"], "--ssh_port", most=HIGHEST_PORT)
        found.keys["backend.ssh"] = ["ssh", "-p", str(port)]
    if shared.keys() & {"master-addr", "master-port"}:
        first_host = next(iter(hosts)).rpartition("@")[2]
        found.torchrun["master-addr"] = shared.get("master-addr", first_host)
        found.torchrun["master-port"] = shared.get("master-port", _DEFAULT_PORT)
    forwarded = sorted(k for k in environ if k.startswith(_FORWARDED) and k != "PYTHONPATH")
    if forwarded:
        found.keys["job.forward_env"] = forwarded
    # The working directory is named by a dot, because the hosts run a copy of it.
    found.variables["PYTHONPATH"] = ":".join(filter(None, [".", environ.get("PYTHONPATH")]))
    for folder in (os.path.expanduser("~"), "."):
        path = Path(folder, environ.get("DS_ENV_FILE", ".deepspeed_env"))
        if os.path.isfile(path):
            found.variables |= _variables_in(path)


def _variables_in(path: Path) -> dict[str, str]:
    """DeepSpeed hands these lines to a shell, so only those that a shell leaves alone are taken."""
    variables = {}
    for number, line in enumerate(yamlfile.decode(path).split("\n"), 1):
        if not line.strip():
            continue
        match = re.fullmatch(r"\s*(\w+)\s*=([^$`\\\"'\0]*)", line, re.ASCII)
        if not match:
            raise LaunchError(
                f"{path}:{number}: launch takes only NAME=VALUE here, without quotes, `$` or "
                "backslashes. Move this line to backend.setup, which a shell runs."
            )
        variables[match[1]] = match[2].strip()
    return variables
