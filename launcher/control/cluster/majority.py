"""Whether a coordinator speaks for the job, and how it gets the nodes to accept its ledger.

A node backs one coordinator at a time. It stops its ranks when it has not been answered for
timeouts.heartbeat, and backs no other before then. So a coordinator that has a majority is the
only one, and it knows by when the ranks of a missing node have ended.

A job that cannot outlive a node has no successor to fear, and none of this applies to it.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass

from launcher.control.cluster.members import Member, Members
from launcher.control.effects import Effects, Moment
from launcher.control.rules import Rules
from launcher.model.ledger import Ledger, Peer, Roster, Version
from launcher.model.messages import Commit, Propose


def voters(ledger: Ledger) -> dict[str, Peer]:
    """By id, in the latest line of succession."""
    found: dict[str, Peer] = {}
    for roster in reversed(ledger.rosters):
        for peer in roster:
            found.setdefault(peer.id, peer)
    return found


def _carries(roster: Roster, backers: Collection[str]) -> bool:
    """Exactly half is enough if it includes the first in line."""
    twice = 2 * sum(peer.id in backers for peer in roster)
    return twice > len(roster) or (twice == len(roster) and roster[0].id in backers)


@dataclass(frozen=True)
class _Absence:
    """A node that is not connected, and may yet be alive. Times are `Moment.awake`."""

    backs_us_until: float
    knows_by: float
    """By then it knows that it has been left behind."""
    stopped_by: float
    """By then its ranks have ended."""
    surely_ours_until: float = -math.inf
    """As `backs_us_until`, but as `Moment.real`, which runs on while we are suspended."""


@dataclass
class _Proposal:
    message: Propose
    awaited: set[str]


class Majority:
    def __init__(
        self, rules: Rules, ledger: Ledger, may_found: bool, dead: str | None, effects: Effects
    ) -> None:
        """`may_found`: with no roster, this node starts the job. `dead`: a coordinator that our
        node saw die."""
        self.rules, self.effects, self.may_found = rules, effects, may_found
        self.members = Members(rules)
        self.ledger = ledger
        self.voters = voters(ledger)
        self.departures: set[str] = set()
        """Nodes that died or left while they backed us. Their votes stand."""
        self.predecessor = ledger.coordinator
        # A majority of the rest overlaps with any majority of those that do not know of the death.
        # That would not hold if two nodes were left out, so only the ledger's author can be.
        self.left_out = dead if dead == ledger.coordinator else None
        self.absences: dict[str, _Absence] = {}
        self.epoch = self.highest_promise = ledger.version.epoch
        self.proposal: _Proposal | None = None
        self.proposals = 0
        self.has_news = False
        """Something has happened that may let the coordinator go on."""
        self.is_in_doubt = False

    # Counting.

    def _rosters(self) -> tuple[Roster, ...]:
        if self.left_out is None:
            return self.ledger.rosters
        return tuple(
            tuple(peer for peer in roster if peer.id != self.left_out) or roster
            for roster in self.ledger.rosters
        )

    def _is_backed(self, others: Collection[str] = ()) -> bool:
        backers = {*self.members.by_id, *self.departures, *others}
        return all(_carries(roster, backers) for roster in self._rosters())

    def still_holds(self, now: Moment, is_timed: bool) -> bool:
        if not self.rules.survives_nodes or not (self.is_in_doubt and is_timed):
            return True
        self.is_in_doubt = not self._is_backed()
        bound = [id for id, each in self.absences.items() if now.awake < each.backs_us_until]
        return not self.is_in_doubt or self._is_backed(bound)

    def backed_until(self) -> float:
        """Before this `Moment.awake`, no other coordinator can have a majority."""
        until = {id: absence.backs_us_until for id, absence in self.absences.items()}
        until |= {each.id: each.confirmed.awake + self.rules.heartbeat for each in self.members}
        until |= dict.fromkeys((*self.departures, self.members.own.id), math.inf)
        found = math.inf
        for roster in self._rosters():
            times = [until.get(peer.id, -math.inf) for peer in roster]
            latest_first, half = sorted(times, reverse=True), len(roster) // 2
            with_a_majority = latest_first[half]
            with_the_first = min(latest_first[half - 1], times[0])
            is_even = len(roster) % 2 == 0
            found = min(found, max(with_a_majority, with_the_first if is_even else -math.inf))
        return found

    def has_roster_of(self, members: list[Member]) -> bool:
        in_force = [[peer.id for peer in roster] for roster in self.ledger.rosters]
        return in_force == [[member.id for member in members]]

    # Nodes come and go.

    def joined(self, member: Member) -> None:
        """A node joins only once its ranks have ended."""
        self.absences.pop(member.id, None)
        self.highest_promise = max(self.highest_promise, member.hello.promised)
        if self.proposal and self.proposal.message.ledger is None:
            if member.hello.promised >= self.epoch:
                self.proposal = None  # another has claimed that epoch
        if self.proposal:
            self.proposal.awaited.add(member.id)
            self.effects.send(member.connection, self.proposal.message)

    def went_missing(self, member: Member, now: Moment) -> None:
        self._expect_nothing_of(member.id)
        if self.rules.survives_nodes and member.id in self.voters:
            heartbeat, rules = self.rules.heartbeat, self.rules
            knows_by = member.heard_at + heartbeat + rules.slack
            self.absences[member.id] = _Absence(
                member.confirmed.awake + heartbeat,
                knows_by,
                knows_by + rules.cut_off_grace,
                member.confirmed.real + heartbeat,
            )
            self.is_in_doubt = True

    def found_dead(self, node: str, now: Moment) -> None:
        """Its agent is gone, and the ranks with it."""
        if absence := self.absences.pop(node, None):
            self.has_news = True
            if now.real < absence.surely_ours_until:
                self.departures.add(node)
            else:  # it may have helped another coordinator to a majority first
                self.absences[node] = _Absence(-math.inf, now.awake, now.awake)

    def departed(self, node: str) -> None:
        self._expect_nothing_of(node)
        self.departures.add(node)

    def _expect_nothing_of(self, node: str) -> None:
        self.has_news = True
        if self.proposal:
            self.proposal.awaited.discard(node)

    # Becoming the coordinator.

    def elect(self, now: Moment, is_timed: bool) -> bool:
        """Claim an epoch once a majority is here. Returns whether it has been accepted."""
        if not self.ledger.rosters:
            self.epoch = 1
            return self.may_found
        if self.proposal is None:
            if is_timed or len(self.members) >= len(self.voters) - 1:
                self._note_replacements(now)
                if self._is_backed():
                    self.epoch = self.highest_promise = self.highest_promise + 1
                    self._send(None)
            return False
        if self.proposal.awaited:
            return False
        self.proposal = None
        if not self._is_backed():
            return False
        self._wait_for_the_missing(now)
        version, own = Version(self.epoch), self.members.own.id
        self.ledger = dataclasses.replace(
            self.ledger, version=version, coordinator=own, rosters=self._rosters()
        )
        self.left_out = None
        return True

    def _note_replacements(self, now: Moment) -> None:
        """A new node that stands where a missing one stood says that the old one is gone. It must
        have been here for as long as it would take us to hear of a better coordinator."""
        patience = self.rules.heartbeat + self.rules.slack
        new = [
            member
            for member in self.members
            if member.id not in self.voters and now.awake - member.joined_at >= patience
        ]
        missing = [peer for peer in self.voters.values() if peer.id not in self.members.by_id]
        for member in new:
            at_endpoint = member.hello.at_endpoint
            for peer in missing:
                is_same = (peer.seat or peer.host) == (member.hello.seat or member.host)
                if is_same or (at_endpoint and peer.at_endpoint):
                    self.departures.add(peer.id)
                    missing.remove(peer)
                    break

    def _wait_for_the_missing(self, now: Moment) -> None:
        """The last coordinator has given up by now, for want of the nodes that are here. A node
        that still followed it may take another heartbeat to notice."""
        rules = self.rules
        for node in self.voters.keys() - self.members.by_id.keys() - {self.left_out}:
            wait = rules.cut_off_grace + rules.slack
            if node != self.predecessor:
                wait += rules.heartbeat + rules.slack
            self.absences[node] = _Absence(-math.inf, now.awake, now.awake + wait)

    # Changing the ledger.

    def amend(self, **changes: object) -> None:
        """A change that the nodes learn of with the next proposal."""
        self.ledger = self.ledger.revised(**changes)

    def propose(self, roster: list[Member] | None, changes: dict[str, object]) -> None:
        own = self.members.own.id
        rosters = self.ledger.rosters + (() if roster is None else (self.members.roster(roster),))
        ledger = dataclasses.replace(
            self.ledger,
            version=max(self.ledger.version, Version(self.epoch)),
            job=self.ledger.job or own,
            coordinator=own,
        )
        self.ledger = ledger.revised(rosters=rosters, **changes)
        self.voters = voters(self.ledger)
        if self.rules.survives_nodes:
            self._send(self.ledger)
        else:
            self.ledger = self.ledger.committed()

    def _send(self, ledger: Ledger | None) -> None:
        self.proposals += 1
        message = Propose(self.proposals, self.epoch, ledger)
        self.proposal = _Proposal(message, set(self.members.by_id))
        self.effects.send_all(self.members.by_connection, message)

    def accepted(self, member: Member, number: int) -> None:
        if self.proposal and self.proposal.message.number == number:
            self.proposal.awaited.discard(member.id)
            self.has_news |= not self.proposal.awaited

    def is_settled(self, now: Moment, ranks_matter: bool = True) -> bool:
        """Whether the nodes that are here hold our ledger, and no missing one is left to wait for.

        If `ranks_matter`, that includes the time that its ranks may need to end.
        """
        self.has_news = False
        if self.proposal and self.proposal.awaited:
            return False
        for absence in self.absences.values():
            if now.awake < (absence.stopped_by if ranks_matter else absence.knows_by):
                return False
        if (self.proposal or self.absences) and not self._is_backed():
            return False
        if self.proposal:
            self.proposal, self.ledger = None, self.ledger.committed()
            self.voters = voters(self.ledger)
            self.absences = {id: each for id, each in self.absences.items() if id in self.voters}
            self.effects.send_all(self.members.by_connection, Commit())
        return True
