"""Fetch a job's files from its nodes.

All arrive in the record first, and are moved to their places together. So a checkpoint is there
whole or not at all, and a transfer that was cut off goes on where it was.
"""

import contextlib
import dataclasses
import math
import os
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from launcher.client.files import home as homes
from launcher.client.files import selection
from launcher.client.files.placing import Placer
from launcher.client.files.progress import Progress
from launcher.client.files.sources import Source, Sources
from launcher.client.files.tally import Tally
from launcher.files import contents, listing, merge, names
from launcher.files.choice import Choice, choose, left_behind
from launcher.files.stream import reason
from launcher.model.files import Holdings, Version
from launcher.runs.directory import RunDir

_MOST_TRIES_IN_VAIN = 4
_MOST_AT_ONCE = 4


@dataclass(frozen=True)
class Wish:
    start: int
    """The run's latest."""
    has_ended: bool
    has_succeeded: bool = False
    last_attempt: int = 0
    patterns: Sequence[str] = ()
    limit: int | None = None


@dataclass
class Outcome:
    choice: Choice
    fetched: dict[str, Version] = field(default_factory=dict)
    """These four are by path in the run directory."""
    left: dict[str, Version] = field(default_factory=dict)
    """They are too large, or were not asked for."""
    failed: dict[str, Version] = field(default_factory=dict)
    gone: dict[str, Version] = field(default_factory=dict)
    """No node that answers has them."""
    room: int | None = None
    """Given if it is for want of it that files are left."""
    has_a_match: bool = True
    trouble: str = ""
    places: dict[str, str] = field(default_factory=dict)
    """The folder of each node on which files are left."""
    unreached: list[Source] = field(default_factory=list)
    displaced: list[tuple[str, str]] = field(default_factory=list)
    moved_aside: list[str] = field(default_factory=list)
    unreadable: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names in each node's folder."""
    is_final: bool = False

    @property
    def lacks_a_disk(self) -> bool:
        """One for which no copies make up."""
        return self.choice.lacks_a_disk and not self.choice.went_back


class Pull:
    def __init__(self, run: RunDir, wish: Wish, sources: Sources, progress: Progress) -> None:
        self.run, self.wish, self.sources, self.progress = run, wish, sources, progress
        self.home, self.tally = homes.load(run), Tally.of(run)
        self.inbox = contents.Inbox(run.own / "incoming")
        self.checksums: dict[str, str] = {}
        """Of what is whole in the inbox."""
        self.bad_copies: set[tuple[str, str]] = set()
        """Each id, with a source that could not send it whole."""

    def fetch(self, find: Callable[[], Sequence[Source]]) -> Outcome:
        """Raises OSError if the run directory cannot be written, and Interrupted."""
        in_vain, least = 0, math.inf
        try:
            while True:
                self.sources.open(find())
                outcome = self._try()
                to_come = self._still_to_come(outcome)
                in_vain = 0 if to_come < least else in_vain + 1
                least = min(least, to_come)
                # A pod may have ended, and its keeper have been asked before it had handed in.
                is_in_flux = any(each.route.starts_itself for each in outcome.unreached)
                is_worth_another = outcome.failed or (is_in_flux and not outcome.is_final)
                if not is_worth_another or in_vain >= _MOST_TRIES_IN_VAIN:
                    return outcome
                self.sources.pause(0.2 * in_vain)
        finally:
            self.progress.end()
            self.sources.close()

    def _still_to_come(self, outcome: Outcome) -> int:
        """It falls only if a try gets us nearer, however the files of a running job change."""
        failed = merge.contents(outcome.failed.values()).values()
        return sum(1 + each.size for each in failed) - sum(self.inbox.offsets(failed).values())

    def _try(self) -> Outcome:
        home, wish = self.home, self.wish
        outcome = Outcome(self._choose(), unreached=self.sources.unreached)
        targets = self._targets(outcome.choice)
        lacking = {target: each for target, each in targets.items() if self._lacks(target, each)}
        where = self._where_each_is()
        if not outcome.unreached:
            self._empty_the_inbox(other_than=merge.contents(lacking.values()))
        outcome.unreadable = {
            f"{each.route.name}:{each.holdings.folder}": each.holdings.unreadable
            for each in self.sources.answering
            if each.holdings and each.holdings.unreadable
        }
        outcome.gone = {t: v for t, v in lacking.items() if v.kind == "file" and v.id not in where}
        wanted = self._wanted(targets, lacking, outcome)
        outcome.left = {
            t: v for t, v in lacking.items() if t not in wanted and t not in outcome.gone
        }
        outcome.trouble = self._transfer(merge.contents(wanted.values()), where)
        outcome.failed = {
            t: v for t, v in wanted.items() if v.kind == "file" and v.id not in self.checksums
        }
        for version in (*outcome.left.values(), *outcome.failed.values()):
            if (source := where.get(version.id)) and source.holdings:
                outcome.places[source.route.name] = source.holdings.folder
        home.round, placer = outcome.choice.round, Placer(self.run, home, self.inbox)
        try:
            if not outcome.failed:
                is_whole = outcome.choice.went_back or not self._may_be_partial(outcome)
                if is_whole and not (outcome.left or outcome.gone or outcome.unreadable):
                    self._remove_the_rest(placer, targets, outcome.choice)
                placer.place(wanted, self.checksums)
                outcome.fetched, outcome.displaced = wanted, placer.displaced
                outcome.moved_aside = placer.moved_aside
                self.checksums.clear()
        finally:
            homes.save(self.run, home)
        if not outcome.failed:
            self._conclude(outcome)
        if outcome.is_final and wish.has_ended:
            self._tidy()
        return outcome

    def _remove_the_rest(
        self, placer: Placer, targets: Mapping[str, Version], choice: Choice
    ) -> None:
        """That a file is absent proves that the job has removed it only if nothing was lost."""
        is_unbroken = choice.round.setbacks == self.home.setbacks
        placer.remove_all_but(
            targets, is_unbroken and not (choice.went_back or choice.lacks_a_disk)
        )
        self.home.setbacks = choice.round.setbacks

    def _empty_the_inbox(self, other_than: Collection[str] = ()) -> None:
        for name in os.listdir(self.inbox.folder):
            if name.endswith(".part") and (id := name.removesuffix(".part")) not in other_than:
                os.unlink(f"{self.inbox.folder}/{name}")
                self.checksums.pop(id, None)

    # What there is.

    def _held(self) -> list[Holdings]:
        return [source.holdings for source in self.sources.answering if source.holdings]

    def _choose(self) -> Choice:
        home, wish, sources = self.home, self.wish, self.sources
        is_news = self.tally.final_for < wish.start
        if all(map(_is_an_empty_keeper, sources.answering)):
            is_a_node_asked = any(not each.route.keeps_files for each in sources.all)
            has_lost_its_disk = bool(sources.answering) and wish.last_attempt >= 0
            is_short = is_a_node_asked or has_lost_its_disk or bool(sources.unreached)
            return Choice(home.round, lacks_a_disk=is_news and is_short)
        # A node that was away when the rest was fetched may still have more.
        is_news |= not all(
            self.tally.has_all_of(each.route, each.start) for each in sources.answering
        )
        choice = choose(self._held(), secrets.token_hex(8), may_go_back=not wish.has_succeeded)
        if not is_news or choice.round.order < home.round.order:
            return Choice(home.round)
        return self._with_what_only_we_have(self._without_repeats(choice))

    def _with_what_only_we_have(self, choice: Choice) -> Choice:
        """An earlier pull may have the last whole version of a file that has since been torn, or
        lost with its disk."""
        if choice.went_back or not choice.is_a_setback:
            return choice
        newest = {each.name: each for each in sorted(choice.round.versions, key=_written_at)}
        ours = [
            version
            for target, version in homes.layout(self.home.round.versions).items()
            if self.home.has(target, version)
            and (choice.lacks_a_disk or version.name in choice.unfinished)
            and (
                version.name not in newest
                or _written_at(version) > _written_at(newest[version.name])
            )
        ]
        replaced = {(each.name, each.writer) for each in ours}
        theirs = [v for v in choice.round.versions if (v.name, v.writer) not in replaced]
        round = dataclasses.replace(choice.round, versions=merge.without_repeats(ours + theirs))
        return dataclasses.replace(choice, round=round)

    def _without_repeats(self, choice: Choice) -> Choice:
        versions = [each for each in choice.round.versions if listing.is_safe(each.name)]
        same = self._repeats(versions)
        round = dataclasses.replace(
            choice.round,
            versions=tuple(each for each in versions if (each.name, each.id) not in same),
            dropped=(*choice.round.dropped, *(id for _, id in same)),
        )
        return dataclasses.replace(choice, round=round)

    def _repeats(self, versions: Sequence[Version]) -> set[tuple[str, str]]:
        """The names and ids of files that are the same as another node's of that name."""
        groups, where = merge.rivals(versions), self._where_each_is()
        unread: set[str] = set()
        for group in groups:
            sizes = Counter(each.size for each in group)
            unread.update(each.id for each in group if sizes[each.size] > 1 and not each.checksum)
        known: dict[str, str] = {}
        for source in self.sources.answering:
            if source.stream and (ids := [id for id in unread if where.get(id) is source]):
                with contextlib.suppress(OSError):
                    known |= contents.checksums(source.stream, ids)
        same = set()
        for group in groups:
            first, seen = merge.view(group, 0)[group[0].name], set()
            for version in sorted(group, key=lambda each: each is not first):
                checksum = version.checksum or known.get(version.id) or version.id
                if checksum in seen:
                    same.add((version.name, version.id))
                seen.add(checksum)
        return same

    def _targets(self, choice: Choice) -> dict[str, Version]:
        targets = homes.layout(choice.round.versions)
        aside = [version for held in self._held() for version in held.aside]
        if self.wish.has_ended:
            fresh = [
                s for s in self.sources.answering if not self.tally.has_all_of(s.route, s.start)
            ]
            ours = {each.id for each in self.home.placed.values()}
            behind = left_behind(choice.round, [s.holdings for s in fresh if s.holdings])
            aside += [each for each in behind if each.id not in ours]
        for version in merge.without_repeats([*choice.left_out, *aside]):
            if listing.is_safe(version.name):
                target = names.set_aside(version.name, version.host)
                while target in targets or not self._is_free_for(target, version):
                    target += "~"
                targets[target] = version
        return targets

    def _is_free_for(self, target: str, version: Version) -> bool:
        return target not in self.home.placed or self.home.has(target, version)

    def _lacks(self, target: str, version: Version) -> bool:
        """One that the user has removed is fetched again only when it is asked for by name."""
        if not self.home.has(target, version):
            return True
        path = self.run.path / (self.home.placed[target].path or target)
        return bool(self.wish.patterns) and not os.path.lexists(path)

    def _where_each_is(self) -> dict[str, Source]:
        """A keeper is the best source, since a pod may end at any moment."""
        where: dict[str, Source] = {}
        for source in sorted(self.sources.answering, key=lambda each: not each.route.keeps_files):
            assert source.holdings
            for id in (*source.holdings.live, *source.holdings.copies):
                if id not in where or (id, where[id].route.name) in self.bad_copies:
                    where[id] = source
        return where

    def _wanted(
        self, targets: Mapping[str, Version], lacking: Mapping[str, Version], outcome: Outcome
    ) -> dict[str, Version]:
        wanted = {target: each for target, each in lacking.items() if target not in outcome.gone}
        if self.wish.patterns:
            asked = selection.matching(targets, self.wish.patterns)
            wanted, outcome.has_a_match = (
                {t: v for t, v in wanted.items() if t in asked},
                bool(asked),
            )
        begun = sum(self.inbox.offsets(wanted.values()).values())
        room, limit = contents.room_in(self.run.own) + begun, self.wish.limit
        if (limit is None or room < limit) and sum(each.size for each in wanted.values()) > room:
            limit = outcome.room = room
        return wanted if limit is None else selection.within(wanted, limit)

    # Fetching it.

    def _transfer(self, versions: Mapping[str, Version], where: Mapping[str, Source]) -> str:
        """Returns what went wrong, if anything did."""
        by_source: dict[Source, dict[str, Version]] = {}
        for id, version in versions.items():
            if id not in self.checksums:
                by_source.setdefault(where[id], {})[id] = version
        self.progress.begin("fetching", sum(each.size for each in versions.values()))
        self.progress.add(sum(v.size for id, v in versions.items() if id in self.checksums))
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            try:
                troubles = list(threads.map(self._transfer_from, by_source, by_source.values()))
            except KeyboardInterrupt:
                self.sources.interrupt()
                raise
        self.sources.pause(0)
        return next(filter(None, troubles), "")

    def _transfer_from(self, source: Source, versions: Mapping[str, Version]) -> str:
        assert source.stream
        try:
            for version, checksum in self.inbox.fetch(source.stream, versions, self.progress.add):
                self.checksums[version.id] = checksum
        except OSError as error:
            return f"{source.route.name}: {reason(error)}"
        spoilt = [each for id, each in versions.items() if id not in self.checksums]
        self.bad_copies.update((each.id, source.route.name) for each in spoilt)
        if spoilt:
            name = names.shown(spoilt[0].name)
            return f"{source.route.name}: {name} keeps changing, or cannot be read whole"
        return ""

    # Afterwards.

    def _may_be_partial(self, outcome: Outcome) -> bool:
        """Whether there may be files on a node that was not reached, or where it cannot read."""
        is_latest = outcome.choice.round.attempt >= self.wish.last_attempt
        lacks = outcome.choice.lacks_a_disk or outcome.gone or not is_latest
        return bool((outcome.unreached and lacks) or outcome.unreadable)

    def _conclude(self, outcome: Outcome) -> None:
        tally, wish = self.tally, self.wish
        outcome.is_final = wish.has_ended and not (outcome.left or self._may_be_partial(outcome))
        if outcome.is_final:
            if tally.final_for < wish.start or outcome.fetched:
                tally.has_lost_files = outcome.lacks_a_disk
            tally.final_for = wish.start
            asked = {source.start for source in self.sources.all}
            silent = {each.start for each in outcome.unreached if each.route.keeps_files}
            tally.kept_by = tuple(sorted({*tally.kept_by} - asked | silent))
            for source in self.sources.answering:
                tally.note_emptied(source.route, source.start)
        if wish.has_ended:
            files = merge.contents(outcome.left.values()).values()
            tally.left = f"{names.amount(files)} on {', '.join(outcome.places)}" if files else ""
            tally.save(self.run)

    def _tidy(self) -> None:
        self._empty_the_inbox()
        self.sources.have_copies_dropped()


def _written_at(version: Version) -> int:
    return version.modified


def _is_an_empty_keeper(source: Source) -> bool:
    assert source.holdings
    held = source.holdings
    return source.route.keeps_files and not (held.rounds or held.copies)
