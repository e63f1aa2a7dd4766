"""Put together the archive of a job's code from what earlier runs have, and what the client sends.

Pieces come from the archives that the runs keep, and never from the files that ranks work among.
Each is checked and copied before the client is told what is lacking. So it does not matter what
happens to an earlier run afterwards, and one that is damaged or gone only means that more is sent.
"""

import contextlib
import os
import stat
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir
from launcher.shipping import pieces
from launcher.shipping.pieces import Index, Span

_MOST_PIECES_LOOKED_AT = 1_000_000
"""It bounds the time that a host with very many runs takes to look for a new file."""


class Incoming:
    def __init__(self, run: RunDir) -> None:
        self.workspace = Workspace(run)
        self.archive: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        self.index: Index | None = None
        """None if the archive comes whole."""
        self.gaps: deque[Span] = deque()
        """In the order in which the client fills them."""
        self.has_asked_again = False

    def hear(self, message: p.Offer | p.Code | p.Order) -> p.Lacks | None:
        """Returns what to ask the client for. If that is None for an order, `archive` is complete.

        Raises LaunchError if it never will be.
        """
        try:
            match message:
                case p.Offer():
                    return self._take_from_earlier_runs(Index.unpack(message.index))
                case p.Code():
                    self._fill(message.data)
                    return None
                case p.Order():
                    return self._check()
        except ValueError as error:
            raise LaunchError(
                f"the code that was sent is damaged: {error}. Submit again."
            ) from None
        except OSError as error:
            raise LaunchError(
                f"cannot write the code to {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, or set TMPDIR in backend.setup"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it tries again to write what there was no room for
            self.archive.close()

    def _take_from_earlier_runs(self, wanted: Index) -> p.Lacks:
        self.index = wanted
        self._write(wanted.offset, wanted.packed)
        lacking: dict[bytes, list[Span]] = defaultdict(list)
        for checksum, span in wanted.pieces():
            lacking[checksum].append(span)
        for earlier, index in _earlier_archives(self.workspace):
            for checksum, span in index.pieces():
                if checksum in lacking and (piece := _intact(earlier, span, checksum)):
                    for offset, _ in lacking.pop(checksum):
                        self._write(offset, piece)
            if not lacking:
                break
        return self._ask_for(sorted(span for spans in lacking.values() for span in spans))

    def _ask_for(self, spans: list[Span]) -> p.Lacks:
        self.gaps = _joined(spans)
        offsets = tuple(offset for offset, _ in self.gaps)
        return p.Lacks(offsets, tuple(size for _, size in self.gaps))

    def _fill(self, data: bytes) -> None:
        if self.index is None:
            self.archive.write(data)
            return
        used = 0
        while used < len(data) and self.gaps:
            offset, size = self.gaps.popleft()
            part = data[used : used + size]
            self._write(offset, part)
            used += len(part)
            if len(part) < size:
                self.gaps.appendleft((offset + len(part), size - len(part)))

    def _check(self) -> p.Lacks | None:
        self.archive.flush()
        if self.index is None or self.index.describes(self.archive):
            return None
        if self.has_asked_again:
            raise ValueError("its checksum is wrong")
        self.has_asked_again = True
        return self._ask_for([(0, self.index.offset)])

    def _write(self, offset: int, data: bytes) -> None:
        self.archive.seek(offset)
        self.archive.write(data)


def _earlier_archives(workspace: Workspace) -> Iterator[tuple[IO[bytes], Index]]:
    """The likeliest first. Each is open until the next is asked for."""
    room = _MOST_PIECES_LOOKED_AT
    for path in _paths(workspace):
        try:
            archive = open(path, "rb")  # noqa: SIM115 (only opening it may fail quietly)
        except OSError:
            continue
        with archive:
            try:
                index = Index.of(archive)
            except (OSError, ValueError):
                continue
            yield archive, index
        room -= len(index)
        if room <= 0:
            return


def _paths(workspace: Workspace) -> list[Path]:
    """That of this run, if it is resumed, and then those of our user's other runs, newest first."""
    runs = [workspace.top]
    if workspace.is_apart:
        with contextlib.suppress(OSError):
            runs = list(workspace.top.parent.iterdir())
    found = []
    for run in runs:
        path = run / workspace.archive.name
        with contextlib.suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                found.append((run == workspace.top, status.st_mtime_ns, path))
    return [path for _, _, path in sorted(found, reverse=True)]


def _intact(archive: IO[bytes], span: Span, checksum: bytes) -> bytes | None:
    offset, size = span
    if size > 2 * pieces.LARGEST_PIECE:
        return None
    try:
        archive.seek(offset)
        piece = archive.read(size)
    except OSError:
        return None
    return piece if pieces.checksum(piece) == checksum else None


def _joined(spans: list[Span]) -> deque[Span]:
    joined: deque[Span] = deque()
    for offset, size in spans:
        if joined and sum(joined[-1]) == offset:
            start, so_far = joined.pop()
            joined.append((start, so_far + size))
        else:
            joined.append((offset, size))
    return joined
