"""A client for our store server and for torch's."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.model.values import join_endpoint
from launcher.store import hosting, protocol
from launcher.store.base import Store, StoreError, StoreTimeout, as_bytes
from launcher.store.listen import resolve
from launcher.store.protocol import INT64, Query

_ARRIVALS = b"init/"  # torch's key, which has no prefix
_REPLY_TIMEOUT = 60  # for queries that do not wait


def _key(key: str) -> bytes:
    encoded = f"/{key}".encode()  # torch's client adds this prefix
    if len(encoded) > protocol.MAX_KEY:
        raise StoreError(f"a key may have at most {protocol.MAX_KEY - 1} bytes. Use a shorter one.")
    return encoded


def _value(value: bytes | str) -> bytes:
    data = as_bytes(value)
    if len(data) > protocol.MAX_VALUE:
        raise StoreError("a value may have at most 64 MiB. Split it over several keys.")
    return data


class TCPStore(Store):
    """With `serve`, this process also hosts the store until it is closed; port 0 picks one.

    As in torch, each client that is given a `world_size` counts itself, and the host waits for so
    many, unless `wait_for_workers` is false. Hosts in one process that are all `multi_tenant` share
    one server on one port.
    """

    def __init__(
        self,
        host: str,
        port: int,
        timeout: float = 300,
        serve: bool = False,
        *,
        world_size: int | None = None,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
    ) -> None:
        self.host, self.port, self.timeout = host, port, timeout
        self._lock = threading.RLock()
        self._server = hosting.serve(host, port, multi_tenant) if serve else None
        self.port = self._server.port if self._server else port
        self._name = join_endpoint(host, self.port)
        with contextlib.ExitStack() as undo:
            undo.callback(self._stop_serving)
            self._sock = undo.enter_context(self._connect())
            if world_size is not None and wait_for_workers:
                self._wait_for_workers(world_size if serve else 0)
            undo.pop_all()

    def _wait_for_workers(self, count: int) -> None:
        deadline, amount = time.monotonic() + self.timeout, 1
        while True:
            with self._ask(Query.ADD, _ARRIVALS, amount):
                arrived, amount = self._number(), 0
            if arrived >= count:
                return
            if time.monotonic() >= deadline:
                raise StoreTimeout(
                    f"{arrived} of {count} clients came to {self._name} within {self.timeout:g} s."
                )
            time.sleep(0.01)

    def _connect(self) -> socket.socket:
        addresses, deadline = resolve(self.host), time.monotonic() + self.timeout
        hello = protocol.encode(Query.VALIDATE, protocol.MAGIC) + protocol.encode(Query.PING, 7)
        while True:
            for _, address in addresses:
                with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                    left = max(0.05, deadline - time.monotonic())
                    sock = stack.enter_context(socket.create_connection((address, self.port), left))
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    sock.sendall(hello)
                    if sock.recv(4, socket.MSG_WAITALL) == hello[-4:]:
                        stack.pop_all()
                        return sock
            if time.monotonic() >= deadline:
                raise StoreTimeout(
                    f"no store answered at {self._name} within {self.timeout:g} s. Check that it "
                    "is running, and that no firewall is in the way."
                )
            time.sleep(0.05)

    @contextlib.contextmanager
    def _ask(self, query: Query, *arguments: Any) -> Iterator[None]:
        with self._lock:
            try:
                self._sock.settimeout(max(self.timeout, _REPLY_TIMEOUT))
                self._sock.sendall(protocol.encode(query, *arguments))
                yield
            except StoreError:
                raise
            except OSError as error:
                self._sock.close()  # a late reply would be taken for the next query's
                raise StoreError(f"lost the store at {self._name}: {error}.") from None

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self._sock.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError("it closed the connection")
            data += chunk
        return bytes(data)

    def _number(self) -> int:
        return int(INT64.unpack(self._read(8))[0])

    def set(self, key: str, value: bytes | str) -> None:
        with self._ask(Query.SET, _key(key), _value(value)):
            pass

    def get(self, key: str) -> bytes:
        self.wait([key])
        with self._ask(Query.GET, _key(key)):
            return self._read(self._number())

    def add(self, key: str, amount: int) -> int:
        with self._ask(Query.ADD, _key(key), amount):
            return self._number()

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        with self._ask(Query.COMPARE_SET, _key(key), _value(expected), _value(desired)):
            return self._read(self._number())

    def check(self, keys: Sequence[str]) -> bool:
        with self._ask(Query.CHECK, [_key(key) for key in keys]):
            return self._read(1) == protocol.READY

    def wait(self, keys: Sequence[str], timeout: float | None = None) -> None:
        timeout = self.timeout if timeout is None else timeout
        with self._ask(Query.WAIT, [_key(key) for key in keys]):
            self._sock.settimeout(max(timeout, 0.001))
            with contextlib.suppress(TimeoutError):
                self._read(1)
                return
            with self._ask(Query.CANCEL_WAIT):
                if self._read(1) == protocol.STOP_WAITING:  # it crossed our cancellation
                    self._read(1)
                    return
        raise StoreTimeout(f"{', '.join(keys)} did not appear within {timeout:g} s.")

    def delete_key(self, key: str) -> bool:
        with self._ask(Query.DELETE_KEY, _key(key)):
            return self._number() == 1

    def num_keys(self) -> int:
        with self._ask(Query.GETNUMKEYS):
            return self._number()

    def close(self) -> None:
        self._sock.close()
        self._stop_serving()

    def _stop_serving(self) -> None:
        server, self._server = self._server, None
        if server:
            server.leave()
