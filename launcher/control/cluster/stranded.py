"""A node that has no elected coordinator: how long it keeps trying, and what it says."""

from dataclasses import dataclass

from launcher.control import causes, restarts
from launcher.control.causes import Loss
from launcher.control.cluster.majority import voters
from launcher.control.rules import Rules
from launcher.model.evidence import Cause
from launcher.model.ledger import Ledger, Peer
from launcher.model.plan import Layout

_WORTH_SAYING = 2


@dataclass
class Stranded:
    rules: Rules
    since: float
    coordinator: Peer | None
    """The one that it has lost. None if that was this node, or one that never answered."""
    loss: Loss
    has_spoken: bool = False

    def patience(self, ledger: Ledger) -> float:
        rules, limits = self.rules, self.rules.config.timeouts
        may_restart = restarts.allows_for_a_lost_node(rules, ledger.history)
        longest = limits.init + rules.cut_off_grace
        if ledger.report or (ledger.running and not (rules.elastic or may_restart)):
            return min(longest, 2 * limits.heartbeat)  # only a report is left to wait for
        return longest

    def explanation(self, ledger: Ledger, reached: int, now: float) -> str | None:
        """A line for the console, once. `reached` counts the nodes that are with this one."""
        total = len(voters(ledger))
        if self.has_spoken or now - self.since < _WORTH_SAYING or 2 * reached > total or not total:
            return None
        self.has_spoken = True
        return (
            f"this node reaches only {reached} of the job's {total} nodes. It runs no ranks "
            "without a majority, because the others may be going on, and tries to rejoin for "
            f"{self.patience(ledger):.0f} s."
        )

    def cause(self, host: str, layout: Layout | None) -> Cause:
        """`host` is this node's."""
        if self.rules.survives_nodes:
            advice = (
                "A majority of the job's nodes was out of reach, so this one gave up. If it was "
                "the one that was cut off, the job may be going on without it."
            )
        else:
            advice = (
                "With restart.max or MIN:MAX nodes, another node would have taken over. If that "
                "node is well, it was this one that was cut off."
            )
        if self.coordinator is None:
            summary = f"{host} was cut off from the job's other nodes"
            return Cause("node_lost", (), summary, hosts=(host,), advice=advice)
        loss = self.loss
        if loss.kind == "node_lost":
            loss = Loss(f"hosts the store, and {loss.how}", advice=advice)
        return causes.lost(layout, [self.coordinator.id], [self.coordinator.host], loss)
