"""Before an attempt, the coordinator gives every node the job's files as of one moment."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from launcher.diagnosis import render
from launcher.errors import LaunchError
from launcher.files import merge
from launcher.files.choice import Choice, choose, new_holders
from launcher.files.names import amount, shown
from launcher.model import file_protocol as f
from launcher.model.files import Holdings, Round
from launcher.node.files.party import Contact, Party, Trouble

_BETWEEN_TRIES = 0.3
_WORTH_SAYING = 3
_MOST_PLACES = 3
_FOR_A_KEEPER_THAT_IS_DUE = 60


@dataclass(frozen=True)
class Circumstances:
    start: int
    attempt: int
    is_the_first: bool
    """No attempt of the run is known to have come before. One that was suspended is not known."""
    awaits_the_client: bool
    """The run has been resumed, and the client says which files it has."""
    needs_copies: bool
    patience: float
    """For the client or the keeper."""
    patience_with_nodes: float
    run_name: str
    keeper_is_due: bool = False
    """The job was submitted so long ago that its keeper may have files from before."""


class Restore:
    def __init__(self, party: Party, given: Circumstances, say: Callable[[str], None]) -> None:
        self.party, self.given, self.say = party, given, say
        self.has_found_files = False

    def run(self) -> Round | None:
        """None if the job has to go without copies. Raises LaunchError if it cannot go on."""
        began = time.monotonic()
        while True:
            try:
                return self._try()
            except Trouble as trouble:
                # A node that does not answer is usually about to be found lost.
                may_pass = trouble.is_passing or not trouble.is_refusal
                if self.given.is_the_first and not self.has_found_files:
                    self.say(f"the job's files will not be copied between its nodes: {trouble}")
                    return None
                if not may_pass or time.monotonic() - began > self.given.patience_with_nodes:
                    raise LaunchError(f"the job's files could not be restored: {trouble}") from None
            self.party.pause(_BETWEEN_TRIES)

    def _try(self) -> Round:
        party, given = self.party, self.given
        told = self._gather()
        choice = choose(list(told.values()), secrets.token_hex(8))
        self.has_found_files |= bool(choice.round.versions)
        if choice.missing:
            raise LaunchError(self._what_is_missing(choice))
        active = party.one_for_each_disk(party.active)
        is_shared = len(active) == 1 and sum(c.disk == active[0].disk for c in told) > 1
        # A node that we cannot ask may have one round more than those that we can.
        rounds = [each for held in told.values() for each in held.rounds]
        generations = [each.generation for each in rounds]
        newest = max([0, *generations, *(each.generation for each in choice.round.versions)])
        round = dataclasses.replace(
            choice.round,
            start=given.start,
            generation=newest + 2,
            attempt=given.attempt,
            disks=tuple(contact.disk for contact in active),
            is_protected=given.needs_copies and not is_shared,
            setbacks=choice.round.setbacks + choice.is_a_setback,
        )
        orders = self._orders(round, active, told)
        party.each(active, lambda contact: party.ask(contact, orders[contact], f.Done))
        done = party.each(active, lambda contact: party.ask(contact, f.Install(party.turn), f.Done))
        for contact in told:
            contact.is_in_doubt = True
        party.leave_out([contact for contact in party.contacts if contact.is_only_read])
        for line in self._account(choice, dict(zip(active, done, strict=True)), told):
            self.say(line)
        return round

    def _gather(self) -> dict[Contact, Holdings]:
        """Wait for the client and the keeper, if either may have what no node has."""
        since, progress, has_said = time.monotonic(), None, False
        began = since
        while True:
            told = self.party.take_stock(self.party.contacts)
            if not (awaited := self._awaited(told)):
                return told
            now, so_far = time.monotonic(), [(len(h.copies), h.arriving) for h in told.values()]
            if so_far != progress:
                since, progress = now, so_far
            if self.given.is_the_first and now - began > min(
                _FOR_A_KEEPER_THAT_IS_DUE, self.given.patience
            ):
                return told  # it may never have found room to run
            if now - since > self.given.patience:
                raise LaunchError(
                    f"the job's files could not be restored: after timeouts.init "
                    f"({self.given.patience:g} s), it was still waiting for {awaited}"
                )
            if now - began > _WORTH_SAYING and not has_said:
                self.say(f"waiting for {awaited}")
                has_said = True
            self.party.pause(_BETWEEN_TRIES)

    def _awaited(self, told: Mapping[Contact, Holdings]) -> str:
        given = self.given
        rounds = [r for held in told.values() for r in held.rounds if r.start == given.start]
        silent = [each for each in self.party.contacts if each.is_keeper and each not in told]
        if given.awaits_the_client and not rounds:
            return "`launch` to send the files of the run directory"
        if silent and (given.keeper_is_due or not given.is_the_first):
            if not rounds or choose(list(told.values()), "").missing:
                return f"{silent[0].peer.host}, which has copies of them: {silent[0].trouble}"
        return ""

    def _orders(
        self, round: Round, active: Sequence[Contact], told: Mapping[Contact, Holdings]
    ) -> dict[Contact, f.Prepare]:
        sources = self.party.one_for_each_disk(told)
        has = {each: {*told[each].copies, *told[each].live} for each in sources}
        holds = self._holds(round, active)
        peers = tuple(each.peer for each in sources)
        orders = {}
        for number, contact in enumerate(active):
            # Each begins with another, so that they do not all read from one.
            turns = [(number + 1 + step) % len(sources) for step in range(len(sources))]
            turns = [n for n in turns if sources[n] is not contact]
            places = {
                id: tuple(n for n in turns if id in has[sources[n]])[:_MOST_PLACES]
                for id in merge.contents(round.versions)
                if id not in told[contact].live or id in contact.copies
            }
            rank = contact.peer.rank or 0
            orders[contact] = f.Prepare(self.party.turn, round, rank, holds[contact], peers, places)
        return orders

    def _holds(self, round: Round, active: Sequence[Contact]) -> dict[Contact, tuple[str, ...]]:
        """Without copies, a version that no node gets under its name would be lost."""
        rivals = merge.ids_of_rivals(round.versions)
        holders, machines = self.party.holders(), {each.disk: each.peer.host for each in active}
        disks, held = list(machines), {each.disk: list[str]() for each in active}
        for id, version in merge.contents(round.versions).items():
            if round.is_protected or id in rivals:
                have = [disk for disk in holders.get(id, ()) if disk in machines]
                first = version.writer % len(disks)
                for disk in (*have, *new_holders(have, machines, disks[first:] + disks[:first])):
                    held[disk].append(id)
        return {contact: tuple(held[contact.disk]) for contact in active}

    # Words.

    def _what_is_missing(self, choice: Choice) -> str:
        missing, name = choice.missing, self.given.run_name
        hosts = render.hosts(sorted({each.host for each in missing}))
        return (
            f"the job's files could not be restored: no node has {amount(missing)}, such as "
            f"{shown(missing[0].name)}, written on {hosts}. Fetch them with `launch pull {name}`, "
            f"or do without them with `launch pull --give-up {name}`, and then resume the run"
        )

    def _account(
        self, choice: Choice, done: Mapping[Contact, f.Done], told: Mapping[Contact, Holdings]
    ) -> list[str]:
        files = list(merge.contents(choice.round.versions).values())
        lines, attempt = [], self.given.attempt
        if files:
            newest = max(files, key=lambda each: (not each.is_log, each.modified))
            age = render.duration(time.time() - newest.modified / 1e9)
            lines.append(
                f"restored {amount(files)} for attempt {attempt}; the newest is "
                f"{shown(newest.name)}, saved {age} ago"
            )
        if choice.went_back:
            why = "a node is gone" if choice.lacks_a_disk else "a save was cut short"
            what = "these are the last that were copied" if files else "nothing had been copied yet"
            if choice.lacks_a_disk or choice.left_out:
                lines.append(f"{why}, and {what}; attempt {attempt} lacks what was saved later")
        elif choice.lacks_a_disk:
            lines.append(f"a node is gone, and attempt {attempt} lacks the files that it wrote")
        for contact, reply in done.items():
            if reply.set_aside:
                folder = f"{told[contact].folder}/aside/before_attempt_{attempt}"
                count = f"{reply.set_aside} newer or unfinished file{'s' * (reply.set_aside > 1)}"
                lines.append(f"{contact.peer.host} has moved {count} to {folder}")
        if overruled := sorted({name for reply in done.values() for name in reply.overruled}):
            names = render.hosts([shown(name) for name in overruled])
            lines.append(
                f"the job's own {names} is used, and not the one that was sent. To use yours, "
                f"remove that from {self.given.run_name} before you resume the run"
            )
        return lines
