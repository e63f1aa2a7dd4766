"""Which set of files to present, and who keeps copies of it. This is pure."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from launcher.files.merge import contents, merge, without_repeats
from launcher.model.files import Holdings, Part, Round, Version


@dataclass(frozen=True)
class Choice:
    round: Round
    missing: tuple[Version, ...] = ()
    """Its versions that none of the disks has."""
    left_out: tuple[Version, ...] = ()
    """Newer ones, which do not belong to it."""
    lacks_a_disk: bool = False
    """A disk on which ranks ran has not been heard from."""
    went_back: bool = False
    """It is the last round that was copied, and not the files as the ranks left them."""
    unfinished: frozenset[str] = frozenset()
    """The names that are being written, or were. It has an earlier version of each, or none."""

    @property
    def is_a_setback(self) -> bool:
        """Whether it may lack files that the job has finished, and has not removed."""
        return self.lacks_a_disk or self.went_back or bool(self.unfinished)


def choose(holdings: Sequence[Holdings], id: str, may_go_back: bool = True) -> Choice:
    """The files as the ranks left them, if that is known to be a whole set. Otherwise the last
    round. Without rounds to go back to, it is all the files that are finished."""
    available = {each for held in holdings for each in (*held.copies, *held.live)}
    rounds = {round.id: round for held in holdings for round in held.rounds}
    bases = sorted(rounds.values(), key=lambda round: (round.order, round.id), reverse=True)
    newest = _choose_from(bases[0] if bases else Round(), holdings, available, id, may_go_back)
    if not (newest.missing and may_go_back):
        return newest
    for base in bases[1:]:
        if base.start == newest.round.start and not _missing(base, available):
            return _going_back(base, _parts_since(bases[0], holdings), id, lacks_a_disk=True)
    return newest


def _choose_from(
    base: Round, holdings: Sequence[Holdings], available: set[str], id: str, may_go_back: bool
) -> Choice:
    parts = _parts_since(base, holdings)
    lacks_a_disk = not {part.disk for part in parts}.issuperset(base.disks)
    latest = merge(base, parts, id)
    # The earlier version of a file that was being overwritten may be nowhere any more.
    open_names = {each.name for part in parts for each in part.unfinished}
    overwritten = {each for each in _missing(latest, available) if each.name in open_names}
    versions = tuple(each for each in latest.versions if not overwritten or each not in overwritten)
    latest = dataclasses.replace(latest, versions=versions)
    missing = _missing(latest, available)
    is_doubtful = lacks_a_disk or missing or any(part.was_cut_short for part in parts)
    if is_doubtful and may_go_back and base.is_protected and not _missing(base, available):
        return _going_back(base, parts, id, lacks_a_disk)
    torn = [each for part in parts if not part.is_live for each in part.unfinished]
    return Choice(latest, missing, tuple(torn), lacks_a_disk, unfinished=frozenset(open_names))


def _going_back(base: Round, parts: Sequence[Part], id: str, lacks_a_disk: bool) -> Choice:
    ended = [part for part in parts if not part.is_live]
    newer = [each for part in ended for each in (*part.written, *part.unfinished)]
    left_out = without_repeats(each for each in newer if each.kind != "folder")
    return Choice(merge(base, (), id), (), left_out, lacks_a_disk, went_back=True)


def _parts_since(base: Round, holdings: Sequence[Holdings]) -> list[Part]:
    """One for each disk. What a disk says of itself is newer than what it has handed in."""
    found: dict[str, Part] = {}
    for held in holdings:
        for part in held.parts:
            if part.base == base.id and (part.disk == held.disk or part.disk not in found):
                found[part.disk] = part
            elif not part.base and not base.disks:
                found[part.disk] = _news_to_the_client(part, base)
    return [found[disk] for disk in sorted(found)]


def _news_to_the_client(part: Part, sent: Round) -> Part:
    """A disk that has been in no round, as under an earlier release, adds its files to the set."""
    known = {*sent.dropped, *(each.id for each in sent.versions)}
    return dataclasses.replace(part, written=tuple(v for v in part.written if v.id not in known))


def left_behind(round: Round, holdings: Sequence[Holdings]) -> list[Version]:
    """What was last written on disks that the job has gone on without. No round may have had it."""
    known = {*round.dropped, *(each.id for each in round.versions)}
    available = {each for held in holdings for each in (*held.copies, *held.live)} - known
    parts = [part for held in holdings for part in held.parts if part.disk not in round.disks]
    written = (each for part in parts for each in (*part.written, *part.unfinished))
    return [each for each in written if each.id in available]


def _missing(round: Round, available: Collection[str]) -> tuple[Version, ...]:
    return tuple(each for id, each in contents(round.versions).items() if id not in available)


def new_holders(
    have: Collection[str], machines: Mapping[str, str], preferred: Sequence[str], keeper: str = ""
) -> list[str]:
    """The disks that must get a copy of a version, besides those that `have` one.

    `machines` gives the machine of each disk that answers, if that is known. Copies must be on two
    machines where there are two. The keeper outlives all nodes, so it has everything.
    """
    holders = [disk for disk in have if disk in machines]
    added = [keeper] if keeper in machines and keeper not in holders else []
    for disk in preferred:
        used = {machines[each] for each in (*holders, *added)} - {""}
        if len(used) >= 2:
            break
        if disk in machines and machines[disk] not in used:
            added.append(disk)
    if len(holders) + len(added) < 2:  # one machine, on which a pod can still end
        added += [d for d in preferred if d in machines and d not in (*holders, *added)][:1]
    return added
