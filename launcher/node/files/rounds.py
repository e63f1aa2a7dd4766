"""While ranks run, the coordinator has their files copied, in rounds.

1. Survey the nodes until no save is under way on any, and the files have been still for a while.
2. Each node checks that nothing has changed since, and copies its new files into its stash. So
   there was a moment, between the two steps, at which all nodes had just these files.
3. Each new file is put on a second machine.
4. The round is committed. Only then are the last one's copies dropped.
"""

import functools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from launcher.files import merge
from launcher.files.choice import new_holders
from launcher.model import file_protocol as f
from launcher.model.files import LONG_AGO, Activity, Lag, Part, Round, Version
from launcher.node.files.party import Contact, Party, Trouble

_BETWEEN_SURVEYS = 0.2
_MOST_STILLNESS, _LEAST_STILLNESS = 0.5, 0.015
"""The least is more than the grain of a file's time, or a second write could go unseen."""
_STILLNESS_HALVES_IN = 0.5
_SHARE_OF_A_CORE = 0.02
_BETWEEN_ROUNDS_FOR_LOGS = 30
_AFTER_TROUBLE = 2
_WORTH_SAYING = 120

_Orders = dict[Contact, dict[Contact, list[Version]]]
"""What each disk is to send to which other."""


class Rounds:
    def __init__(self, party: Party, round: Round, say: Callable[[str], None]) -> None:
        self.party, self.round, self.say = party, round, say
        self.stillness = _MOST_STILLNESS
        """How long the files must have been still. For a job that never pauses for so long, it
        sinks until it fits the job's longest pause, which is the one between two saves."""
        self.finished_at = -LONG_AGO
        """When a file was last finished on any node. If it is wrong, it is too early."""
        self.behind_since: float | None = None
        self.logs_due_at = time.monotonic() + _BETWEEN_ROUNDS_FOR_LOGS
        self.why = ""
        self.is_spread = False
        self.said: set[str] = set()

    def run(self) -> None:
        """Until the party is dismissed."""
        while True:
            try:
                pause = self.step()
            except Trouble as trouble:
                pause = self._after(trouble)
            self.party.pause(pause)

    def _after(self, trouble: Trouble) -> float:
        self.why = str(trouble)
        if trouble.is_passing:
            return self.stillness
        self.is_spread, trouble.contact.is_in_doubt = False, True
        self._name(trouble)
        return _AFTER_TROUBLE

    def _name(self, trouble: Trouble) -> None:
        """A node that does not answer is named as lost soon enough."""
        if trouble.is_refusal and trouble.contact.disk not in self.said:
            self.said.add(trouble.contact.disk)
            self.say(f"cannot keep copies of the job's files on {trouble}. The job goes on.")

    def step(self) -> float:
        """Returns how long to wait before the next."""
        party = self.party
        self._find_more_disks()
        asked_at = time.monotonic()
        survey = f.Survey(party.turn, asked_at - self.finished_at, self._lag())
        seen = party.each(party.active, lambda contact: party.ask(contact, survey, Activity))
        self.finished_at = max(self.finished_at, *(asked_at - each.finished_ago for each in seen))
        idle = max(_BETWEEN_SURVEYS, max(each.took for each in seen) / _SHARE_OF_A_CORE)
        if not all(each.state for each in seen):
            return idle
        now, quiet_for = time.monotonic(), min(each.quiet_for for each in seen)
        are_logs_due = now > self.logs_due_at and any(each.have_logs_grown for each in seen)
        if not (are_logs_due or any(each.has_changed for each in seen)):
            self.behind_since = None
            self._mend()
            return idle
        self.behind_since = self.behind_since or now
        self._complain_if_late(now - self.behind_since)
        if busy := next((each.busy for each in seen if each.busy), ""):
            self.why = busy
            return min(idle, max(self.stillness, idle / 5))
        if quiet_for < self.stillness:
            return self._wait_for_stillness(quiet_for, idle)
        self._make_a_round(dict(zip(party.active, seen, strict=True)))
        took = time.monotonic() - now
        self.logs_due_at = time.monotonic() + max(_BETWEEN_ROUNDS_FOR_LOGS, 50 * took)
        self.stillness = min(2 * self.stillness, _MOST_STILLNESS)
        self.behind_since = None
        return idle

    def _wait_for_stillness(self, quiet_for: float, idle: float) -> float:
        self.why, waited = "files keep changing", time.monotonic() - (self.behind_since or 0)
        pause = max(self.stillness - quiet_for, _LEAST_STILLNESS)
        if waited > 1.5 * self.stillness:
            shrunk = self.stillness * 0.5 ** (pause / _STILLNESS_HALVES_IN)
            self.stillness = max(shrunk, _LEAST_STILLNESS)
        # Looking often is worth it only for a while.
        return pause if waited < _WORTH_SAYING / 4 else max(pause, idle / 5)

    def _make_a_round(self, seen: dict[Contact, Activity]) -> None:
        party, id = self.party, secrets.token_hex(8)
        disks = party.one_for_each_disk(party.active)

        def keep(contact: Contact) -> Part:
            return party.ask(contact, f.Keep(party.turn, seen[contact].state, id), Part)

        if any(contact.round != self.round.id for contact in disks):
            self._spread_and_commit(self.round)  # which not all have heard
        parts = party.each(disks, keep)
        for contact, part in zip(disks, parts, strict=True):
            contact.copies &= merge.contents(self.round.versions).keys()  # it drops any strays
            contact.copies.update(merge.contents(part.written))
        self._spread_and_commit(merge.merge(self.round, parts, id))

    def _mend(self) -> None:
        """Make up for copies that have gone with a spare, or that the keeper lacks."""
        if not self.is_spread:
            self._spread_and_commit(self.round)

    def _spread_and_commit(self, round: Round) -> None:
        party, needed = self.party, merge.contents(round.versions)
        self.is_spread, refusals = True, self._spread(needed)
        holders = party.holders()
        if refusals and any(len(holders.get(id, ())) < 2 for id in needed):
            raise refusals[0]
        self.round, self.why = round, ""
        hearers = [
            contact
            for contact in party.one_for_each_disk(party.contacts)
            # A keeper that lacks a part of this round is of more use with an older one.
            if contact.round != round.id
            and (not contact.is_keeper or contact.copies >= needed.keys())
        ]

        def commit(contact: Contact) -> None:
            party.ask(contact, f.Commit(party.turn, round), f.Done)
            contact.round = round.id
            contact.copies &= needed.keys()

        party.each(hearers, commit)
        # The others have enough copies, so these are tried again only with the next round.
        for trouble in refusals:
            self._name(trouble)

    def _spread(self, needed: dict[str, Version]) -> list[Trouble]:
        """Returns the trouble with each disk that would not take its copies."""
        troubles: list[Trouble] = []
        while True:
            shunned = {trouble.contact for trouble in troubles}
            disks = self.party.one_for_each_disk(self.party.contacts)
            orders = self._orders(needed, disks, shunned)
            if not orders:
                return troubles
            send = functools.partial(self._send, orders)
            for found in self.party.each(list(orders), send):
                troubles += found

    def _orders(
        self, needed: dict[str, Version], disks: Sequence[Contact], shunned: set[Contact]
    ) -> _Orders:
        by_disk, holders = {each.disk: each for each in disks}, self.party.holders()
        names = list(by_disk)
        orders: _Orders = defaultdict(dict)
        targets: dict[tuple[str, ...], list[str]] = {}
        for id, version in needed.items():
            if not (have := tuple(holders.get(id, ()))):
                continue
            if have not in targets:
                able = {d: c.machine for d, c in by_disk.items() if d in have or c not in shunned}
                after = names.index(have[0]) + 1
                keeper = next((disk for disk in able if by_disk[disk].is_keeper), "")
                targets[have] = new_holders(have, able, names[after:] + names[:after], keeper)
            for target in targets[have]:
                orders[by_disk[have[0]]].setdefault(by_disk[target], []).append(version)
        return orders

    def _send(self, orders: _Orders, source: Contact) -> list[Trouble]:
        troubles = []
        for target, versions in orders[source].items():
            try:
                order = f.Spread(self.party.turn, target.peer, tuple(versions))
                self.party.ask(source, order, f.Done)
                target.copies.update(each.id for each in versions)
            except Trouble as trouble:
                if not trouble.is_refusal:
                    raise
                source.is_in_doubt = target.is_in_doubt = True
                troubles.append(trouble.about(target))
        return troubles

    def _find_more_disks(self) -> None:
        """Take stock again of any whose holdings are in doubt."""
        now = time.monotonic()
        doubtful = [
            contact
            for contact in self.party.contacts
            if (contact.is_in_doubt or not contact.stream) and now >= contact.retry_at
        ]
        if doubtful and self.party.take_stock(doubtful):
            self.is_spread = False

    def _lag(self) -> Lag:
        files = merge.contents(self.round.versions)
        behind = 0 if self.behind_since is None else time.monotonic() - self.behind_since
        why = self.why
        disks = self.party.one_for_each_disk(self.party.contacts)
        if len({contact.machine for contact in disks}) < 2:
            why = why or "no other machine keeps copies"
        return Lag(behind, len(files), sum(each.size for each in files.values()), why)

    def _complain_if_late(self, behind: float) -> None:
        if behind > _WORTH_SAYING and "late" not in self.said:
            self.said.add("late")
            self.say(
                f"the job's newest files have not been copied for {behind / 60:.0f} min, and would "
                f"be lost with their node: {self.why}"
            )
