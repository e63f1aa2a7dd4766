"""What the store server does with each query. No sockets here."""

import struct
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Protocol

from launcher.store import protocol
from launcher.store.base import add_to
from launcher.store.protocol import INT64, Query, sized


class Client(Protocol):
    def send(self, data: bytes) -> None: ...


class KeySpace:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = {}
        # Dicts rather than sets, so that whoever waited longest for a queue is served first.
        self.waiters: dict[bytes, dict[Client, None]] = defaultdict(dict)
        self.at_barrier: dict[bytes, dict[Client, None]] = defaultdict(dict)
        self.awaited: dict[Client, set[bytes]] = {}
        self.handlers: list[Callable[..., bytes | None]] = [
            getattr(self, f"on_{query.name.lower()}", self.on_ping) for query in Query
        ]
        """By query. Each returns its reply, if it has one yet, and raises ValueError where
        torch's server would drop the client."""

    def forget(self, client: Client) -> None:
        for key in self.awaited.pop(client, ()):
            for table in (self.waiters, self.at_barrier):
                if key in table:
                    table[key].pop(client, None)
                    if not table[key]:
                        del table[key]

    def _missing(self, keys: list[bytes]) -> set[bytes]:
        return {key for key in keys if key not in self.values and key not in self.queues}

    def _wake(self, client: Client, key: bytes) -> None:
        self.awaited[client].discard(key)
        if not self.awaited[client]:
            del self.awaited[client]
            client.send(protocol.STOP_WAITING)

    def on_set(self, client: Client, key: bytes, value: bytes) -> None:
        self.values[key] = value
        if key in self.waiters:
            for waiter in self.waiters.pop(key):
                self._wake(waiter, key)

    def on_compare_set(self, client: Client, key: bytes, expected: bytes, desired: bytes) -> bytes:
        if self.values.get(key, b"") == expected:
            self.on_set(client, key, desired)
        return sized(self.values.get(key, expected))

    def on_get(self, client: Client, key: bytes) -> bytes:
        return sized(self.values.get(key, b""))

    def _add(self, client: Client, key: bytes, amount: int) -> int:
        total = add_to(self.values.get(key), amount)
        self.on_set(client, key, b"%d" % total)
        return total

    def on_add(self, client: Client, key: bytes, amount: int) -> bytes:
        return INT64.pack(self._add(client, key, amount))

    def on_check(self, client: Client, keys: list[bytes]) -> bytes:
        return protocol.NOT_READY if self._missing(keys) else protocol.READY

    def on_wait(self, client: Client, keys: list[bytes]) -> bytes | None:
        if (len(keys) == 1 and keys[0] in self.values) or not (missing := self._missing(keys)):
            return protocol.STOP_WAITING
        self.forget(client)
        self.awaited[client] = missing
        for key in missing:
            self.waiters[key][client] = None
        return None

    def on_getnumkeys(self, client: Client) -> bytes:
        return INT64.pack(len(self.values))

    def on_delete_key(self, client: Client, key: bytes) -> bytes:
        return INT64.pack(self.values.pop(key, None) is not None)

    def on_append(self, client: Client, key: bytes, value: bytes) -> None:
        self.on_set(client, key, self.values.get(key, b"") + value)

    def on_multi_get(self, client: Client, keys: list[bytes]) -> bytes:
        values = [self.values.get(key, b"") for key in keys]
        if sum(map(len, values)) > protocol.MAX_QUERY:
            raise ValueError("the reply is too large")
        return b"".join(map(sized, values))

    def on_multi_set(self, client: Client, pairs: list[tuple[bytes, bytes]]) -> None:
        for key, value in pairs:
            self.on_set(client, key, value)

    def on_cancel_wait(self, client: Client) -> bytes:
        self.forget(client)
        return protocol.WAIT_CANCELED

    def on_ping(self, client: Client, nonce: int) -> bytes:
        return struct.pack("=I", nonce)

    def on_queue_push(self, client: Client, key: bytes, value: bytes) -> None:
        self.queues.setdefault(key, deque()).append(value)
        if self.waiters.get(key):
            first = next(iter(self.waiters[key]))
            del self.waiters[key][first]
            self._wake(first, key)

    def on_queue_pop(self, client: Client, key: bytes) -> bytes:
        queue = self.queues.get(key)
        if not queue:
            return INT64.pack(0)
        reply = INT64.pack(len(queue)) + sized(queue.popleft())
        if not queue:
            del self.queues[key]
        return reply

    def on_queue_len(self, client: Client, key: bytes) -> bytes:
        return INT64.pack(len(self.queues.get(key, ())))

    def on_list_keys(self, client: Client) -> bytes:
        return INT64.pack(len(self.values)) + b"".join(map(sized, self.values))

    def on_barrier(self, client: Client, key: bytes, world_size: int) -> bytes | None:
        self.forget(client)
        if self._add(client, key, 1) < world_size:
            self.awaited[client] = {key}
            self.at_barrier[key][client] = None
            return None
        for waiter in self.at_barrier.pop(key, ()):
            self._wake(waiter, key)
        return protocol.STOP_WAITING
