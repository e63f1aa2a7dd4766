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
READY, NOT_READY = b"\0", b"\1"  # the answers to CHECK
STOP_WAITING, WAIT_CANCELED = b"\0", b"\1"  # those to WAIT and CANCEL_WAIT
INT64 = struct.Struct("=q")
_UINT32, _UINT64 = struct.Struct("=I"), struct.Struct("=Q")


class Query(enum.IntEnum):
    """A query's first byte."""

    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    GETNUMKEYS = 7
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


# What follows that byte. Keys, values and lists of them each start with their length.
_FIELDS = {
    Query.VALIDATE: ("uint32",),
    Query.SET: ("key", "value"),
    Query.COMPARE_SET: ("key", "value", "value"),
    Query.GET: ("key",),
    Query.ADD: ("key", "int64"),
    Query.CHECK: ("keys",),
    Query.WAIT: ("keys",),
    Query.GETNUMKEYS: (),
    Query.DELETE_KEY: ("key",),
    Query.APPEND: ("key", "value"),
    Query.MULTI_GET: ("keys",),
    Query.MULTI_SET: ("pairs",),
    Query.CANCEL_WAIT: (),
    Query.PING: ("uint32",),
    Query.QUEUE_PUSH: ("key", "value"),
    Query.QUEUE_POP: ("key",),
    Query.QUEUE_LEN: ("key",),
    Query.LIST_KEYS: (),
    Query.BARRIER: ("key", "int64"),
}


class ProtocolError(Exception):
    pass


def sized(data: bytes) -> bytes:
    return _UINT64.pack(len(data)) + data


def encode(query: Query, *arguments: Any) -> bytes:
    parts = [bytes([query])]
    for field, argument in zip(_FIELDS[query], arguments, strict=True):
        match field:
            case "uint32":
                parts.append(_UINT32.pack(argument))
            case "int64":
                parts.append(INT64.pack(argument))
            case "key" | "value":
                parts.append(sized(argument))
            case "keys":
                parts += [_UINT64.pack(len(argument)), *map(sized, argument)]
            case "pairs":
                parts.append(_UINT64.pack(len(argument)))
                parts += [sized(key) + sized(value) for key, value in argument]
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
                if query >= _QUERIES or (query != _VALIDATE and not self.validated):
                    raise ProtocolError(f"query {query} is unknown, or came before VALIDATE")
                arguments, start = _READERS[query](data, start + 1)
                if query != _VALIDATE:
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


# A function for each shape, and no loop over fields, because the server spends its time here.
_BY_FIELDS: dict[tuple[str, ...], Callable[[bytes, int], _Read]] = {
    (): lambda data, at: ((), at),
    ("uint32",): lambda data, at: (_UINT32.unpack_from(data, at), at + 4),
    ("key",): _key,
    ("key", "value"): _key_value,
    ("key", "value", "value"): _key_values,
    ("key", "int64"): _key_number,
    ("keys",): _list_of(_bytes, MAX_KEY),
    ("pairs",): _list_of(_key_value),
}
_READERS = [_BY_FIELDS[_FIELDS[query]] for query in Query]
_QUERIES, _VALIDATE = len(Query), int(Query.VALIDATE)
