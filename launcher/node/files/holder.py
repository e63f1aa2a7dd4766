"""Answer what is asked of a disk that has a job's files. See model/file_protocol.py."""

import contextlib
import dataclasses
import threading

import psutil

from launcher.files import contents, listing, merge
from launcher.files.contents import Changed, Stamp
from launcher.files.stream import Refusal, Stream, admit, dial, reason
from launcher.model import file_protocol as f
from launcher.model.files import Holdings, Part, Version
from launcher.node.files import writers
from launcher.node.files.changes import Present
from launcher.node.files.stash import Ending, Ledger, Stash
from launcher.node.files.workspace import Workspace
from launcher.runs.files import write_file
from launcher.runs.start import Start


class Holder:
    """It serves what it has, and takes copies. Only an agent's also changes the job's files."""

    def __init__(self, workspace: Workspace, host: str, secret: str = "") -> None:
        self.workspace, self.host, self.secret = workspace, host, secret
        self.stash = Stash(workspace.stash)
        self.stamps: dict[str, Stamp] = {}
        """Of the job's own files, by id, as they were last told to anyone."""
        self.receiving = threading.Lock()

    def serve(self, stream: Stream, is_trusted: bool = False) -> None:
        """Until the other end hangs up. One that is not trusted has to prove the job's secret."""
        with contextlib.suppress(OSError), contextlib.closing(stream):
            if not is_trusted:
                admit(stream, self.secret)
            while True:
                self._meet(stream, stream.wait_for_a_request())

    def _meet(self, stream: Stream, request: f.FileMessage) -> None:
        if isinstance(request, f.Get):
            return self._send(stream, request)
        if isinstance(request, f.Put):
            with stream.showing_life():
                self.receiving.acquire()
            try:
                return self._receive(stream, merge.contents(request.versions))
            finally:
                self.receiving.release()
        with stream.showing_life():
            try:
                reply = self.answer(request)
            except (OSError, Refusal) as error:
                is_passing = isinstance(error, Changed) or getattr(error, "is_passing", False)
                reply = f.Failed(reason(error), is_passing)
        stream.send(reply)
        if isinstance(request, f.HandIn):
            self.after_hand_in(request)

    def after_hand_in(self, request: f.HandIn) -> None:
        """Once that has been answered."""

    def answer(self, request: f.FileMessage) -> f.FileMessage:
        match request:
            case f.Tell():
                return self.holdings()
            case f.HandIn():
                self.stash.hand_in(request.rounds, request.parts, request.aside)
                if request.secret:
                    write_file(self.stash.secret_file, request.secret.encode(), private=True)
            case f.Commit() if all(r.order <= request.round.order for r in self.stash.rounds()):
                self.stash.commit(request.round)
                self.stash.drop_copies()
            case f.Spread():
                with contextlib.closing(dial(request.peer, self.secret)) as stream:
                    contents.put(stream, request.versions, self.stamp_of)
            case f.Tidy() if not self._are_ranks_running():
                self.stash.keep_only(())
                self.stash.empty_the_inbox()
                self.stash.fetched_mark.touch()
            case _:
                return f.Failed("it cannot do that now")
        return f.Done()

    # What it has.

    def holdings(self) -> Holdings:
        ledgers, endings = self.stash.ledgers(), self.stash.endings()
        ending, is_live = _together(endings), self._are_ranks_running()
        unreadable: list[str] = []
        present = Present(
            self.workspace,
            self.workspace.listing(unreadable=unreadable),
            ledgers,
            ending.logs,
            ending.host or self.host,
            ending.rank,
        )
        aside = tuple(self._set_aside(present.disk, ending.host or self.host, present.stamps))
        self.stamps = present.stamps
        return Holdings(
            present.disk,
            self.host,
            tuple(self.stash.rounds()),
            (*self._own_parts(present, ledgers, ending, is_live), *self.stash.parts()),
            (*aside, *self.stash.aside()),
            tuple(self.stash.ids()),
            tuple(present.stamps),
            str(self.workspace.top if self.workspace.is_apart else self.workspace.files),
            self.stash.arriving(),
            tuple(filter(None, map(self.workspace.name_of, sorted(unreadable)))),
        )

    def _own_parts(
        self, present: Present, ledgers: list[Ledger], ending: Ending, is_live: bool
    ) -> list[Part]:
        if any(ledger.is_being_installed for ledger in ledgers):
            return []
        unfinished = set(ending.torn)
        if is_live:
            for name, writer in writers.writers(self.workspace, psutil.pids()).items():
                if version := present.versions.get(name):
                    if writer.appends or version.is_log:
                        present.stamps[version.id].may_grow = True
                    else:
                        unfinished.add(name)
        parts = []
        for ledger in ledgers or [Ledger()]:
            part = present.since(ledger, ending.moves, unfinished)
            died_unseen = not (ending.has_ended or is_live) and bool(part.written or part.replaced)
            is_cut = ending.was_cut_short or died_unseen
            parts.append(dataclasses.replace(part, was_cut_short=is_cut, is_live=is_live))
        return parts

    def _set_aside(self, disk: str, host: str, stamps: dict[str, Stamp]) -> list[Version]:
        found = []
        for each in self.workspace.set_aside():
            found.append(listing.version_of(disk, each, str(self.workspace.aside), host))
            if found[-1].kind == "file":
                stamps[found[-1].id] = listing.stamp_of(each)
        return found

    def _are_ranks_running(self) -> bool:
        if all(ending.has_ended for ending in self.stash.endings()):
            return False
        return any(start.nodes.life().is_at_work for start in Start.all(self.workspace.run))

    def stamp_of(self, id: str) -> Stamp | None:
        return self.stash.stamp(id) or self.stamps.get(id)

    # Contents.

    def _send(self, stream: Stream, request: f.Get) -> None:
        copies = set(self.stash.ids())
        for id in request.ids:
            stamp = self.stash.stamp(id) if id in copies else self.stamps.get(id)
            offset = 1 << 62 if request.only_checksums else request.offsets.get(id, 0)
            stream.send_contents(contents.read(stamp), offset)
        stream.writer.flush()

    def _receive(self, stream: Stream, versions: dict[str, Version]) -> None:
        have = set(self.stash.ids())
        wanted = {id: each for id, each in versions.items() if id not in have}
        offsets = self.stash.inbox.offsets(wanted.values())
        count = sum(each.size for each in wanted.values()) - sum(offsets.values())
        try:
            self.stash.check_room(count, self.spare_for(count))
        except OSError as error:
            return stream.send(f.Failed(reason(error)))
        stream.send(f.Wanted(tuple(wanted), offsets))
        reply: f.FileMessage = f.Done()
        for id, version in wanted.items():
            if checksum := self.stash.inbox.receive(stream, version, offsets.get(id, 0)):
                self.stash.take_from_the_inbox(id, checksum)
            else:
                reply = f.Failed(f"{version.name} did not arrive whole", is_passing=True)
        stream.send(reply)

    def spare_for(self, count: int) -> int:
        """How much must stay free, after taking copies of that size."""
        return 0


def _together(endings: list[Ending]) -> Ending:
    """Those of the nodes that share a disk."""
    first = min(endings, key=lambda ending: ending.rank, default=Ending(has_ended=True))
    return dataclasses.replace(
        first,
        has_ended=all(ending.has_ended for ending in endings),
        moves=tuple(sorted((m for each in endings for m in each.moves), key=lambda m: m.time)),
        logs=tuple(name for ending in endings for name in ending.logs),
        torn=tuple(name for ending in endings for name in ending.torn),
        was_cut_short=any(ending.was_cut_short for ending in endings),
    )
