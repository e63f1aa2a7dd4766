"""An archive of code that is made of pieces, so that a node can take some from older archives.

It is an ordinary gzipped tar file, for gzip lets streams follow one another:

    PIECE ...    each is compressed by itself, so the same contents always give the same bytes
    INDEX        the checksum of all that precedes it, and then each piece's checksum and size
    FOOTER       the size of INDEX

The last two come after the end of the tar file, where no reader of that looks.
"""

import dataclasses
import hashlib
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

LARGEST_PIECE = 1 << 20
"""Before it is compressed."""

_GZIP = 31
_ENTRY = struct.Struct("!8sI")
"""A short checksum will do, because it only finds a piece. The whole archive has a long one."""
_LONG = hashlib.sha256().digest_size
_FOOTER = struct.Struct("!8sI")
_MARK = b"pieces 1"
_LARGEST_INDEX = 64 << 20

Span = tuple[int, int]
"""An offset in the archive, and a size."""


def _compressed(data: bytes, level: int = 4) -> bytes:
    packer = zlib.compressobj(level, wbits=_GZIP)
    return packer.compress(data) + packer.flush()


def _footer(size_of_the_index: int) -> bytes:
    return _compressed(_FOOTER.pack(_MARK, size_of_the_index), level=0)


_FOOTER_SIZE = len(_footer(0))


def checksum(piece: bytes) -> bytes:
    return hashlib.sha256(piece).digest()[:8]


def write(contents: Iterable[bytes], archive: IO[bytes]) -> None:
    """Make a piece of each of `contents`, which together are a tar file."""
    whole, entries = hashlib.sha256(), bytearray()
    for each in contents:
        piece = _compressed(each)
        archive.write(piece)
        whole.update(piece)
        entries += _ENTRY.pack(checksum(piece), len(piece))
    index = _compressed(whole.digest() + entries)
    archive.write(index + _footer(len(index)))


@dataclasses.dataclass(frozen=True)
class Index:
    packed: bytes
    """The end of the archive, from INDEX on."""
    checksum: bytes
    entries: bytes

    @classmethod
    def unpack(cls, packed: bytes) -> "Index":
        """Raises ValueError if it is damaged."""
        text = _decompressed(packed)
        if len(text) < _LONG or (len(text) - _LONG) % _ENTRY.size:
            raise ValueError("its index is cut short")
        return cls(packed, text[:_LONG], text[_LONG:])

    @classmethod
    def of(cls, archive: IO[bytes]) -> "Index":
        """Raises ValueError if it has none, or that is damaged."""
        end = archive.seek(0, os.SEEK_END)
        archive.seek(max(0, end - _FOOTER_SIZE))
        footer = _decompressed(archive.read(_FOOTER_SIZE))
        mark, size = _FOOTER.unpack(footer) if len(footer) == _FOOTER.size else (b"", 0)
        if mark != _MARK or size > min(end - _FOOTER_SIZE, _LARGEST_INDEX):
            raise ValueError("it has no index")
        archive.seek(end - _FOOTER_SIZE - size)
        return cls.unpack(archive.read(size + _FOOTER_SIZE))

    def __len__(self) -> int:
        return len(self.entries) // _ENTRY.size

    def pieces(self) -> Iterator[tuple[bytes, Span]]:
        """Each one's checksum and place, in their order."""
        offset = 0
        for short, size in _ENTRY.iter_unpack(self.entries):
            yield short, (offset, size)
            offset += size

    @property
    def offset(self) -> int:
        """Where it lies in the archive, which is the size of all the pieces."""
        return sum(size for _, size in _ENTRY.iter_unpack(self.entries))

    def describes(self, archive: IO[bytes]) -> bool:
        """Whether the archive has exactly the pieces that this was made for."""
        whole = hashlib.sha256()
        for data in read(archive, [(0, self.offset)]):
            whole.update(data)
        return whole.digest() == self.checksum


def read(archive: IO[bytes], spans: Iterable[Span]) -> Iterator[bytes]:
    """What is in these spans, a little at a time."""
    for offset, size in spans:
        for start in range(offset, offset + size, LARGEST_PIECE):
            archive.seek(start)
            yield archive.read(min(LARGEST_PIECE, offset + size - start))


def _decompressed(data: bytes) -> bytes:
    """The first gzip stream in `data`."""
    unpacker = zlib.decompressobj(_GZIP)
    try:
        text = unpacker.decompress(data, _LARGEST_INDEX)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not unpacker.eof:
        raise ValueError("its index is cut short")
    return text
