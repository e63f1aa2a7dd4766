"""Watch the job's files while this node's ranks run: is a save under way, and was one cut short?

An open file is one of three things. A *log* only grows, so any beginning of it will do. A
*bystander* has stayed open while later files were finished, so it is no part of their save.
Any other is being saved.
"""

import contextlib
import hashlib
import math
import os
import signal
import stat
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher.files import kinds
from launcher.files.listing import Found
from launcher.model.evidence import RankEvidence
from launcher.model.files import LONG_AGO, Activity, Move
from launcher.node.files import writers
from launcher.node.files.moves import Moves
from launcher.node.files.stash import Ending
from launcher.node.files.workspace import Workspace
from launcher.node.files.writers import Writer
from launcher.worker.threads import is_for_saving

_TO_BE_A_BYSTANDER = 3
_GROWTHS_OF_A_LOG, _AGE_OF_A_LOG = 3, 5
_FAST_GROWTH = 1 << 20
_FOR_A_DEATH_TO_SHOW = 3
_LONGEST_PAUSE_IN_A_SAVE = 300
_JUST_BEFORE_THE_END = 2
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


@dataclass(frozen=True)
class Ranks:
    """What the watcher needs to know of them. These are called in its own threads."""

    pids: Callable[[], list[int]]
    saving: Callable[[], dict[int, bool]]
    """For each rank that answers, whether it is in a function that saves."""
    have_failed: Callable[[], bool]


@dataclass
class _File:
    stamp: tuple[int, int, int] = (0, 0, 0)
    """Its inode, size and time."""
    end: bytes = b""
    growths: int = 0
    """How often in a row it was found longer, with what it had before."""
    finished_size: int | None = None
    """As it was when last seen closed. None if it never was."""
    changed_at: float = -math.inf
    grew_fast_at: float = -math.inf
    writer: Writer | None = None
    opened_at: float = 0
    outlasted_at: float = -math.inf
    """When a file was last finished, by anyone and on any node, while this one was seen open."""
    closed_after: float = -math.inf
    """The earliest that it can last have been closed."""
    abandoned_at: float | None = None
    """Its writer has died without being seen to close it."""


class Watcher:
    def __init__(self, workspace: Workspace, ranks: Ranks, has_peers: bool) -> None:
        """Make it before the ranks start."""
        self.workspace, self.ranks = workspace, ranks
        self.lock = threading.RLock()
        self.files: dict[str, _File] = {}
        self.logs: set[str] = set()
        self.found: dict[str, Found] = {}
        self.listed_at = self.moved_at = 0
        self.bystanders: set[str] = set()
        self.saving: set[int] = set()
        self.saving_when_stopped: set[int] | None = None
        self.stopped_at = math.inf
        self.state = self.logs_state = ""
        self.changed_at = self.finished_at = self.looked_at = -math.inf
        self.finished_elsewhere_at = self.heard_at = self.last_listing_began_at = -math.inf
        self.moves: Moves | None = None
        if has_peers:
            with contextlib.suppress(OSError):
                self.moves = Moves(workspace)
        self.copied = self._list()
        """The two states as of the last round."""
        self.changed_at = self.finished_at = -math.inf
        for file in self.files.values():
            file.changed_at = -math.inf

    def moves_so_far(self) -> list[Move]:
        return self.moves.so_far() if self.moves else []

    def hear_of_others(self, finished_ago: float) -> None:
        """That many seconds before this was said, a file was finished on some node. It may have
        been long on its way, so we count from the last time that we heard."""
        finished_at, self.heard_at = self.heard_at - finished_ago, time.monotonic()
        self.finished_elsewhere_at = max(self.finished_elsewhere_at, finished_at)

    def look(self) -> Activity:
        with self.lock:
            began = time.thread_time()
            state, logs_state = self._list()
            now = self.looked_at = time.monotonic()
            finished_at = max(self.finished_at, self._finished_by_helpers_at(now))
            for file in self.files.values():
                if file.writer:
                    file.outlasted_at = max(
                        file.outlasted_at, finished_at, self.finished_elsewhere_at
                    )
            self.bystanders = {name for name in self.files if self._is_a_bystander(name, now)}
            has_changed, busy = state != self.copied[0], self._file_being_saved(now)
            if has_changed or busy or self.saving:
                answers = self.ranks.saving()
                self.saving = {n for n in {*self.saving, *answers} if answers.get(n, True)}
                still = sorted(self.saving & answers.keys())
                if still and now - self.changed_at < _LONGEST_PAUSE_IN_A_SAVE:
                    busy = busy or f"rank {still[0]} is saving"
            if not self._job_goes_on(now):
                return Activity()
            return Activity(
                state,
                has_changed,
                have_logs_grown=logs_state != self.copied[1],
                quiet_for=min(now - self.changed_at, LONG_AGO),
                finished_ago=min(now - finished_at, LONG_AGO),
                busy=busy,
                took=time.thread_time() - began,
            )

    def _job_goes_on(self, now: float) -> bool:
        return self.stopped_at > now and not self.ranks.have_failed()

    def _list(self) -> tuple[str, str]:
        folders: list[str] = []
        began_at = time.monotonic()
        self.moves_so_far()  # so that each has a time before the listing's
        self.listed_at, self.found = time.time_ns(), self.workspace.listing(folders)
        if self.moves:
            self.moves.watch(folders)
        open_now, now = writers.writers(self.workspace, self.ranks.pids()), time.monotonic()
        self.files = {name: self.files.get(name) or _File() for name in self.found}
        finished, logs = [], []
        for name, (_, path, status) in self.found.items():
            file = self.files[name]
            if stat.S_ISDIR(status.st_mode):
                finished.append((name, file.stamp))
                continue
            self._follow(name, path, status, open_now.get(name), now)
            if name in self.logs:
                logs.append((name, file.stamp))
            elif not file.writer:
                finished.append((name, file.stamp))
        self.moved_at = max([self.moved_at, *(move.time for move in self.moves_so_far()[-1:])])
        state = _digest([finished, self.moved_at])
        if state != self.state:
            self.changed_at = now
        self.state, self.logs_state = state, _digest(logs)
        self.last_listing_began_at = began_at
        return self.state, self.logs_state

    def _follow(
        self, name: str, path: str, status: os.stat_result, writer: Writer | None, now: float
    ) -> None:
        file, stamp = self.files[name], (status.st_ino, status.st_size, status.st_mtime_ns)
        if stamp == file.stamp and not writer and not file.writer:
            return
        was_closed, ended_a_line = file.writer is None, file.end.endswith(b"\n")
        if writer and was_closed:
            file.opened_at, file.abandoned_at = now, None
        elif file.writer and not writer and not writers.is_alive(file.writer.pid):
            file.abandoned_at = now
        elif stamp != file.stamp:
            file.abandoned_at = None
        file.writer = writer
        if name not in self.logs and stamp != file.stamp:
            self._measure_growth(file, path, stamp, now)
        file.stamp = stamp
        if writer:
            is_old = file.finished_size is None and now - file.opened_at >= _AGE_OF_A_LOG
            has_lines = file.growths >= _GROWTHS_OF_A_LOG and kinds.is_lines_of_text(file.end)
            is_log = writer.appends or (is_old and has_lines)
        else:
            # Not `now`: looks can be far apart, and it may belong with a file that is still open.
            written_at = now - max(0, time.time() - status.st_mtime)
            file.closed_after = max(self.last_listing_began_at, written_at)
            is_log = was_closed and file.growths >= (1 if ended_a_line else _GROWTHS_OF_A_LOG)
        if is_log or kinds.has_a_logs_name(name):
            self.logs.add(name)
        elif not writer and name not in self.logs and file.abandoned_at is None:
            self.finished_at = max(self.finished_at, file.closed_after)
            if self._job_goes_on(now):
                file.finished_size, file.growths = status.st_size, file.growths * was_closed

    def _measure_growth(
        self, file: _File, path: str, stamp: tuple[int, int, int], now: float
    ) -> None:
        (inode, size, _), is_first_listing = file.stamp, not self.state
        has_grown = stamp[0] == inode and stamp[1] > size > 0
        is_same_so_far = has_grown and bool(file.end) and kinds.end_of(path, size) == file.end
        file.growths = file.growths + 1 if is_same_so_far else 0
        file.end = b"" if is_first_listing else kinds.end_of(path, stamp[1])
        file.changed_at = now
        if stamp[1] - size > _FAST_GROWTH:
            file.grew_fast_at = now

    def _finished_by_helpers_at(self, now: float) -> float:
        """If the job goes on, a writer that has gone is taken for a helper, such as `cp`. It may
        have been killed instead, so that is no proof for a file which is no longer open."""
        times = (
            file.closed_after
            for name, file in self.files.items()
            if file.abandoned_at and now - file.abandoned_at >= _FOR_A_DEATH_TO_SHOW
            if name not in self.logs
        )
        return max(times, default=-math.inf) if self._job_goes_on(now) else -math.inf

    def _is_a_bystander(self, name: str, now: float) -> bool:
        file = self.files[name]
        if not file.writer or name in self.logs or now - file.grew_fast_at < _TO_BE_A_BYSTANDER:
            return False
        return self._was_open_long_before_others(file)

    def _was_open_long_before_others(self, file: _File) -> bool:
        finished_at = max(self.finished_at, file.outlasted_at)
        return finished_at - file.opened_at >= _TO_BE_A_BYSTANDER

    def _file_being_saved(self, now: float) -> str:
        for name, file in self.files.items():
            may_be_torn = file.abandoned_at and now - file.abandoned_at < _FOR_A_DEATH_TO_SHOW
            if (file.writer or may_be_torn) and name not in self.logs:
                if name not in self.bystanders:
                    return f"{name.partition('/')[2]} is open for writing"
        return ""

    # The end of the attempt.

    def before_the_signal(self) -> None:
        """Only the first call counts. No copies are made from then on."""
        with self.lock:
            if self.saving_when_stopped is None:
                self.look()
                self.stopped_at, self.saving_when_stopped = time.monotonic(), set(self.saving)

    def go_on(self) -> None:
        """That was for one gang, which now restarts with the files as they are."""
        self.stopped_at, self.saving_when_stopped = math.inf, None

    def ending(self, ranks: Sequence[RankEvidence], node_rank: int, host: str) -> Ending:
        """Once all the ranks' processes are gone."""
        with self.lock:
            self._list()
            moves = self.moves_so_far()
            if self.moves:
                self.moves.close()
            failed = [rank for rank in ranks if rank.exit_code or rank.error]
            torn = [name for name in self.files if failed and self._is_torn(name, failed)]
            has_saved = self.state != self.copied[0]
            is_cut = bool(torn) or (has_saved and any(map(self._died_saving, failed)))
            return Ending(
                True, tuple(moves), tuple(self.logs), tuple(torn), is_cut, node_rank, host
            )

    def _died_saving(self, rank: RankEvidence) -> bool:
        # A handler that saves and then exits may well do so from a function called `save`.
        frames = [frame for frame in rank.exit_stack if not frame.user]
        frames += rank.error.frames if rank.error else ()
        if any(is_for_saving(frame.function) for frame in frames):
            return True
        if rank.exit_code in _KILLED:
            return rank.rank in self.saving
        return _died_at_once(rank) and rank.rank in (self.saving_when_stopped or ())

    def _is_torn(self, name: str, failed: Sequence[RankEvidence]) -> bool:
        file, (_, path, status) = self.files[name], self.found[name]
        if name in self.logs or file.changed_at < 0 or not stat.S_ISREG(status.st_mode):
            return False
        if (is_whole := kinds.is_whole(path)) is not None:
            return not is_whole
        if file.abandoned_at is not None:
            return self._was_torn_from_its_writer(file, failed)
        ended_at = min(self.stopped_at, time.monotonic())
        if file.changed_at < ended_at - _JUST_BEFORE_THE_END:
            return False
        earlier_size = file.finished_size if any(map(_died_at_once, failed)) else 0
        return kinds.looks_cut_off(path, status.st_size, earlier_size or 0)

    def _was_torn_from_its_writer(self, file: _File, failed: Sequence[RankEvidence]) -> bool:
        if file.opened_at > self.stopped_at:
            # A handler has opened it, and has had its time unless it was killed.
            return any(rank.exit_code in _KILLED for rank in failed)
        if not any(map(_died_at_once, failed)):
            return False
        if file.finished_size is not None:
            return True
        is_text = kinds.is_lines_of_text(file.end) and file.end.endswith(b"\n")
        return not (self._was_open_long_before_others(file) or is_text)


def _died_at_once(rank: RankEvidence) -> bool:
    """By a signal, perhaps behind a shell, and so without closing its files."""
    code = rank.exit_code or 0
    return code < 0 or (code > 128 and not rank.exit_stack)


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
