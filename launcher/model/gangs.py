"""A job's gangs, and where each one runs. Every node works this out alike from its own config.

A gang is one replica of a role: ranks that share a world and a store, and start and stop together.
A job without roles is one gang, whose name is empty.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from launcher.model.light import dataclass
from launcher.model.plan import Layout, Node
from launcher.model.schema import Config, Program
from launcher.model.values import PLACEHOLDER, join_endpoint

NAME = r"[A-Za-z][\w-]*(?:\.\d+)?"
"""Matches a gang's name."""
STORE, NAMED = "(store)", "(named)"
"""Besides plugins, these have ports for each gang. See `ports_key`."""


@dataclass(frozen=True)
class Gang:
    role: str
    replica: int
    name: str
    """The role's, with `.N` added if that has several replicas."""
    nodes: tuple[int, ...]
    """Their node ranks in the whole job."""


def gangs_of(config: Config) -> tuple[Gang, ...]:
    return tuple(
        Gang(name, replica, f"{name}.{replica}" if role.replicas > 1 else name, nodes)
        for name, role in config.roles.items()
        for replica, nodes in enumerate(role.nodes)
    )


def role_and_replica(gang: str) -> tuple[str, int]:
    role, _, replica = gang.partition(".")
    return role, int(replica or 0)


def ports_key(gang: str, owner: str) -> str:
    """In `Node.ports`. Each node has ports for every gang, since it may take any node's place."""
    return f"{gang}/{owner}"


def store_ports(config: Config, coordinator: Node) -> dict[str, int]:
    names = (gang.name for gang in gangs_of(config))
    return {name: coordinator.ports[ports_key(name, STORE)][0] for name in names}


def references(program: Program, more: Sequence[str] = ()) -> Iterator[str]:
    """The placeholders for ports and addresses that it has, such as `address:reward.http`."""
    values = [*program.command, *program.wrapper, *program.env.values(), *program.args.values()]
    for value in (*values, *more):
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str):
                yield from (name for name in PLACEHOLDER.findall(text) if ":" in name)


def layout_of(config: Config, whole: Layout, gang: Gang, attempt: int) -> Layout:
    """The gang's share of the job's layout, as if it were a job of its own."""
    role, everyone = config.roles[gang.role], gangs_of(config)
    nodes = []
    for index in gang.nodes:
        before = (each for each in everyone[: everyone.index(gang)] if index in each.nodes)
        taken = sum(config.roles[each.role].devices_per_node for each in before)
        node = _share_of(whole.nodes[index], gang, taken, role.devices_per_node)
        nodes.append(dataclasses.replace(node, processes=role.processes_per_node))
    return Layout(
        whole.run_id,
        attempt,
        tuple(nodes),
        whole.store_host,
        whole.store_ports[gang.name],
        gang=gang.name,
        addresses=_addresses(config, whole, gang),
        others={
            join_endpoint(whole.nodes[other.nodes[0]].address, port): other.name
            for other in everyone
            if other != gang
            for port in _named_ports(config, whole, other).values()
        },
    )


def _share_of(node: Node, gang: Gang, first: int, count: int) -> Node:
    prefix = ports_key(gang.name, "")
    ports = {k.removeprefix(prefix): v for k, v in node.ports.items() if k.startswith(prefix)}
    devices = node.devices
    if devices:  # the index wraps only under accelerator.shortage=share
        devices = tuple(devices[(first + each) % len(devices)] for each in range(count))
    return dataclasses.replace(
        node,
        accelerator=node.accelerator if count else "cpu",
        devices=tuple(dict.fromkeys(devices)),
        ports=ports,
        has_more_of=node.accelerator,
    )


def _named_ports(config: Config, whole: Layout, gang: Gang) -> dict[str, int]:
    """They are on its first node."""
    numbers = whole.nodes[gang.nodes[0]].ports.get(ports_key(gang.name, NAMED), ())
    return dict(zip(config.roles[gang.role].ports, numbers, strict=False))


def _addresses(config: Config, whole: Layout, own: Gang) -> dict[str, str]:
    """The value of every placeholder that `references` can find."""
    found = {f"port:{name}": str(port) for name, port in _named_ports(config, whole, own).items()}
    for gang in gangs_of(config):
        host = whole.nodes[gang.nodes[0]].address
        found.setdefault(f"host:{gang.role}", host)
        for name, port in _named_ports(config, whole, gang).items():
            target, address = f"{gang.role}.{name}", join_endpoint(host, port)
            found.setdefault(f"port:{target}", str(port))
            found.setdefault(f"address:{target}", address)
            listed = ",".join(filter(None, [found.get(f"addresses:{target}"), address]))
            found[f"addresses:{target}"] = found[f"each:{target}"] = listed
    return found
