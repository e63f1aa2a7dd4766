"""Find out what a node has, and how many ranks fit on it."""

import dataclasses
import secrets
import socket
from collections.abc import Collection, Mapping

from launcher.command import environment
from launcher.errors import LaunchError
from launcher.hookspecs import Accelerator
from launcher.model.plan import Inventory, Node
from launcher.model.schema import Config
from launcher.model.values import MAX_PROCESSES_PER_NODE
from launcher.registry import Registry
from launcher.worker import debug


class Shortage(LaunchError):
    """The node lacks the devices that the config asks for."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed


def survey(
    config: Config, registry: Registry, environ: Mapping[str, str], only: Collection[str] = ()
) -> tuple[Node, list[str]]:
    """This machine as a node, and notices for the user. `only` are the ids of some devices."""
    accelerator, inventory = _discover(config, registry, environ)
    devices = tuple(each for each in inventory.devices if not only or each.id in only)
    inventory = dataclasses.replace(inventory, devices=devices[: config.accelerator.count])
    return fit(config, accelerator, inventory, socket.gethostname())


def lacks_devices(config: Config, registry: Registry, environ: Mapping[str, str]) -> bool:
    """Whether `accelerator.count` describes some other machine."""
    count = config.accelerator.count
    return count is not None and len(_discover(config, registry, environ)[1].devices) < count


def imagine(
    config: Config, registry: Registry, environ: Mapping[str, str]
) -> tuple[Node, list[str]]:
    """A node that is not here, with `accelerator.count` devices or as many as the job needs."""
    name, topology = config.accelerator.name, config.topology
    accelerator = registry.accelerator("cpu" if name == "auto" else name)
    count = config.accelerator.count
    if count is None:
        each = topology.processes_per_node
        count = config.devices_for(each if isinstance(each, int) else 1)
    if count > MAX_PROCESSES_PER_NODE * 16:
        raise LaunchError(f"no node has {count:,} devices. Lower accelerator.count.")
    return fit(
        config,
        accelerator,
        accelerator.imagine(config, environment(config.job, environ), count),
        "the planned node",
    )


def _discover(
    config: Config, registry: Registry, environ: Mapping[str, str]
) -> tuple[Accelerator, Inventory]:
    visible = environment(config.job, environ)
    if config.accelerator.name != "auto":
        chosen = registry.accelerator(config.accelerator.name)
        return chosen, chosen.discover(config, visible)
    candidates = map(registry.accelerator, registry.providers["accelerator"])
    for accelerator in sorted(candidates, key=lambda each: each.shared):
        try:
            inventory = accelerator.discover(config, visible)
        except LaunchError:
            raise
        except Exception as error:
            debug.log(f"accelerator={accelerator.name} could not look for devices: {error!r}")
            continue  # a broken plugin breaks only the jobs that name it
        if inventory.devices:
            return accelerator, inventory
    raise LaunchError("no accelerator plugin found a device. Reinstall rank-launcher.")


def _too_few_for_the_roles(
    config: Config, accelerator: Accelerator, inventory: Inventory, host: str
) -> LaunchError:
    shares = [
        f"{name} {f'{role.replicas} x ' * (role.replicas > 1)}{role.devices_per_node}"
        for name, role in config.roles.items()
        if role.devices_per_node
    ]
    why = f" ({inventory.missing})" if inventory.missing else ""
    return LaunchError(
        f"the roles need {config.devices_for(0)} {accelerator.unit}s on a node "
        f"({', '.join(shares)}), and {host} has {len(inventory.devices)}{why}. A role that needs "
        "none can have `accelerator: cpu`. Set accelerator.count to use more nodes."
    )


def fit(
    config: Config, accelerator: Accelerator, inventory: Inventory, host: str
) -> tuple[Node, list[str]]:
    each, wanted = config.topology.devices_per_process, config.topology.processes_per_node
    have, notices = len(inventory.devices), []
    processes = wanted if isinstance(wanted, int) else max(1, have // each)
    needed = config.devices_for(processes)
    if config.roles and not accelerator.shared and needed > have:
        if not have or config.accelerator.shortage == "error":
            raise _too_few_for_the_roles(config, accelerator, inventory, host)
    elif not accelerator.shared and needed > have:
        policy = config.accelerator.shortage
        problem = (
            f"{processes} x {each} = {processes * each} {accelerator.unit}s are needed on each "
            f"node, and {host} has {have}"
        )
        if have < each or policy == "error":
            fix = "Lower topology.processes_per_node, or set accelerator.shortage=shrink."
            why = f" ({inventory.missing})" if inventory.missing else ""
            raise Shortage(f"{problem}{why}. {fix if have else ''}".rstrip(), processes * each)
        if policy == "shrink":
            processes = have // each
            notices.append(f"{problem}; starting {processes} processes instead")
    node = Node(
        id=secrets.token_hex(8),
        host=socket.gethostname(),
        accelerator=accelerator.name,
        processes=processes,
        devices=() if accelerator.shared else inventory.devices,
        facts=inventory.facts,
    )
    return node, notices
