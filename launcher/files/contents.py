"""Read one version's bytes, and write them elsewhere so that only a whole copy gets its name."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from launcher.files.stream import PIECE, Stream
from launcher.model import file_protocol as f
from launcher.model.files import Version

_LEFT_FREE = 64 << 20


@dataclass(slots=True)
class Stamp:
    """What a file was like when it was listed."""

    path: str
    inode: int
    size: int
    modified: int
    may_grow: bool = False

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.lstat(path)
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)

    def fits(self, status: os.stat_result) -> bool:
        if self.may_grow:
            return status.st_ino == self.inode and status.st_size >= self.size
        now = status.st_ino, status.st_size, status.st_mtime_ns
        return now == (self.inode, self.size, self.modified)


class Changed(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.ESTALE, f"{path} changed while it was being copied")


def read(stamp: Stamp | None) -> Iterator[bytes]:
    """Raises OSError, at the latest after the last piece, unless they were that version's."""
    if stamp is None:
        raise FileNotFoundError(errno.ENOENT, "there is no such version here")
    descriptor = os.open(stamp.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        left = stamp.size
        while left and (piece := os.read(descriptor, min(left, PIECE))):
            left -= len(piece)
            yield piece
        if left or not stamp.fits(os.fstat(descriptor)):
            raise Changed(stamp.path)
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def copy(stamp: Stamp | None, target: str) -> str:
    """Returns the checksum. After an OSError there is no `target`."""
    digest, partial = hashlib.sha256(), f"{target}.part"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            for piece in read(stamp):
                digest.update(piece)
                file.write(piece)
    except OSError:
        if os.path.exists(partial):
            os.unlink(partial)
        raise
    os.rename(partial, target)
    return digest.hexdigest()


def checksum(path: str) -> str:
    digest = hashlib.sha256()
    for piece in read(Stamp.of(path)):
        digest.update(piece)
    return digest.hexdigest()


def room_in(folder: str | os.PathLike[str]) -> int:
    """How many bytes we may use there. The rest is for logs and reports."""
    return max(0, shutil.disk_usage(folder).free - _LEFT_FREE)


def _uncounted(size: int) -> None:
    pass


class Inbox:
    """A folder in which versions arrive. Each is named by its id. One that was cut off is
    continued the next time, and none is returned before its checksum has been found right."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        os.makedirs(self.folder, 0o700, exist_ok=True)

    def path(self, id: str) -> str:
        if not id.isalnum():
            raise OSError(errno.EINVAL, f"{id!r} is not the id of a file")
        return f"{self.folder}/{id}.part"

    def offsets(self, versions: Iterable[Version]) -> dict[str, int]:
        begun = set(os.listdir(self.folder))
        return {
            each.id: min(os.path.getsize(self.path(each.id)), each.size)
            for each in versions
            if f"{each.id}.part" in begun
        }

    def receive(
        self,
        stream: Stream,
        version: Version,
        offset: int,
        count: Callable[[int], None] = _uncounted,
    ) -> str | None:
        """Returns the checksum of the file at `path`, or None if the sender lacks it or it is
        damaged. `count` is told of each piece's size."""
        path, digest, size = self.path(version.id), hashlib.sha256(), offset
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | (0 if offset else os.O_TRUNC), 0o600)

        def take(piece: bytes) -> None:
            nonlocal size
            size += len(piece)
            if size > version.size:
                raise ConnectionError(f"it sent more of {version.name} than there is")
            digest.update(piece)
            write_all(descriptor, piece)
            count(len(piece))

        try:
            if offset:
                os.ftruncate(descriptor, offset)
                while piece := os.read(descriptor, PIECE):
                    digest.update(piece)
            theirs = stream.receive_contents(take)
        finally:
            os.close(descriptor)
        ours = digest.hexdigest()
        if size == version.size and theirs == ours and version.checksum in ("", ours):
            return ours
        os.unlink(path)
        return None

    def fetch(
        self,
        stream: Stream,
        versions: Mapping[str, Version],
        count: Callable[[int], None] = _uncounted,
    ) -> Iterator[tuple[Version, str]]:
        """Each version that has arrived whole, with its checksum. Go through all of them."""
        offsets = self.offsets(versions.values())
        stream.send(f.Get(tuple(versions), offsets))
        count(sum(offsets.values()))
        for id, version in versions.items():
            if checksum := self.receive(stream, version, offsets.get(id, 0), count):
                yield version, checksum


def checksums(stream: Stream, ids: Iterable[str]) -> dict[str, str]:
    """Have the other end read these, and send nothing of them. Those that it lacks are left out."""
    ids = tuple(ids)
    stream.send(f.Get(ids, only_checksums=True))
    found = {id: stream.receive_contents(lambda piece: None) for id in ids}
    return {id: checksum for id, checksum in found.items() if checksum}


def put(
    stream: Stream,
    versions: Iterable[Version],
    stamp_of: Callable[[str], Stamp | None],
    count: Callable[[int], None] = _uncounted,
) -> None:
    """Give the other end a copy of each that it lacks. Raises OSError or Refusal."""

    def counted(pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            count(len(piece))
            yield piece

    wanted = stream.ask(f.Put(tuple(versions)), f.Wanted)
    for id in wanted.ids:
        stream.send_contents(counted(read(stamp_of(id))), wanted.offsets.get(id, 0))
    stream.writer.flush()
    stream.expect(f.Done)


def set_mode_and_time(path: str, version: Version) -> None:
    os.chmod(path, version.mode & 0o777)
    os.utime(path, ns=(version.modified, version.modified))
