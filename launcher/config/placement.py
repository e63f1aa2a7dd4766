"""Decide on which nodes each replica of each role runs. This is pure."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import LaunchError
from launcher.model.schema import Config, Role


@dataclass
class _Node:
    devices: int = 0
    processes: int = 0
    reserved_for: str = ""
    keys: dict[str, Any] = field(default_factory=dict)
    """The `node_keys` of the roles that are on it."""


class _NoRoom(Exception):
    """For the role that is its argument."""


def placed(config: Config, has_its_nodes: bool) -> Config:
    """With each role's `nodes`, and with a topology that describes a node which could be any of
    the job's. Unless it `has_its_nodes`, the job gets the fewest on which the roles fit."""
    roles, capacity = config.roles, config.accelerator.count
    _check_that_each_fits(roles, capacity)
    fewest = config.topology.max_nodes
    most = sum(role.replicas * role.topology.max_nodes for role in roles.values())
    for count in range(fewest, max(fewest, most) + 1):
        nodes = [_Node() for _ in range(count)]
        try:
            roles = _place_all(config.roles, nodes, capacity)
            break
        except _NoRoom as no_room:
            if has_its_nodes or count >= most:
                raise _too_few(str(no_room), count, config) from None
    topology = dataclasses.replace(
        config.topology,
        nodes=str(len(nodes)),
        processes_per_node=max(node.processes for node in nodes),
        devices_per_process=1,
    )
    return dataclasses.replace(config, topology=topology, roles=roles)


def _check_that_each_fits(roles: Mapping[str, Role], capacity: int | None) -> None:
    for name, role in roles.items():
        if capacity is not None and role.devices_per_node > capacity:
            raise LaunchError(
                f"the role {name} needs {role.devices_per_node} devices on a node, and "
                f"accelerator.count is {capacity}. Give it fewer processes and more nodes."
            )


def _too_few(role: str, count: int, config: Config) -> LaunchError:
    capacity = config.accelerator.count
    nodes = "1 node" if count == 1 else f"{count} nodes"
    size = "" if capacity is None else f" of {capacity} devices"
    fix = ", or ask for fewer devices. A role that needs none can have `accelerator: cpu`."
    if any(each.node_keys for each in config.roles.values()):
        fix = ". Roles with different `backend` keys cannot share one."
    return LaunchError(
        f"there is no room for the role {role} on {nodes}{size}. Give the job more nodes{fix}"
    )


def _place_all(
    roles: Mapping[str, Role], nodes: list[_Node], capacity: int | None
) -> dict[str, Role]:
    """The most demanding go first. A role that sits beside another follows that one at once."""
    done: dict[str, Role] = {}

    def place(name: str, given: tuple[int, ...]) -> None:
        role = roles[name]
        if given:
            role = dataclasses.replace(role, node_keys=nodes[given[0]].keys)
        share = _fair_share(role, roles, len(nodes))
        chosen = tuple(
            _take(name, role, nodes, capacity, given, share) for _ in range(role.replicas)
        )
        topology = dataclasses.replace(role.topology, nodes=str(len(chosen[0])))
        done[name] = dataclasses.replace(role, nodes=chosen, topology=topology)
        used = tuple(dict.fromkeys(index for replica in chosen for index in replica))
        for other in roles:
            target, _, which = (roles[other].beside or "").partition(".")
            if target == name:
                place(other, {"every": used, "last": used[-1:]}.get(which, used[:1]))

    def demands(name: str) -> tuple[bool, int, int]:
        role = roles[name]
        is_apart = role.own_nodes or bool(role.node_keys)
        return is_apart, role.devices_per_node, role.topology.max_nodes

    for name in sorted(roles, key=demands, reverse=True):
        if not roles[name].beside:
            place(name, ())
    return {name: done[name] for name in roles}


def _fair_share(role: Role, roles: Mapping[str, Role], count: int) -> int:
    """Over how many of the job's nodes the roles with the same `node_keys` may spread."""
    placed = [each for each in roles.values() if not each.beside]
    alike = [each for each in placed if each.node_keys == role.node_keys]
    wanted = sum(each.replicas * each.topology.max_nodes for each in alike)
    in_all = sum(each.replicas * each.topology.max_nodes for each in placed)
    for_the_others = sum(each.topology.max_nodes for each in placed if each not in alike)
    return min(count * wanted // in_all, count - for_the_others)


def _take(
    name: str,
    role: Role,
    nodes: list[_Node],
    capacity: int | None,
    given: tuple[int, ...],
    share: int,
) -> tuple[int, ...]:
    """The nodes for one replica: those that are `given`, or else the emptiest."""

    def has_room(node: _Node) -> bool:
        return capacity is None or node.devices + role.devices_per_node <= capacity

    def is_open(node: _Node) -> bool:
        if node.processes and node.keys != role.node_keys:
            return False
        if node.reserved_for:
            return node.reserved_for == name
        return not (role.own_nodes and node.processes)

    has_its_share = sum(node.keys == role.node_keys for node in nodes) >= share

    def is_its_own(node: _Node) -> bool:
        return bool(node.reserved_for or (node.keys and has_its_share))

    free = [index for index, node in enumerate(nodes) if has_room(node) and is_open(node)]
    # A role with nodes of its own fills one before it takes another from the other roles.
    free.sort(key=lambda n: (not is_its_own(nodes[n]), nodes[n].devices, nodes[n].processes))
    chosen = given or tuple(sorted(free[: role.topology.max_nodes]))
    is_enough = bool(given) or len(chosen) == role.topology.max_nodes
    if not is_enough or not all(has_room(nodes[index]) for index in chosen):
        raise _NoRoom(name)
    for index in chosen:
        nodes[index].devices += role.devices_per_node
        nodes[index].processes += role.processes_per_node
        nodes[index].keys = role.node_keys
        if role.own_nodes:
            nodes[index].reserved_for = name
    return chosen
