"""A store in a file, in the format of torch's FileStore so that the two can share one."""

import contextlib
import fcntl
import os
import struct
import threading
from collections import UserDict
from collections.abc import Iterator, MutableMapping

from launcher.store.base import MappingStore, StoreError

# The file is a log of (key, value) records, each part after a 32-bit length. A key is "/name",
# or "-/name" to delete it; torch keeps its own bookkeeping under other keys.
_LENGTH = struct.Struct("=I")
_BOOKKEEPING = (b"/refcount/", b"/cleanup/")


def parse(data: bytes) -> tuple[list[tuple[bytes, bytes]], int]:
    """The whole records in `data`, and how many bytes they take."""
    records: list[tuple[bytes, bytes]] = []
    done = 0
    while True:
        parts, at = [], done
        for _ in range(2):
            if at + 4 > len(data) or at + 4 + (size := _LENGTH.unpack_from(data, at)[0]) > len(
                data
            ):
                return records, done
            parts.append(data[at + 4 : at + 4 + size])
            at += 4 + size
        records.append((parts[0], parts[1]))
        done = at


class _Logged(UserDict[str, bytes]):
    """A mapping that notes its changes as records."""

    changes = b""

    def _note(self, key: str, value: bytes) -> None:
        self.changes += b"".join(_LENGTH.pack(len(part)) + part for part in (key.encode(), value))

    def __setitem__(self, key: str, value: bytes) -> None:
        self._note(f"/{key}", value)
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._note(f"-/{key}", b"")
        del self.data[key]


class FileStore(MappingStore):
    """For processes that see one file system, with working `flock`."""

    def __init__(self, path: str | os.PathLike[str], timeout: float = 300) -> None:
        self.path, self.timeout = os.fspath(path), timeout
        self._data = _Logged()
        self._offset = 0
        self._lock = threading.Lock()
        self.num_keys()

    @contextlib.contextmanager
    def locked(self) -> Iterator[MutableMapping[str, bytes]]:
        try:
            with self._lock, open(self.path, "a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(self._offset)
                records, size = parse(file.read())
                for key, value in records:
                    name = key.partition(b"/")[2].decode(errors="replace")
                    if key.startswith(b"-/"):
                        self._data.data.pop(name, None)
                    elif key.startswith(b"/") and key not in _BOOKKEEPING:
                        self._data.data[name] = value
                self._offset += size
                self._data.changes = b""
                yield self._data
                if self._data.changes:
                    file.truncate(self._offset)  # half a record, from a writer that was killed
                    self._offset += file.write(self._data.changes)
        except OSError as error:
            raise StoreError(f"cannot use {self.path} as a store: {error.strerror}.") from None
