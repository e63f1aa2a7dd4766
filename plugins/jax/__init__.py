"""framework=jax"""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.hookspecs import (
    Config,
    Finding,
    Framework,
    LaunchError,
    Provider,
    Slot,
    hookimpl,
    join_endpoint,
    option,
)


@dataclass(frozen=True)
class Options:
    xla_dump: bool = option(False, "JAX: each process dumps its XLA programs into its own folder.")
    cpu_collectives: Literal["gloo", "mpi", "megascale"] | None = option(
        None, "JAX: what carries collectives between CPUs; by default inherited, or `gloo`."
    )
    megascale: bool = option(False, "JAX: give each process a megascale port, on one host too.")
    preemption_service: bool = option(
        False, "JAX: let it swallow SIGTERM, for scripts that poll for a preemption sync point."
    )


class Jax(Framework):
    name = "jax"
    summary = "JAX: a bare jax.distributed.initialize() finds the other processes."
    options = Options
    observer = Path(__file__).with_name("observer.py")
    timeout_errors = r"DEADLINE_EXCEEDED: (Barrier|Deadline)|Shutdown barrier .*has failed"
    peer_errors = (
        r"Gloo .* failed|Terminating process because the JAX distributed service|"
        r"stopped sending heartbeats|Connection closed by peer"
    )

    def detect(self, modules: frozenset[str]) -> bool:
        return not modules.isdisjoint({"jax", "flax", "optax", "equinox", "orbax", "haiku"})

    def check(self, config: Config) -> None:
        if config.framework.name == self.name and config.store.name in ("file", "hash", "native"):
            raise LaunchError(
                f"JAX's processes meet at its own coordinator, so store={config.store.name} would "
                "have no effect. Leave store at tcp."
            )

    def cautions(self, config: Config) -> Iterator[str]:
        if not config.job.observe:
            yield (
                "with job.observe=false, jax.distributed.initialize() must be given its arguments: "
                "$JAX_COORDINATOR_ADDRESS, $WORLD_SIZE and $RANK"
            )
        if config.job.check_training:
            yield "job.check_training reads torch's tensors, and none of JAX's arrays"
        is_alone = config.topology.all_nodes == config.topology.processes_per_node == 1
        if config.job.stop_after_steps and is_alone:
            yield "the steps of a single JAX process are not seen, so it is not stopped after them"

    def ports(self, config: Config, processes: int) -> int:
        return 1 + processes if self._has_megascale(config) else 1

    def _has_megascale(self, config: Config) -> bool:
        settings = self.settings(config)
        return bool(settings.megascale or settings.cpu_collectives == "megascale")

    def env(self, slot: Slot) -> dict[str, str]:
        config, first, settings = slot.config, slot.nodes[0], self.settings(slot.config)
        limits, each = config.timeouts, config.topology.devices_per_process
        address = join_endpoint(first.address, first.ports[self.name][0])
        arguments: dict[str, object] = {
            "coordinator_address": address,
            "num_processes": slot.world_size,
            "process_id": slot.rank,
            "initialization_timeout": math.ceil(limits.init),
            "heartbeat_timeout_seconds": math.ceil(limits.heartbeat),
        }
        if limits.barrier:
            arguments["shutdown_timeout_seconds"] = math.ceil(limits.barrier)
        if slot.device_type == "cuda" and "JAX_LOCAL_DEVICE_IDS" not in slot.inherited:
            alone = config.accelerator.visibility == "own" or "MIG-" in slot.devices[0].id
            visible = slot.devices if alone else slot.node.devices
            arguments["local_device_ids"] = [visible.index(device) for device in slot.devices]
        on_cpu = slot.node.accelerator == "cpu"
        described = {
            "arguments": arguments,
            "changed": [
                f"timeouts.{name}"
                for name in ("heartbeat", "barrier")
                if getattr(limits, name) != getattr(type(limits)(), name)
            ],
            "interface": slot.node.interface,
            "swallow_sigterm": settings.preemption_service,
        }
        env = {"LAUNCH_JAX": json.dumps(described)} | slot.defaults(
            {
                "JAX_COORDINATOR_ADDRESS": address,
                "JAX_PLATFORMS": "cpu" if config.accelerator.name == "cpu" else None,
                "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo" if on_cpu else None,
                "JAX_NUM_CPU_DEVICES": each if on_cpu and each > 1 else None,
            }
        )
        if settings.cpu_collectives:
            env["JAX_CPU_COLLECTIVES_IMPLEMENTATION"] = settings.cpu_collectives
        if self._has_megascale(config):  # the first process's port is the coordinator's too
            coordinator = join_endpoint(first.address, first.ports[self.name][1])
            env["MEGASCALE_COORDINATOR_ADDRESS"] = coordinator
            env["MEGASCALE_PORT"] = str(slot.node.ports[self.name][1 + slot.local_rank])
        if settings.xla_dump:
            flag = f"--xla_dump_to={shlex.quote(f'{slot.rank_dir}/xla')}"
            env["XLA_FLAGS"] = f"{slot.inherited.get('XLA_FLAGS', '')} {flag}".strip()
        return env

    def examine(self, config: Config) -> Iterator[Finding]:
        version = self.installed_version(config)
        yield Finding(
            f"jax {version}" if version else f"jax is not installed for {config.job.python}"
        )


@hookimpl
def launch_providers() -> list[Provider]:
    return [Jax()]
