"""The interface of every store, and the two that need no I/O."""

import abc
import contextlib
import re
import threading
import time
from collections.abc import Iterator, MutableMapping, Sequence
from typing import TypeVar

from launcher.errors import LaunchError

_Self = TypeVar("_Self", bound="Store")
_NUMBER = re.compile(rb"\s*[-+]?[0-9]{1,64}")


class StoreError(LaunchError):
    """The store cannot be reached, or cannot do what was asked."""


class StoreTimeout(StoreError, TimeoutError):
    """A key did not appear in time."""


def as_bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def add_to(value: bytes | None, amount: int) -> int:
    """As torch does it: the leading decimal number, in 64 bits. ValueError if there is none."""
    if value and len(value) < 18 and value.isdigit() and -(2**62) < amount < 2**62:
        return int(value) + amount  # the usual counter, which cannot overflow
    number = _NUMBER.match(b"0" if value is None else value)
    if not number or not -(2**63) <= (old := int(number[0])) < 2**63:
        raise ValueError("its value is not a number")
    return (old + amount + 2**63) % 2**64 - 2**63


class Store(abc.ABC):
    timeout: float = 300
    """Seconds that `get` and `wait` block by default."""

    @abc.abstractmethod
    def set(self, key: str, value: bytes | str) -> None: ...

    @abc.abstractmethod
    def get(self, key: str) -> bytes:
        """Block until the key exists, or raise StoreTimeout."""

    @abc.abstractmethod
    def add(self, key: str, amount: int) -> int:
        """Add to a counter, which starts at 0 and is kept as a decimal string."""

    @abc.abstractmethod
    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        """Set the key if it holds `expected`, or is missing and `expected` is empty. Returns what
        it then holds, or `expected` if it is still missing."""

    @abc.abstractmethod
    def check(self, keys: Sequence[str]) -> bool:
        """Whether all the keys exist."""

    @abc.abstractmethod
    def delete_key(self, key: str) -> bool:
        """Returns whether the key existed."""

    @abc.abstractmethod
    def num_keys(self) -> int: ...

    def wait(self, keys: Sequence[str], timeout: float | None = None) -> None:
        """Block until all the keys exist, or raise StoreTimeout."""
        timeout = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        while not self.check(keys):
            if time.monotonic() >= deadline:
                raise StoreTimeout(f"{', '.join(keys)} did not appear within {timeout:g} s.")
            time.sleep(0.005)

    def close(self) -> None:  # noqa: B027 - most stores hold nothing open
        """Let go of the store. Its keys stay."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class MappingStore(Store):
    """A store made of a mapping and a lock."""

    @abc.abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[MutableMapping[str, bytes]]: ...

    def set(self, key: str, value: bytes | str) -> None:
        with self.locked() as data:
            data[key] = as_bytes(value)

    def get(self, key: str) -> bytes:
        while True:
            self.wait([key])
            with self.locked() as data:
                if key in data:
                    return data[key]

    def add(self, key: str, amount: int) -> int:
        with self.locked() as data:
            try:
                total = add_to(data.get(key), amount)
            except ValueError as error:
                raise StoreError(f"cannot add to {key}: {error}.") from None
            data[key] = b"%d" % total
            return total

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        with self.locked() as data:
            if data.get(key, b"") == as_bytes(expected):
                data[key] = as_bytes(desired)
            return data.get(key, as_bytes(expected))

    def check(self, keys: Sequence[str]) -> bool:
        with self.locked() as data:
            return all(key in data for key in keys)

    def delete_key(self, key: str) -> bool:
        with self.locked() as data:
            return data.pop(key, None) is not None

    def num_keys(self) -> int:
        with self.locked() as data:
            return len(data)


class HashStore(MappingStore):
    """For the threads of one process."""

    def __init__(self, timeout: float = 300) -> None:
        self.timeout = timeout
        self._data: dict[str, bytes] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[MutableMapping[str, bytes]]:
        with self._lock:
            yield self._data


class PrefixStore(Store):
    """The keys of another store that start with `prefix/`. `num_keys` counts all of its keys."""

    def __init__(self, prefix: str, store: Store) -> None:
        self.prefix, self.store, self.timeout = prefix, store, store.timeout

    def _key(self, key: str) -> str:
        return f"{self.prefix}/{key}"

    def set(self, key: str, value: bytes | str) -> None:
        self.store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.store.get(self._key(key))

    def add(self, key: str, amount: int) -> int:
        return self.store.add(self._key(key), amount)

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        return self.store.compare_set(self._key(key), expected, desired)

    def check(self, keys: Sequence[str]) -> bool:
        return self.store.check([self._key(key) for key in keys])

    def wait(self, keys: Sequence[str], timeout: float | None = None) -> None:
        timeout = self.timeout if timeout is None else timeout
        self.store.wait([self._key(key) for key in keys], timeout)

    def delete_key(self, key: str) -> bool:
        return self.store.delete_key(self._key(key))

    def num_keys(self) -> int:
        return self.store.num_keys()
