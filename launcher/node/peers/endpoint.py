"""store.endpoint, where a new node finds the job: an address, or a file that holds one.

These methods may wait for DNS or for a disk, so they are called in threads.
"""

import contextlib
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import LaunchError
from launcher.model import values
from launcher.model.ledger import Address
from launcher.model.schema import Config
from launcher.node.peers import addresses
from launcher.runs.files import read_json, write_json
from launcher.store.base import StoreError
from launcher.store.listen import PortInUse, listen, resolve
from launcher.worker.debug import swallow


@dataclass(frozen=True)
class Hosting:
    listener: socket.socket
    name: str = ""
    """One by which all nodes know this machine, if there is one."""
    is_fixed: bool = False
    """The listener is the endpoint itself, and not only what the endpoint leads to for now."""


class Endpoint:
    def __init__(self, where: str, config: Config, secret: str) -> None:
        self.where, self.config, self.secret = where, config, secret
        self.trouble: LaunchError | None = None
        """What has so far kept us from trying it."""

    def try_hosting(self, is_abandoned: bool) -> Hosting | None:
        """`is_abandoned`: no node answers where it led when we last tried."""
        raise NotImplementedError

    def locate(self) -> list[Address]:
        raise NotImplementedError

    def listen_beside(self) -> socket.socket:
        """Where a node that does not host the endpoint can be reached by the others."""
        return listen(None, 0)

    def advertise(self, port: int) -> None:
        """Have it lead to this node, if it can be changed."""

    def withdraw(self) -> None:
        """The job is over."""

    def is_blocked_by_a_stranger(self) -> bool:
        """Whether something that is no node, answering there, keeps us from hosting it."""
        return False


class AtAddress(Endpoint):
    def __init__(self, where: str, config: Config, secret: str) -> None:
        super().__init__(where, config, secret)
        self.address = Address(*values.endpoint(where))
        self.is_taken = False

    def try_hosting(self, is_abandoned: bool) -> Hosting | None:
        host, serve = self.address.host, self.config.store.serve
        self.trouble, self.is_taken = None, False
        try:
            if serve is False or not (serve or addresses.is_this_machine(host)):
                return None
        except StoreError as error:
            self.trouble = error  # a name may take a while to appear, as in Kubernetes
            return None
        try:
            listener = listen(host if values.is_loopback(host) else None, self.address.port)
        except PortInUse:
            self.is_taken = True  # perhaps by another node of this job, on the same machine
            return None
        try:
            resolve(host)
        except StoreError:
            host = ""
        return Hosting(listener, host, is_fixed=True)

    def locate(self) -> list[Address]:
        return [self.address]

    def listen_beside(self) -> socket.socket:
        host = self.address.host
        return listen(host if values.is_loopback(host) else None, 0)

    def is_blocked_by_a_stranger(self) -> bool:
        return self.is_taken


class Appointed(Endpoint):
    """A backend has said which node hosts it, and by which addresses the others may reach that."""

    def __init__(self, places: Sequence[str], serves: bool, config: Config, secret: str) -> None:
        super().__init__(places[0], config, secret)
        self.addresses, self.serves = [Address(*values.endpoint(each)) for each in places], serves

    def try_hosting(self, is_abandoned: bool) -> Hosting | None:
        return Hosting(listen(None, self.addresses[0].port), is_fixed=True) if self.serves else None

    def locate(self) -> list[Address]:
        return self.addresses


class InFile(Endpoint):
    """No lock is used, because many shared file systems have none that work. Of the nodes that
    try to make one file, only one succeeds."""

    def __init__(self, where: str, config: Config, secret: str, node_rank: int | None) -> None:
        super().__init__(where, config, secret)
        self.path, self.node_rank = Path(f"{where}.nodes"), node_rank
        self.token = secrets.token_hex(8)
        self.last_seen: str | None = None
        self.has_met = False

    def try_hosting(self, is_abandoned: bool) -> Hosting | None:
        if self.config.store.serve is False or self.node_rank:
            return None
        try:
            if self.path.exists() and not is_abandoned:
                return None
            with contextlib.ExitStack() as undo:
                listener = undo.enter_context(listen(None, 0))
                if not self._claim(listener.getsockname()[1]):
                    return None
                undo.pop_all()
        except OSError as error:
            raise LaunchError(
                f"cannot meet at {self.where}: {error.strerror}. Name another."
            ) from None
        self.has_met = True
        return Hosting(listener)

    def _claim(self, port: int) -> bool:
        self.secret = self.secret or secrets.token_hex(32)
        if not self.path.exists():
            self._write(self.path, port, keep=True)
            return self._is_ours(self.path)
        # The right to replace an abandoned file goes to whoever makes one that is named after it.
        claim = self.path.with_name(f"{self.path.name}.after-{self.last_seen}")
        self._write(claim, port, keep=True)
        if not self._is_ours(claim):
            return False
        if (read_json(self.path) or {}).get("token") != self.last_seen:
            claim.unlink()
            return False
        claim.replace(self.path)
        return True

    def _write(self, path: Path, port: int, keep: bool) -> None:
        given = self.config.topology.address
        hosts = [given] if given else addresses.reachable_addresses()
        content = {"addresses": hosts, "port": port, "secret": self.secret, "token": self.token}
        write_json(path, content, private=True, keep=keep)

    def _is_ours(self, path: Path) -> bool:
        return (read_json(path) or {}).get("token") == self.token

    def locate(self) -> list[Address]:
        content = read_json(self.path) or {}
        self.last_seen = content.get("token")
        if not self.has_met:
            self.secret = content.get("secret", self.secret)
        return [Address(host, content["port"]) for host in content.get("addresses", ())]

    def listen_beside(self) -> socket.socket:
        self.has_met = True
        return super().listen_beside()

    def advertise(self, port: int) -> None:
        with swallow(OSError, LaunchError):
            if not self._is_ours(self.path):
                self._write(self.path, port, keep=False)

    def withdraw(self) -> None:
        with swallow(OSError, LaunchError):
            if self._is_ours(self.path):
                self.path.unlink()


def host_alone(config: Config) -> Hosting:
    """For a job of one node, whose store nobody else has any business with."""
    host, port, endpoint = "127.0.0.1", 0, config.store.endpoint
    if endpoint and "/" not in endpoint:
        host, port = values.endpoint(endpoint)
        if not addresses.is_this_machine(host):
            raise LaunchError(
                f"store.endpoint names {host}, another machine, for a job of one node. "
                "Set topology.nodes, or leave store.endpoint out."
            )
        if not values.is_loopback(host):
            host = "127.0.0.1"
    listener = listen(host, port)
    if config.store.name == "native" and port:  # that port is for rank 0 to open
        listener.close()
        listener = listen(host, 0)
    return Hosting(listener, host, is_fixed=True)
