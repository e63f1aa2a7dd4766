"""Ask other nodes who coordinates the job, or whether they are still there."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from launcher.control.effects import Close, Connection, Dial, Effects, Moment
from launcher.control.rules import PROBE_EVERY
from launcher.model.ledger import Address, Peer
from launcher.model.messages import Standing

_MOST_REPEATS = 5
_PATIENCE = 5
_FIRST_IN_LINE, _OTHERS_IN_TURN = 4, 2


def outranks(one: Standing, other: Standing) -> bool:
    """The newer ledger wins, so that nothing which a majority has accepted is forgotten."""
    if one.job and other.job and one.job != other.job:
        return False

    def strength(standing: Standing) -> tuple[object, ...]:
        return standing.version, standing.elected, -standing.place, standing.node

    return one.settings == other.settings and strength(one) > strength(other)


@dataclass(frozen=True)
class Probe:
    address: Address | None
    """None for store.endpoint."""
    deadline: float
    expected: str | None = None
    """The node whose connection has closed, if the point is to learn whether it is dead."""
    repeats: int = 0


class Search:
    def __init__(self, numbers: Iterator[Connection], effects: Effects) -> None:
        self.numbers, self.effects = numbers, effects
        self.probes: dict[Connection, Probe] = {}
        self.next_round = 0.0
        self.turn = 0
        self.to_repeat: list[Probe] = []

    def ask(self, address: Address | None, now: Moment, expected: str | None = None) -> None:
        if expected or all(probe.address != address for probe in self.probes.values()):
            self._dial(Probe(address, now.awake + _PATIENCE, expected))

    def _dial(self, probe: Probe) -> None:
        connection = next(self.numbers)
        self.probes[connection] = probe
        self.effects.append(Dial(connection, probe.address))

    def was_cut_off(self, probe: Probe) -> None:
        """A process that is dying may still take a connection, and then reset it."""
        if probe.repeats < _MOST_REPEATS:
            self.to_repeat.append(probe)

    def is_due(self, now: Moment) -> bool:
        """Whether to look around again. If so, it has repeated any probe that was cut off."""
        if now.awake < self.next_round:
            return False
        self.next_round = now.awake + PROBE_EVERY
        while self.to_repeat:
            probe = self.to_repeat.pop()
            self._dial(
                Probe(probe.address, now.awake + _PATIENCE, probe.expected, probe.repeats + 1)
            )
        return True

    def ask_around(self, line: Collection[Peer], known: Collection[str], now: Moment) -> None:
        """Ask the likeliest successors each time, and the rest in turn."""
        unknown = [peer for peer in line if peer.id not in known]
        first, rest = unknown[:_FIRST_IN_LINE], unknown[_FIRST_IN_LINE:]
        for _ in rest[:_OTHERS_IN_TURN]:
            self.turn += 1
            first.append(rest[self.turn % len(rest)])
        for peer in first:
            self.ask(peer.address, now)

    def give_up_on_the_slow(self, now: Moment) -> None:
        for connection, probe in list(self.probes.items()):
            if now.awake >= probe.deadline:
                del self.probes[connection]
                self.effects.append(Close(connection))
