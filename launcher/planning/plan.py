"""The pure function from a job and a layout to a plan."""

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Mapping

from launcher import command
from launcher.errors import LaunchError
from launcher.hookspecs import Provider
from launcher.model import gangs
from launcher.model.gangs import role_and_replica
from launcher.model.job import Job
from launcher.model.plan import Device, Layout, Node, Plan, RankPlan, Slot
from launcher.model.values import MAX_WORLD_SIZE, fill, fill_words
from launcher.planning import boot
from launcher.registry import Registry

_OF_A_WORLD = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|"
    r"LAUNCH_(TORCH_)?STORE"
)
"""The variables that tell a program which group to join."""


def build_plan(
    job: Job,
    layout: Layout,
    registry: Registry,
    environ: Mapping[str, str],
    only_node: int | None = None,
) -> Plan:
    config = job.config
    world_size = sum(node.processes for node in layout.nodes)
    if world_size > MAX_WORLD_SIZE:
        raise LaunchError(f"{world_size:,} ranks is past the limit of {MAX_WORLD_SIZE:,}.")
    words = command.assemble(config.job)
    is_a_plain_server = job.role is not None and job.role.is_a_plain_server
    probe = job.role.ready.command if job.role else []
    unset = tuple(name for name, value in config.job.env.items() if value is None)
    users = {name: value for name, value in config.job.env.items() if value is not None}
    unset += tuple(k for k in registry.hidden_variables(environ) if k not in config.job.env)
    inherited = {name: value for name, value in environ.items() if name not in unset}
    if is_a_plain_server:
        unset += tuple(k for k in environ if _OF_A_WORLD.fullmatch(k) and k not in users)
    python = command.as_python(words, config.job.python, job.shebang)
    ranks, first, ready_command = [], 0, tuple[str, ...]()
    for node_rank, node in enumerate(layout.nodes):
        providers = registry.in_ranks(config, node.accelerator, job.frameworks)
        confined = {}
        if node.has_more_of:
            confined = registry.accelerator(node.has_more_of).confine([d.id for d in node.devices])
        for local_rank in range(node.processes if only_node in (None, node_rank) else 0):
            own = _devices(job, node, local_rank, registry)
            names = {
                "rank": first + local_rank,
                "local_rank": local_rank,
                "node_rank": node_rank,
                "world_size": world_size,
                "attempt": layout.attempt,
                "run_dir": job.files_dir or job.run_dir,
                "run_id": layout.run_id,
                "replica": role_and_replica(layout.gang)[1],
                **layout.addresses,
            }
            given = {name: fill(value, names) for name, value in users.items()} | confined
            slot = Slot(
                config=config,
                run_id=layout.run_id,
                run_dir=job.files_dir or job.run_dir,
                record_dir=job.run_dir,
                attempt=layout.attempt,
                nodes=layout.nodes,
                store_host=layout.store_host,
                store_port=layout.store_port,
                inherited=inherited | given if given else inherited,
                world_size=world_size,
                rank=first + local_rank,
                local_rank=local_rank,
                node_rank=node_rank,
                devices=own,
                gang=layout.gang,
                device_type=registry.accelerator(node.accelerator).device_type,
            )
            env = _rank_env(slot, providers, given, registry, unbuffered="-u" in words[1:2])
            env["LAUNCH_STORE"] = registry.store(config.store.name).url(slot)
            if is_a_plain_server:
                env = {k: v for k, v in env.items() if k in given or not _OF_A_WORLD.fullmatch(k)}
            ready_command = ready_command or fill_words(probe, names)
            near = {cpu for device in own for cpu in device.cpus}
            ranks.append(
                RankPlan(
                    rank=slot.rank,
                    local_rank=local_rank,
                    node=node_rank,
                    devices=tuple(int(d.id) if d.id.isdecimal() else d.id for d in own),
                    command=fill_words((*config.job.wrapper, *words), names),
                    env={name: value for name, value in env.items() if name not in unset},
                    cpus=tuple(sorted(near)) if config.accelerator.bind_cpus else (),
                )
            )
        first += node.processes
    return Plan(
        world_size=world_size,
        ranks=tuple(ranks),
        run_id=layout.run_id,
        attempt=layout.attempt,
        hosts=tuple(node.host for node in layout.nodes),
        backend=config.backend.name,
        accelerator=layout.nodes[0].accelerator,
        frameworks=job.frameworks,
        store=config.store.name,
        cwd=config.job.cwd,
        python=python.python if python else None,
        cold_because=command.why_cold(config.job, job.shebang),
        unset=unset,
        gang=layout.gang,
        ready_command=ready_command,
        ports={
            name.removeprefix("port:"): int(number)
            for name, number in layout.addresses.items()
            if name.startswith("port:") and "." not in name
        },
    )


def ports_needed(job: Job, node: Node, registry: Registry) -> dict[str, int]:
    """How many a node needs for each key of `Node.ports`."""
    if not job.roles:
        providers = registry.in_ranks(job.config, node.accelerator, job.frameworks)
        return {each.name: each.ports(job.config, node.processes) for each in providers}
    found: dict[str, int] = {}
    for gang in gangs.gangs_of(job.config):
        role = job.config.roles[gang.role]
        accelerator = node.accelerator if role.devices_per_node else "cpu"
        share = dataclasses.replace(
            node, accelerator=accelerator, processes=role.processes_per_node
        )
        needed = ports_needed(job.of_role(gang.role), share, registry)
        needed |= {gangs.STORE: 1, gangs.NAMED: len(role.ports)}
        found |= {gangs.ports_key(gang.name, owner): count for owner, count in needed.items()}
    return found


def _devices(job: Job, node: Node, local_rank: int, registry: Registry) -> tuple[Device, ...]:
    if registry.accelerator(node.accelerator).shared:
        return ()
    each = job.config.topology.devices_per_process
    # The index wraps only under accelerator.shortage=share.
    return tuple(node.devices[(local_rank * each + i) % len(node.devices)] for i in range(each))


def _rank_env(
    slot: Slot,
    providers: list[Provider],
    given: dict[str, str],
    registry: Registry,
    unbuffered: bool,
) -> dict[str, str]:
    role, replica = role_and_replica(slot.gang)
    numbers = {
        "RANK": slot.rank,
        "LOCAL_RANK": slot.local_rank,
        "WORLD_SIZE": slot.world_size,
        "LOCAL_WORLD_SIZE": slot.node.processes,
        "GROUP_RANK": slot.node_rank,
        "GROUP_WORLD_SIZE": len(slot.nodes),
        "ROLE_RANK": slot.rank,
        "ROLE_WORLD_SIZE": slot.world_size,
        "ROLE_NAME": role or "default",
        "MASTER_ADDR": slot.store_host,
        "MASTER_PORT": slot.store_port,
        "TORCHELASTIC_RESTART_COUNT": slot.attempt,
        "TORCHELASTIC_MAX_RESTARTS": slot.config.restart.max,
        "TORCHELASTIC_RUN_ID": slot.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": f"{slot.log_dir}/error.json",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": slot.inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        "LAUNCH_RUN_DIR": slot.run_dir,
        "LAUNCH_RUN_ID": slot.run_id,
        "LAUNCH_ATTEMPT": slot.attempt,
        "LAUNCH_RANK_DIR": slot.rank_dir,
        "LAUNCH_LOG_DIR": slot.log_dir,
        "LAUNCH_ACCELERATOR": slot.node.accelerator,
    }
    if role:
        numbers |= {"LAUNCH_ROLE": role, "LAUNCH_REPLICA": replica}
    is_observed = slot.config.job.observe
    # Forked ranks share their template's seed. One seed makes cold ones agree with them.
    hash_seed = zlib.crc32(os.fsencode(slot.run_id)) or 1
    env = {name: str(value) for name, value in numbers.items()}
    env |= slot.defaults(
        {
            "OMP_NUM_THREADS": 1 if slot.node.processes > 1 else None,
            "PYTHONHASHSEED": hash_seed if is_observed else None,
            "PYTHONUNBUFFERED": None if unbuffered else 1,
        }
    )
    env |= given
    for provider in providers:  # they see job.env as inherited, and leave it or build on it
        env |= provider.env(slot)
    if is_observed:
        env["LAUNCH_AGENT"] = f"launch-{slot.node.id}"
        files = [p.observer for p in providers] + [p.in_every_rank for p in registry.preloads()]
        env["LAUNCH_OBSERVERS"] = json.dumps([str(file) for file in files if file])
        if slot.config.job.check_training:
            env["LAUNCH_CHECK_TRAINING"] = "1"
        if steps := slot.config.job.stop_after_steps:
            env["LAUNCH_STOP_AFTER_STEPS"] = str(steps)
        env |= boot.variables(slot.inherited.get("PYTHONPATH", ""))
    return env
