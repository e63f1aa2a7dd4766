"""What a plan is made from, and what it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

from launcher.model.light import dataclass
from launcher.model.schema import Config

FORMAT = 1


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


@dataclass(frozen=True)
class Layout:
    """What the coordinator decides for one attempt. Every node plans from the same one."""

    run_id: str
    attempt: int
    nodes: tuple[Node, ...]
    store_host: str
    store_port: int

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

    @property
    def node(self) -> Node:
        return self.nodes[self.node_rank]

    @property
    def attempt_dir(self) -> str:
        return f"{self.record_dir or self.run_dir}/attempt_{self.attempt}"

    @property
    def rank_dir(self) -> str:
        return f"{self.run_dir}/attempt_{self.attempt}/{self.rank}"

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

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self), "ranks": [vars(rank) for rank in self.ranks]}
