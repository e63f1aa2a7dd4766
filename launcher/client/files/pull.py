"""Fetch a job's files from its nodes.

All arrive in the record first, and are moved to their places together. So a checkpoint is there
whole or not at all, and a transfer that was cut off goes on where it was.
"""

import contextlib
import dataclasses
import os
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from launcher.client.files import home as homes
from launcher.client.files import selection
from launcher.client.files.placing import Placer
from launcher.client.files.progress import Progress
from launcher.client.files.sources import Source, Sources
from launcher.files import contents, listing, merge, names
from launcher.files.choice import Choice, choose
from launcher.files.stream import Refusal, reason
from launcher.model import file_protocol as f
from launcher.model.files import Version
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
    is_final: bool = False


class Pull:
    def __init__(self, run: RunDir, wish: Wish, sources: Sources, progress: Progress) -> None:
        self.run, self.wish, self.sources, self.progress = run, wish, sources, progress
        self.home = homes.load(run)
        self.inbox = contents.Inbox(run.own / "incoming")
        self.checksums: dict[str, str] = {}
        """Of what is whole in the inbox."""
        self.bad_copies: set[tuple[str, str]] = set()
        """Each id, with a source that could not send it whole."""

    def fetch(self, find: Callable[[], Sequence[Source]]) -> Outcome:
        """Raises OSError if the run directory cannot be written, and Interrupted."""
        in_vain, most = 0, 0
        try:
            while True:
                self.sources.open(find())
                outcome = self._try()
                in_vain = 0 if self.progress.done > most else in_vain + 1
                most = max(most, self.progress.done)
                # A pod may have ended, and its keeper have been asked before it had handed in.
                is_in_flux = any(each.route.starts_itself for each in outcome.unreached)
                is_worth_another = outcome.failed or (is_in_flux and not outcome.is_final)
                if not is_worth_another or in_vain >= _MOST_TRIES_IN_VAIN:
                    return outcome
                self.sources.pause(0.2 * in_vain)
        finally:
            self.progress.end()
            self.sources.close()

    def _try(self) -> Outcome:
        home, wish = self.home, self.wish
        outcome = Outcome(self._choose(), unreached=self.sources.unreached)
        targets = self._targets(outcome.choice)
        lacking = {target: each for target, each in targets.items() if self._lacks(target, each)}
        where = self._where_each_is()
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
                if not (outcome.left or outcome.gone or self._may_be_partial(outcome)):
                    placer.remove_all_but(targets)
                placer.place(wanted, self.checksums)
                outcome.fetched, outcome.displaced = wanted, placer.displaced
                self.checksums.clear()
                self._conclude(outcome)
        finally:
            homes.save(self.run, home)
        if outcome.is_final and wish.has_ended:
            self._tidy()
        return outcome

    # What there is.

    def _choose(self) -> Choice:
        held = [source.holdings for source in self.sources.answering if source.holdings]
        may_go_back = self.wish.has_ended and not self.wish.has_succeeded
        choice, known = choose(held, secrets.token_hex(8), may_go_back), self.home.round
        if not held or choice.round.order < known.order or self.home.final_for >= self.wish.start:
            is_a_node_asked = any(not each.route.keeps_files for each in self.sources.all)
            is_news = self.home.final_for < self.wish.start and not held
            return Choice(
                known, lacks_a_disk=is_news and (is_a_node_asked or bool(self.sources.unreached))
            )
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
        groups, where = homes.rivals(versions), self._where_each_is()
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
        aside = [v for each in self.sources.answering if each.holdings for v in each.holdings.aside]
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
        """Whether a node that was not reached may know of files that the others do not."""
        is_latest = outcome.choice.round.attempt >= self.wish.last_attempt
        lacks = outcome.choice.lacks_a_disk or outcome.gone or not is_latest
        return bool(outcome.unreached and lacks)

    def _conclude(self, outcome: Outcome) -> None:
        home, wish = self.home, self.wish
        outcome.is_final = wish.has_ended and not (outcome.left or self._may_be_partial(outcome))
        if outcome.is_final:
            home.final_for = wish.start
            asked = {source.start for source in self.sources.all}
            silent = {each.start for each in outcome.unreached if each.route.keeps_files}
            home.kept_by = tuple(sorted({*home.kept_by} - asked | silent))
            for source in self.sources.all:
                if not source.trouble:
                    home.note_emptied(source.route, source.start)
        if wish.has_ended:
            files = merge.contents(outcome.left.values()).values()
            home.left = f"{names.amount(files)} on {', '.join(outcome.places)}" if files else ""

    def _tidy(self) -> None:
        for name in os.listdir(self.inbox.folder):
            if name.endswith(".part"):
                os.unlink(f"{self.inbox.folder}/{name}")
        for source in self.sources.answering:
            with contextlib.suppress(OSError, Refusal):
                if source.stream:
                    source.stream.ask(f.Tidy(), f.Done)
