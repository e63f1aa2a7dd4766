"""An agent's disk, as the coordinator commands it: restore, survey, keep and commit."""

import dataclasses
import threading

from launcher.files import contents, merge
from launcher.files.stream import Refusal, dial
from launcher.model import file_protocol as f
from launcher.model.files import Activity, Lag, Part
from launcher.node.files.activity import Watcher
from launcher.node.files.changes import Present
from launcher.node.files.holder import Holder
from launcher.node.files.restoring import Restoring
from launcher.node.files.stash import Ledger
from launcher.node.files.workspace import Workspace


class Member(Holder):
    def __init__(self, workspace: Workspace, host: str, secret: str) -> None:
        super().__init__(workspace, host, secret)
        self.turn: f.Turn = ()
        self.changing = threading.Lock()
        """Held by whatever changes the stash's facts or the job's files."""
        self.restoring: Restoring | None = None
        self.watcher: Watcher | None = None
        """While ranks run here."""
        self.rank = 0
        self.ledger = Ledger()
        self.kept: tuple[Ledger, tuple[str, str]] | None = None
        """For the round that is being made: its ledger, and the watcher's states."""
        self.may_have_stray_copies = False
        """Of a round that was not committed."""
        self.largest_save = 0
        self.lag: Lag | None = None

    def answer(self, request: f.FileMessage) -> f.FileMessage:
        turn: f.Turn = getattr(request, "turn", ())
        if not turn:
            return super().answer(request)
        self.turn = max(self.turn, turn)
        if isinstance(request, f.Survey):
            return self._survey(request)
        if isinstance(request, f.Spread):
            return super().answer(request)
        with self.changing:
            if turn < self.turn:
                raise Refusal("another node now coordinates the job", is_passing=True)
            return self._obey(request)

    def _obey(self, request: f.FileMessage) -> f.FileMessage:
        match request:
            case f.Prepare() | f.Install() if self.watcher:
                raise Refusal("its ranks are still running", is_passing=True)
            case f.Prepare():
                self.restoring = None
                restoring = Restoring(self.workspace, self.stash, request)
                restoring.prepare(lambda peer: dial(peer, self.secret))
                self.restoring = restoring
                return f.Done()
            case f.Install() if self.restoring and self.restoring.order.turn == request.turn:
                restoring, self.restoring, self.kept = self.restoring, None, None
                done = restoring.install()
                self.ledger = self.stash.ledgers()[0]
                return done
            case f.Keep():
                return self._keep(request)
            case f.Commit():
                self._note_the_commit(request.round.id)
        return super().answer(request)

    def _survey(self, request: f.Survey) -> Activity:
        self.lag = request.lag
        if not (watcher := self.watcher):
            return Activity()
        self._make_room_for_the_job()
        watcher.hear_of_others(request.finished_ago)
        return watcher.look()

    def _make_room_for_the_job(self) -> None:
        """The job's next save matters more than our copies of its last."""
        if contents.room_in(self.stash.folder) >= self.largest_save:
            return
        with self.changing:
            described = [each for round in self.stash.rounds() for each in round.versions]
            irreplaceable = merge.ids_of_rivals(merge.without_repeats(described))
            if not irreplaceable.issuperset(self.stash.ids()):
                self.stash.keep_only(irreplaceable)
                raise Refusal("its disk is nearly full, so it has dropped its copies")

    def spare_for(self, count: int) -> int:
        return self.largest_save

    def _keep(self, request: f.Keep) -> Part:
        if not (watcher := self.watcher):
            raise Refusal("its ranks have ended", is_passing=True)
        with watcher.lock:
            activity = watcher.look()
            if activity.state != request.state or activity.busy:
                raise Refusal("files keep changing", is_passing=True)
            found, logs, open_ones = watcher.found, set(watcher.logs), watcher.bystanders
            states, moment = (watcher.state, watcher.logs_state), watcher.listed_at
            moves = [move for move in watcher.moves_so_far() if move.time <= moment]
        present = Present(self.workspace, found, [self.ledger], logs, self.host, self.rank)
        part = present.since(self.ledger, moves, open_ones)
        checksums = self._copy(part, present)
        ledger = present.as_ledger(request.round, moment, self.ledger, open_ones)
        self.stash.forget("ledgers", self.ledger.round)
        self.stash.store_ledger(ledger)
        self.kept = ledger, states
        written = [dataclasses.replace(v, checksum=checksums.get(v.id, "")) for v in part.written]
        return dataclasses.replace(part, written=tuple(written), unfinished=())

    def _copy(self, part: Part, present: Present) -> dict[str, str]:
        new = merge.contents(part.written)
        if self.may_have_stray_copies:
            self.stash.drop_copies(keep=new)
        self.may_have_stray_copies = True
        self.largest_save = max(self.largest_save, sum(each.size for each in new.values()))
        lacking = sum(each.size for id, each in new.items() if id not in self.stash.checksums)
        self.stash.check_room(lacking, self.largest_save)
        # Small files are the likeliest to change again soon.
        by_size = sorted(new.values(), key=lambda each: (each.is_log, each.size))
        try:
            return {each.id: self.stash.add(each.id, present.stamps[each.id]) for each in by_size}
        except FileNotFoundError as error:
            raise contents.Changed(error.filename) from None

    def _note_the_commit(self, round: str) -> None:
        if self.kept and self.kept[0].round == round:
            self.ledger, states = self.kept
            self.kept, self.may_have_stray_copies = None, False
            if watcher := self.watcher:
                watcher.copied = states
                if watcher.moves:
                    watcher.moves.forget_until(self.ledger.time)
