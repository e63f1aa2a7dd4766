"""The wire protocol of torch's TCPStore: bytes in, queries out. No sockets here."""

import enum
import struct
from collections.abc import Callable, Iterator
from typing import Any

MAGIC = 0x3C85F7CE
MAX_KEY = 8 * 1024
MAX_VALUE = 64 * 1024 * 1024
MAX_KEYS = 128 * 1024
MAX_QUERY = 256 * 1024 * 1024
READY, NOT_READY = STOP_WAITING, WAIT_CANCELED = b"\0", b"\1"
INT64 = struct.Struct("=q")
_UINT32, _UINT64 = struct.Struct("=I"), struct.Struct("=Q")

Query = enum.IntEnum(
    "Query",
    "VALIDATE SET COMPARE_SET GET ADD CHECK WAIT GETNUMKEYS DELETE_KEY APPEND MULTI_GET MULTI_SET "
    "CANCEL_WAIT PING QUEUE_PUSH QUEUE_POP QUEUE_LEN LIST_KEYS BARRIER",
    start=0,
)
# What follows each query's first byte: u is 32 bits, i is 64, k a key, v a value,
# K a counted list of keys and P a counted list of key-value pairs.
_FIELDS = tuple("u,kv,kvv,k,ki,K,K,,k,kv,K,P,,u,kv,k,k,,ki".split(","))  # noqa: SIM905


class ProtocolError(Exception):
    pass


def sized(data: bytes) -> bytes:
    return _UINT64.pack(len(data)) + data


def encode(query: int, *arguments: Any) -> bytes:
    parts = [bytes([query])]
    for field, argument in zip(_FIELDS[query], arguments, strict=True):
        if field in "KP":
            flat = argument if field == "K" else [part for pair in argument for part in pair]
            parts += [_UINT64.pack(len(argument)), *map(sized, flat)]
        else:
            parts.append({"u": _UINT32.pack, "i": INT64.pack}.get(field, sized)(argument))
    return b"".join(parts)


class _Incomplete(Exception):
    def __init__(self, reach: int) -> None:
        self.reach = reach
        """How far the data must go, at least."""


class Parser:
    """Memory grows with the bytes that have arrived, never with the size that they claim."""

    __slots__ = ("buffer", "needed", "validated")

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.needed = 1
        self.validated = False

    def feed(self, data: bytes) -> Iterator[tuple[int, tuple[Any, ...]]]:
        if self.buffer:
            self.buffer += data
            if len(self.buffer) < self.needed:
                return
            data, self.buffer = bytes(self.buffer), bytearray()
        start, size = 0, len(data)
        try:
            while start < size:
                query = data[start]
                if query >= _QUERIES or (query and not self.validated):
                    raise ProtocolError(f"query {query} is unknown, or came before VALIDATE")
                arguments, start = _READERS[query](data, start + 1)
                if query:
                    yield query, arguments
                elif arguments[0] == MAGIC:
                    self.validated = True
                else:
                    raise ProtocolError("wrong magic number")
        except (_Incomplete, struct.error) as short:
            self.buffer += data[start:]
            self.needed = (short.reach if isinstance(short, _Incomplete) else size + 1) - start
            if self.needed > MAX_QUERY:
                raise ProtocolError("the query is too large") from None


# Each returns a query's arguments and where they end. struct.error means that a number is cut off.
_Read = tuple[tuple[Any, ...], int]
_length = _UINT64.unpack_from


def _bytes(data: bytes, at: int, limit: int) -> tuple[bytes, int]:
    (length,) = _length(data, at)
    if length > limit:
        raise ProtocolError(f"{length} bytes is past the limit")
    end = at + 8 + length
    if end > len(data):
        raise _Incomplete(end)
    return data[at + 8 : end], end


def _key(data: bytes, at: int) -> _Read:
    key, at = _bytes(data, at, MAX_KEY)
    return (key,), at


def _key_value(data: bytes, at: int) -> _Read:
    key, at = _bytes(data, at, MAX_KEY)
    value, at = _bytes(data, at, MAX_VALUE)
    return (key, value), at


def _key_values(data: bytes, at: int) -> _Read:
    pair, at = _key_value(data, at)
    value, at = _bytes(data, at, MAX_VALUE)
    return (*pair, value), at


def _key_number(data: bytes, at: int) -> _Read:
    key, at = _bytes(data, at, MAX_KEY)
    return (key, INT64.unpack_from(data, at)[0]), at + 8


def _list_of(read: Callable[..., tuple[Any, int]], *more: int) -> Callable[[bytes, int], _Read]:
    def read_list(data: bytes, at: int) -> _Read:
        (count,) = _length(data, at)
        if count > MAX_KEYS:
            raise ProtocolError(f"{count} keys is past the limit")
        items: list[Any] = []
        at += 8
        while len(items) < count:
            item, at = read(data, at, *more)
            items.append(item)
        return (items,), at

    return read_list


_BY_FIELDS: dict[str, Callable[[bytes, int], _Read]] = {
    "": lambda data, at: ((), at),
    "u": lambda data, at: (_UINT32.unpack_from(data, at), at + 4),
    "k": _key,
    "kv": _key_value,
    "kvv": _key_values,
    "ki": _key_number,
    "K": _list_of(_bytes, MAX_KEY),
    "P": _list_of(_key_value),
}
_READERS, _QUERIES = [_BY_FIELDS[fields] for fields in _FIELDS], len(_FIELDS)
