"""The config, as the state machines use it."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass

from launcher.model.ledger import Health
from launcher.model.schema import Config

PROBE_EVERY = 0.3
"""How often a node looks for a coordinator, and a coordinator for a node at store.endpoint."""
WAIT_TO_BE_FOUND = 1.0
"""A node at store.endpoint may be a replacement. It starts no job of its own before the one that
it belongs to has had this long to find it."""


@dataclass(frozen=True)
class Rules:
    config: Config
    run_id: str
    granted: int | None = None
    """How many nodes a scheduler has given the job. No other will come."""
    first_attempt: int = 0
    """A job that was requeued goes on counting."""
    cwd: str = ""
    """File names on the console are shown relative to this."""
    replacements: int = 0
    """How many lost nodes the backend replaces, whatever restart.max is."""
    replaces: str | None = None
    """See `Placement.replaces`."""
    health: Health = Health()
    """As it was when the job was requeued."""
    run_dir: str = ""

    def of_role(self, name: str) -> "Rules":
        """With its timeouts and its policy for restarts, on the whole job's nodes."""
        config = dataclasses.replace(self.config.of_role(name), topology=self.config.topology)
        return dataclasses.replace(self, config=config)

    @functools.cached_property
    def min_nodes(self) -> int:
        return self.config.topology.min_nodes

    @functools.cached_property
    def max_nodes(self) -> int:
        return self.config.topology.max_nodes

    @property
    def all_nodes(self) -> int:
        return self.config.topology.all_nodes

    @property
    def elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @functools.cached_property
    def survives_nodes(self) -> bool:
        """Whether the job can go on after losing a node. Only then does it need a successor."""
        replaceable = self.granted is None and self.config.restart.max + self.replacements > 0
        return self.min_nodes < self.all_nodes or (self.max_nodes > 1 and replaceable)

    @property
    def losses_allowed(self) -> int:
        """How many nodes may be lost or left out, whatever restart.max is."""
        return max(self.replacements, self.config.topology.spares)

    @property
    def heartbeat(self) -> float:
        return self.config.timeouts.heartbeat

    @functools.cached_property
    def tick(self) -> float:
        clocks = [self.heartbeat / 2, self.config.timeouts.job]
        for limits in (self.config.timeouts, *(r.timeouts for r in self.config.roles.values())):
            clocks += [limits.stall, limits.hang, limits.silence]
        return max(0.05, min([1, *(clock / 4 for clock in clocks if clock)]))

    @property
    def cut_off_grace(self) -> float:
        """The time to save for the ranks of a node that has lost its coordinator. It is short,
        because the next attempt has to wait until they have certainly ended."""
        shutdown = self.config.timeouts.shutdown
        return min(shutdown, self.heartbeat / 2) if self.survives_nodes else shutdown

    @property
    def slack(self) -> float:
        """For a timer to fire late, and for KILL to take effect."""
        return 2 * self.tick + 0.5

    @functools.cached_property
    def shared_settings(self) -> dict[str, str]:
        """What all nodes must have in common, because any of them may act on it for everyone."""
        config = self.config
        settings = {"topology.nodes": config.topology.nodes, "store": config.store.name}
        settings["topology.spares"] = str(config.topology.spares)
        settings |= {"run.id": str(config.run.id), "framework": config.framework.name}
        for section in ("restart", "timeouts"):
            for key, value in vars(getattr(config, section)).items():
                if key not in ("init", "settle", "check", "check_timeout"):
                    text = f"{value:g}" if isinstance(value, float) else str(value)
                    settings[f"{section}.{key}"] = text
        shapes = (
            f"{name} {role.nodes} {role.processes_per_node} {role.devices_per_node} {role.ports}"
            for name, role in config.roles.items()
        )
        return settings | {"roles": "; ".join(shapes) or "unset"}

    @functools.cached_property
    def settings_digest(self) -> str:
        return hashlib.sha256(ascii(self.shared_settings).encode()).hexdigest()[:16]
