"""The messages that give a node the archive of a job's code, or the parts of it that it lacks."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.model import protocol as p

_AT_ONCE = 1 << 20
_WORTH_ASKING = 64 << 10
"""A smaller archive is sent sooner than a node could say what it lacks."""


class Sender:
    def __init__(self, archive: Path) -> None:
        self.archive, self.size = archive, archive.stat().st_size
        self.offer: p.Offer | None = None
        """None if the archive is to be sent whole."""
        if self.size >= _WORTH_ASKING:
            from launcher.shipping.pieces import Index

            with archive.open("rb") as file:
                self.offer = p.Offer(Index.of(file).packed)

    def whole(self) -> Iterator[p.Code]:
        return self._code([(0, self.size)])

    def answer(self, lacks: p.Lacks) -> Iterator[p.Code]:
        return self._code(zip(lacks.offsets, lacks.sizes, strict=False))

    def _code(self, spans: Iterable[tuple[int, int]]) -> Iterator[p.Code]:
        batch: list[tuple[int, int]] = []
        room = _AT_ONCE
        for offset, size in spans:
            offset, end = max(offset, 0), min(offset + size, self.size)
            while offset < end:
                taken = min(room, end - offset)
                batch.append((offset, taken))
                offset, room = offset + taken, room - taken
                if not room:
                    yield self._read(batch)
                    batch, room = [], _AT_ONCE
        if batch:
            yield self._read(batch)

    def _read(self, spans: list[tuple[int, int]]) -> p.Code:
        data = bytearray()
        with self.archive.open("rb") as file:  # each time, or every node would hold a descriptor
            for offset, size in spans:
                file.seek(offset)
                data += file.read(size)
        return p.Code(bytes(data))
