"""The wire protocol of torch's TCPStore: bytes in, queries out. No sockets here."""

import enum
import struct
from collections.abc import Iterator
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


class Parser:
    """Memory grows with the bytes that have arrived, never with the size that they claim."""

    __slots__ = ("buffer", "needed", "validated")

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.needed = 1
        self.validated = False

    def feed(self, data: bytes) -> Iterator[tuple[int, list[Any]]]:
        if self.buffer:
            self.buffer += data
            if len(self.buffer) < self.needed:
                return
            data, self.buffer = bytes(self.buffer), bytearray()
        start, size = 0, len(data)
        while start < size:
            query = data[start]
            if query >= len(_FIELDS) or not (self.validated or query == 0):
                raise ProtocolError(f"query {query} is unknown, or came before VALIDATE")
            arguments, end = _parse(data, start + 1, _FIELDS[query])
            if arguments is None:
                self.buffer += data[start:]
                self.needed = end - start
                if self.needed > MAX_QUERY:
                    raise ProtocolError("the query is too large")
                return
            start = end
            if query:
                yield query, arguments
            elif arguments[0] != MAGIC:
                raise ProtocolError("wrong magic number")
            self.validated = True


def _parse(data: bytes, at: int, fields: str) -> tuple[list[Any] | None, int]:
    """The arguments and where they end; or None, and how far the data must reach at least."""
    size = len(data)
    arguments: list[Any] = []
    for field in fields:
        end = at + (4 if field == "u" else 8)
        if end > size:
            return None, end
        if field == "k" or field == "v":
            length = _UINT64.unpack_from(data, at)[0]
            if length > (MAX_KEY if field == "k" else MAX_VALUE):
                raise ProtocolError(f"{length} bytes is past the limit")
            at = end + length
            if at > size:
                return None, at
            arguments.append(data[end:at])
        elif field == "K" or field == "P":
            count = _UINT64.unpack_from(data, at)[0]
            if count > MAX_KEYS:
                raise ProtocolError(f"{count} keys is past the limit")
            items, at = _parse(data, end, ("k" if field == "K" else "kv") * count)
            if items is None:
                return None, at
            pairs = field == "P"
            arguments.append(list(zip(items[::2], items[1::2], strict=True)) if pairs else items)
        else:
            arguments.append((_UINT32 if field == "u" else INT64).unpack_from(data, at)[0])
            at = end
    return arguments, at
