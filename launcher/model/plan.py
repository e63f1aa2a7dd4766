"""What a plan is made from, and what it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

from launcher.model.light import dataclass
from launcher.model.schema import Config

FORMAT = 1


def attempt_folder(attempt: int, gang: str = "") -> str:
    """Its path in the run directory."""
    return f"attempt_{attempt}/{gang}" if gang else f"attempt_{attempt}"


@dataclass(frozen=True)
class Device:
    id: str
    """As the vendor's `*_VISIBLE_DEVICES` variable takes it."""
    name: str = ""
    cpus: tuple[int, ...] = ()
    """The CPUs near it, if known."""


@dataclass(frozen=True)
class Fault:
    """What a check of a node's devices has found."""

    text: str
    """Follows "because"."""
    is_certain: bool = True
    """If not, the node is left out only if a spare is there to take its place."""


@dataclass(frozen=True)
class Usage:
    busy: float | None = None
    """The share of the time in which the device has lately been running something."""
    memory: int | None = None
    """Bytes in use."""


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...] = ()
    facts: dict[str, str] = field(default_factory=dict)
    """Anything else that `env` needs to know about the node, such as its chips' generation."""
    missing: str = ""
    """Why there are no devices."""


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    accelerator: str
    processes: int
    devices: tuple[Device, ...] = ()
    facts: dict[str, str] = field(default_factory=dict)
    ports: dict[str, tuple[int, ...]] = field(default_factory=dict)
    address: str = "127.0.0.1"
    """By which the other nodes reach it."""
    interface: str = ""
    """The one that has that address."""
    has_more_of: str = ""
    """If this is a gang's share of a node: the accelerator whose other devices it must not see."""


@dataclass(frozen=True)
class Layout:
    """What the coordinator decides for one attempt. Every node plans from the same one."""

    run_id: str
    attempt: int
    nodes: tuple[Node, ...]
    store_host: str
    store_port: int
    store_ports: dict[str, int] = field(default_factory=dict)
    """With roles: that of each gang. The nodes then have no ranks but their gangs'."""
    gang: str = ""
    """Set, like the next two, in a gang's share of such a layout. See model/gangs.py."""
    addresses: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    """The other gangs, by the HOST:PORT of each of their named ports."""

    def ranks_by_node(self) -> Iterator[tuple[Node, range]]:
        first = 0
        for node in self.nodes:
            yield node, range(first, first + node.processes)
            first += node.processes


@dataclass(frozen=True)
class Slot:
    """Everything that a plugin may use to decide one rank's variables."""

    config: Config
    run_id: str
    run_dir: str
    attempt: int
    nodes: tuple[Node, ...]
    store_host: str
    store_port: int
    inherited: Mapping[str, str]
    """The variables that the rank has unless we set them, `job.env` included."""
    world_size: int
    rank: int
    local_rank: int
    node_rank: int
    devices: tuple[Device, ...]
    record_dir: str = ""
    """Where the node keeps the attempts' logs and dumps, if that is not in `run_dir`."""
    gang: str = ""
    """With roles: the role's name, with `.N` added if it has several replicas."""
    device_type: str = ""
    """See `Accelerator.device_type`."""

    @property
    def node(self) -> Node:
        return self.nodes[self.node_rank]

    @property
    def attempt_dir(self) -> str:
        return f"{self.record_dir or self.run_dir}/{attempt_folder(self.attempt, self.gang)}"

    @property
    def rank_dir(self) -> str:
        return f"{self.run_dir}/{attempt_folder(self.attempt, self.gang)}/{self.rank}"

    @property
    def log_dir(self) -> str:
        return f"{self.attempt_dir}/{self.rank}"

    @property
    def dump_dir(self) -> str:
        return f"{self.attempt_dir}/dumps"

    def defaults(self, variables: Mapping[str, object]) -> dict[str, str]:
        """Those of `variables` that the user has not set, and that are not None."""
        return {
            name: str(value)
            for name, value in variables.items()
            if value is not None and name not in self.inherited
        }


@dataclass(frozen=True)
class RankPlan:
    rank: int
    local_rank: int
    node: int
    devices: tuple[int | str, ...]
    command: tuple[str, ...]
    env: dict[str, str]
    cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    world_size: int
    ranks: tuple[RankPlan, ...]
    run_id: str = ""
    attempt: int = 0
    hosts: tuple[str, ...] = ()
    backend: str = ""
    accelerator: str = ""
    frameworks: tuple[str, ...] = ()
    store: str = ""
    cwd: str = ""
    python: str | None = None
    cold_because: str | None = None
    """Why the ranks start cold, or None if they start warm."""
    unset: tuple[str, ...] = ()
    request: str | None = None
    """What the backend would submit."""
    notes: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    """The imports that warm start expects to make. Only `launch plan` looks ahead for these."""
    gang: str = ""
    ports: dict[str, int] = field(default_factory=dict)
    """A gang's named ones."""
    ready_command: tuple[str, ...] = ()
    roles: dict[str, "Plan"] = field(default_factory=dict)
    """That of each gang, by its name. `ranks` then has all of theirs."""

    def to_json(self) -> dict[str, Any]:
        found = {"format": FORMAT, **vars(self), "ranks": [vars(rank) for rank in self.ranks]}
        found["roles"] = {name: plan.to_json() for name, plan in self.roles.items()}
        only_with_roles = ("gang", "ports", "ready_command", "roles")
        return {key: value for key, value in found.items() if value or key not in only_with_roles}
