"""accelerator=tpu. Chips are found on the PCI bus; the cloud's metadata server is never asked."""

import contextlib
import glob
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.hookspecs import (
    Accelerator,
    Config,
    Device,
    Inventory,
    LaunchError,
    Provider,
    Resource,
    Slot,
    hookimpl,
    join_endpoint,
    option,
)

PCI = Path("/sys/bus/pci/devices")
DEV = Path("/dev")
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
    "0x007c": "tpu8t",
    "0x0083": "tpu8i",
}
_ON_GKE = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5p": "tpu-v5p-slice",
    "v5e": "tpu-v5-lite-podslice",
    "v6e": "tpu-v6e-slice",
}
_SLICE_VARIABLES = (
    "TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_PROCESS_BOUNDS",
)  # fmt: skip
_SLICE_PORT = 8476  # what libtpu and torch_xla expect of the other hosts

Shape = tuple[int, ...]
# How a host's chips are wired, where a generation departs from the usual.
_USUAL: dict[int, Shape] = {1: (1, 1, 1), 2: (2, 1, 1), 4: (2, 2, 1), 8: (4, 2, 1)}
_UNUSUAL: dict[str, dict[int, Shape]] = {
    "v4": {8: (2, 2, 2)},
    "v5p": {2: (1, 2, 1)},
    "v6e": {8: (2, 4, 1)},
    "tpu7x": {8: (2, 2, 2)},
    "tpu8t": {2: (1, 2, 1)},
    "tpu8i": {4: (4, 1, 1)},
}


@dataclass(frozen=True)
class Options:
    generation: Literal["v2", "v3", "v4", "v5p", "v5e", "v6e", "tpu7x", "tpu8t", "tpu8i"] | None = (
        option(None, "TPU: found from the chips; v5e is assumed when planning without any.")
    )
    slices: int = option(1, "TPU: how many slices the nodes make up, in node-rank order.")
    host_bounds: str | None = option(
        None, "TPU: a multi-host slice's shape in hosts, like `2,2,1`; else `$TPU_HOST_BOUNDS`."
    )
    shape: str | None = option(
        None, "TPU: a slice's shape in chips for GKE, like `4x4`; by default the most compact."
    )


def _text(shape: Shape) -> str:
    return ",".join(map(str, shape))


def _shape(text: str) -> Shape:
    """On tpu7x, torch_xla writes a fourth number, for the cores of a chip."""
    parts = text.replace(" ", "").split(",")
    if len(parts) not in (3, 4) or not all(part.isdecimal() and int(part) for part in parts):
        raise LaunchError(f"the TPU bounds {text!r} are not three numbers. Write them like 2,2,1.")
    return tuple(map(int, parts[:3]))


def _compact_slice(generation: str, chips: int) -> str | None:
    """The shape that Google's tables give for a power of two."""
    if chips.bit_count() != 1:
        return None
    sides = [1, 1] if generation in ("v2", "v3", "v5e", "v6e") else [1, 1, 1]
    for step in range(chips.bit_length() - 1):
        sides[step % len(sides)] *= 2
    return "2x2x1" if sides == [2, 2, 1] else "x".join(map(str, sorted(sides)))


def bounds(generation: str, chips: int, each: int) -> tuple[Shape, Shape]:
    """The grid of processes, and of chips in each, for `chips` of one host."""
    if chips not in _USUAL:
        raise LaunchError(
            f"libtpu cannot join {chips} chips of a host. Make topology.processes_per_node x "
            "topology.devices_per_process 1, 2, 4 or 8."
        )
    host = _UNUSUAL.get(generation, {}).get(chips, _USUAL[chips])
    blocks = {1: (1, 1, 1), chips: host}
    if chips == 4:
        blocks[2] = (2, 1, 1) if host[1] == 1 else (1, 2, 1)
    if chips == 8:
        blocks[4] = (2, 2, 1)
    if each not in blocks:
        splits = ", ".join(f"{chips // size} x {size}" for size in sorted(blocks))
        raise LaunchError(
            f"{chips} {generation} chips cannot be split {each} to a process. These splits work "
            f"(topology.processes_per_node x topology.devices_per_process): {splits}."
        )
    return tuple(a // b for a, b in zip(host, blocks[each], strict=True)), blocks[each]


class Tpu(Accelerator):
    name = "tpu"
    summary = "Cloud TPU chips, for JAX and for torch_xla through PJRT."
    unit = "TPU chip"
    options = Options

    def discover(self, config: Config, environ: Mapping[str, str]) -> Inventory:
        given = self.settings(config).generation
        chips: dict[str, str] = {}
        found = None
        for entry in sorted(PCI.glob("*")):
            with contextlib.suppress(OSError):
                if (entry / "vendor").read_text().strip() != _GOOGLE:
                    continue
                generation = _GENERATIONS.get((entry / "device").read_text().strip())
                vfio = DEV / "vfio" / (entry / "iommu_group").resolve().name
                if generation or (given and vfio.exists()):  # newer than the ids that we know
                    found = found or generation
                    file = vfio if vfio.exists() else DEV / f"accel{len(chips)}"
                    chips.setdefault(entry.name.rpartition(".")[0], str(file))  # cores share a slot
        if not chips:
            return Inventory(missing="there is no TPU on the PCI bus")
        return self._inventory(list(chips.values()), given or found, environ)

    def imagine(self, config: Config, environ: Mapping[str, str], count: int) -> Inventory:
        return self._inventory([""] * count, self.settings(config).generation or "v5e", environ)

    def _inventory(
        self, files: list[str], generation: object, environ: Mapping[str, str]
    ) -> Inventory:
        chips = {str(index): Device(str(index), file) for index, file in enumerate(files)}
        facts = {name: environ[name] for name in _SLICE_VARIABLES if environ.get(name)}
        facts |= {"generation": str(generation), "chips": str(len(files))}
        variable = next(
            (v for v in ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES") if v in environ), ""
        )
        wanted = environ[variable].replace(" ", "").split(",") if variable else chips
        devices = tuple(chips[each] for each in dict.fromkeys(wanted) if each in chips)
        return Inventory(devices, facts, f"{variable} is {environ[variable]!r}" if variable else "")

    def check_free(self, devices: tuple[Device, ...]) -> None:
        chips = {device.name: device.id for device in devices}
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            try:
                chip, pid = chips[os.readlink(link)], link.split("/")[2]
                words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            except (KeyError, OSError):
                continue
            raise LaunchError(
                f"TPU chip {chip} is held by process {pid} ({' '.join(words[:3]).strip()}). "
                "End it, or leave that chip out with TPU_VISIBLE_CHIPS."
            )

    def confine(self, ids: Sequence[str]) -> dict[str, str]:
        return {"TPU_VISIBLE_CHIPS": ",".join(ids)}

    def why_skip_tests(self, config: Config) -> str | None:
        generation = self.settings(config).generation
        generation = generation or self.discover(config, os.environ).facts.get("generation")
        if generation in ("v4", "v5e") and config.topology.processes_per_node != 1:
            return f"JAX does not test several processes on one {generation} Cloud TPU VM"
        return None

    def cautions(self, config: Config) -> Iterator[str]:
        if reason := self.why_skip_tests(config):
            yield f"{reason}. If they fail to start, give one process all the chips"
        topology = config.topology
        is_split = (
            topology.max_nodes > self.settings(config).slices and topology.processes_per_node != 1
        )
        is_placed = config.backend.name != "local" or topology.node_rank is not None
        if is_split and not is_placed and "TPU_WORKER_ID" not in os.environ:
            yield (
                "the hosts of this TPU slice are numbered in their order of arrival. Set "
                "topology.node_rank or TPU_WORKER_ID to each host's worker id"
            )

    def resource(self, config: Config) -> Resource:
        settings, topology = self.settings(config), config.topology
        labels, generation = {}, settings.generation
        each = config.accelerator.count
        if not each and isinstance(topology.processes_per_node, int):
            each = topology.processes_per_node * topology.devices_per_process
        chips = (each or 0) * topology.max_nodes // (settings.slices or 1)
        if generation:
            labels["cloud.google.com/gke-tpu-accelerator"] = _ON_GKE.get(generation, generation)
        if shape := settings.shape or (generation and _compact_slice(generation, chips)):
            labels["cloud.google.com/gke-tpu-topology"] = shape
        lacking = (
            ""
            if len(labels) == 2
            else (
                "GKE finds TPUs by their kind and shape. Set accelerator.generation, and "
                "accelerator.shape unless the number of chips is a power of two."
            )
        )
        # On GKE a slice is a node pool. One Job can be kept in one pool, but not shared out
        # among several, and a pool has no machine beyond those of its slice.
        refusal = ""
        if settings.slices > 1:
            refusal = (
                "backend=kubernetes cannot keep the pods of several TPU slices apart. Set "
                "accelerator.slices=1, or have a JobSet make the pods and run launch in them."
            )
        elif topology.spares:
            refusal = (
                "a TPU slice on Kubernetes has no machine for a spare. Set topology.spares=0; "
                "Kubernetes replaces a lost pod without one."
            )
        return Resource(
            kubernetes="google.com/tpu",
            node_labels=labels,
            lacking=lacking,
            pool_label="cloud.google.com/gke-nodepool",
            not_on_kubernetes=refusal,
        )

    def ports(self, config: Config, processes: int) -> int:
        return 2 * processes  # libtpu's, then megascale's

    def env(self, slot: Slot) -> dict[str, str]:
        slices = self.settings(slot.config).slices
        if not slices or len(slot.nodes) % slices:
            raise LaunchError(
                f"{len(slot.nodes)} nodes do not make {slices} equal slices. Change "
                "accelerator.slices or topology.nodes."
            )
        hosts = len(slot.nodes) // slices
        env = slot.defaults({"PJRT_DEVICE": "TPU"}) | self._topology(slot, hosts)
        if slices > 1:
            first, count = slot.nodes[0], slot.node.processes
            port = first.ports[self.name][first.processes]
            env |= {
                "MEGASCALE_COORDINATOR_ADDRESS": join_endpoint(first.address, port),
                "MEGASCALE_NUM_SLICES": str(slices),
                "MEGASCALE_SLICE_ID": str(slot.node_rank // hosts),
                "MEGASCALE_PORT": str(slot.node.ports[self.name][count + slot.local_rank]),
            }
        return env

    def _topology(self, slot: Slot, hosts: int) -> dict[str, str]:
        node, each = slot.node, len(slot.devices)
        facts, count = node.facts, node.processes
        if count * each > len(node.devices):
            raise LaunchError("TPU chips cannot be shared. Lower topology.processes_per_node.")
        names = [name for name in facts.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]
        given = self.settings(slot.config).host_bounds or facts.get("TPU_HOST_BOUNDS")
        grid = _shape(given) if given else None
        preset = _shape(facts.get("TPU_PROCESS_BOUNDS", "1,1,1"))
        hosts_in_slice = max(hosts, len(names), math.prod(grid or ()))
        alone = hosts_in_slice == 1 and math.prod(preset) <= count
        if not alone and count == 1 and each == int(facts["chips"]):
            return {}  # one process with the whole host is what libtpu assumes, and it knows more
        processes, block = bounds(facts["generation"], count * each, each)
        task, ports = slot.local_rank, node.ports[self.name][:count]
        addresses = [f"localhost:{port}" for port in ports]
        if not alone:
            first = slot.node_rank // hosts * hosts
            peers = sorted(
                slot.nodes[first : first + hosts],
                key=lambda n: int(n.facts.get("TPU_WORKER_ID", 0)),
            )
            names = names or [peer.address for peer in peers]
            if not grid or len(names) != math.prod(grid) or count * each != int(facts["chips"]):
                raise LaunchError(
                    "this host is part of a multi-host TPU slice, whose topology a single host's "
                    "bounds would break. Run one process with all its chips, or use all the chips "
                    "of all its hosts and give the slice's shape in accelerator.host_bounds."
                )
            if facts.get("TPU_CHIPS_PER_HOST_BOUNDS"):
                host = _shape(facts["TPU_CHIPS_PER_HOST_BOUNDS"])
                processes = tuple(a // b for a, b in zip(host, block, strict=True))
            processes = tuple(a * b for a, b in zip(grid, processes, strict=True))
            task += count * int(facts.get("TPU_WORKER_ID", peers.index(node)))
            ports = tuple(range(_SLICE_PORT, _SLICE_PORT + count))
            addresses = [join_endpoint(name, port) for name in names for port in ports]
        return {
            "CLOUD_TPU_TASK_ID": str(task),
            "TPU_VISIBLE_CHIPS": ",".join(device.id for device in slot.devices),
            "TPU_PROCESS_BOUNDS": _text(processes),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(block),
            "TPU_PROCESS_ADDRESSES": ",".join(addresses),
            "TPU_PROCESS_PORT": str(ports[slot.local_rank]),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }


@hookimpl
def launch_providers() -> list[Provider]:
    return [Tpu()]
