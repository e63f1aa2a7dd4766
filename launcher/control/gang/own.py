"""What a node knows of its own ranks. It orders them stopped when it has no coordinator."""

from launcher.control.effects import Effects, Order, Say
from launcher.model import messages as m
from launcher.model.plan import Layout


class OwnRanks:
    def __init__(self, node: str, effects: Effects) -> None:
        self.node, self.effects = node, effects
        self.layout: Layout | None = None
        self.running: int | None = None
        """The attempt whose ranks have not yet ended here."""
        self.have_succeeded = False
        """Whether our ranks of the latest attempt all have."""
        self.has_said_spare = False

    @property
    def attempts(self) -> int:
        """How many we know of."""
        return self.layout.attempt + 1 if self.layout else 0

    def start(self, order: m.Start) -> None:
        self.layout = order.layout.layout
        if any(node.id == self.node for node in self.layout.nodes):
            self.running = self.layout.attempt
            self.has_said_spare = self.have_succeeded = False
            self.effects.append(Order(order))
        else:
            self.say_spare()

    def say_spare(self) -> None:
        if not self.has_said_spare:
            self.has_said_spare = True
            text = "this node is a spare: it runs no ranks until another node leaves or is lost"
            self.effects.append(Say(text))

    def hear(self, message: m.FromRanks) -> None:
        if isinstance(message, m.OfAGang) and message.gang:
            return
        if isinstance(message, m.RanksEnded) and message.attempt == self.running:
            self.running = None
        if isinstance(message, m.RanksSucceeded) and message.attempt == self.running:
            self.have_succeeded = True

    def stop(self, grace: float, request: m.StopRequest | None = None) -> None:
        if self.running is not None:
            self.effects.append(Order(m.Stop(self.running, grace, False, request)))
