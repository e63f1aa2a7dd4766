"""Find the coordinator, or become it."""

import asyncio
import contextlib
import fcntl
import hashlib
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from launcher.coordinator import network
from launcher.coordinator.channel import Channel, Message
from launcher.coordinator.coordinator import Coordinator
from launcher.coordinator.members import agreed_settings
from launcher.errors import LaunchError
from launcher.model import records, values
from launcher.model.job import Job, Placement
from launcher.model.plan import Node
from launcher.runs.directory import RunDir, read_json, write_file, write_json
from launcher.store.base import StoreError, StoreTimeout
from launcher.store.listen import PortInUse, listen, resolve
from launcher.store.server import StoreServer

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
_NAME_PATIENCE = 10  # a name may take a moment to appear in DNS, as in Kubernetes


class Meeting:
    def __init__(self, job: Job, placement: Placement, say: Callable[[str], None]) -> None:
        self.job, self.placement, self.say = job, placement, say
        config = job.config
        given = config.topology.node_rank
        self.node_rank = placement.node_rank if given is None else given
        self.endpoint = config.store.endpoint or placement.meeting_file
        self.by_file = "/" in (self.endpoint or "")
        if placement.meeting_file and self.by_file:
            self.endpoint = placement.meeting_file
        self.secret = job.secret
        self.remind_at = 2.0
        self.coordinating: asyncio.Task[None] | None = None
        self.cleanup = contextlib.ExitStack()

    @property
    def is_host(self) -> bool:
        return self.coordinating is not None

    async def join(self, node: Node, problem: str | None, spawn: Spawn) -> Channel:
        config, run = self.job.config, RunDir(self.job.run_dir)
        hello = {
            "node": records.dump(node),
            "node_rank": self.node_rank,
            "problem": problem,
            "address": config.topology.address,
            "interfaces": network.interfaces(),
            "directory": run.info().get("token"),
            "settings": agreed_settings(self.job),
            "program": hashlib.sha256(
                ascii((config.job.command, config.job.args)).encode()
            ).hexdigest(),
        }
        if network.loopback_is_down():
            self.say("loopback is down, so ranks cannot reach each other: `ip link set lo up`")
        if config.store.secret_file and not self.secret:
            self.secret = _shared_secret(run.path / config.store.secret_file)
        if config.topology.max_nodes == 1:
            listener, name = self._listen_alone()
        else:
            started = time.monotonic()
            while not (hosting := self._try_hosting(time.monotonic() - started)):
                if channel := await self._try_joining(hello, started):
                    return channel
            listener, name = hosting
        coordinator = Coordinator(self.job, self.placement, self.secret, name)
        ours, theirs = socket.socketpair()
        admit = coordinator.members.admit
        self.cleanup.enter_context(run.hold("coordinator"))
        server = StoreServer(listener, admit if config.topology.max_nodes > 1 else None)
        self.cleanup.callback(server.close)
        admit(theirs)
        self.coordinating = spawn(coordinator.run(server))
        channel = await Channel.over(ours)
        await channel.introduce(self.secret, hello)
        return channel

    async def close(self) -> None:
        if self.coordinating:
            await asyncio.wait([self.coordinating], timeout=15)
        self.cleanup.close()

    def _listen_alone(self) -> tuple[socket.socket, str]:
        host, port = "127.0.0.1", 0
        if self.endpoint and not self.by_file:
            host, port = values.endpoint(self.endpoint)
            if not network.is_this_machine(host):
                raise LaunchError(
                    f"store.endpoint names {host}, another machine, for a job of one node. "
                    "Set topology.nodes, or leave store.endpoint out."
                )
            if not network.is_loopback(host):
                host = "127.0.0.1"  # nobody else has any business with this job
        listener = listen(host, port)
        if self.job.config.store.name == "native" and port:  # the port is for rank 0 to open
            listener.close()
            listener = listen(host, 0)
        return listener, host

    def _try_hosting(self, waited: float) -> tuple[socket.socket, str] | None:
        """The listener, and the name by which all nodes know it; or "" if they know none."""
        assert self.endpoint
        serve = self.job.config.store.serve
        if serve is False:
            return None
        if self.by_file:
            return self._try_publishing(Path(self.endpoint)) if not self.node_rank else None
        host, port = values.endpoint(self.endpoint)
        try:
            if not serve and not network.is_this_machine(host):
                return None
        except StoreError:
            if waited >= min(_NAME_PATIENCE, self.job.config.timeouts.init - 0.5):
                raise
            return None
        try:
            listener = listen(host if network.is_loopback(host) else None, port)
        except PortInUse:
            return None  # perhaps by another node of this job, on the same machine
        try:
            resolve(host)
        except StoreError:
            host = ""
        return listener, host

    def _try_publishing(self, path: Path) -> tuple[socket.socket, str] | None:
        try:
            with contextlib.ExitStack() as stack:
                if self.node_rank is None:
                    lock = stack.enter_context(open(f"{path}.lock", "a"))
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(Path(lock.name).unlink, missing_ok=True)
                listener = listen(None, 0)
                self.secret = self.secret or secrets.token_hex(32)
                address = self.job.config.topology.address
                where = {
                    "addresses": [address] if address else network.reachable_addresses(),
                    "port": listener.getsockname()[1],
                    "secret": self.secret,
                }
                write_json(Path(f"{path}.nodes"), where, private=True)
                stack.callback(Path(f"{path}.nodes").unlink, missing_ok=True)
                self.cleanup.enter_context(stack.pop_all())
        except BlockingIOError:
            return None
        except OSError as error:
            raise LaunchError(f"cannot meet at {path}: {error.strerror}. Name another.") from None
        return listener, ""

    def _candidates(self) -> tuple[list[str], int, str]:
        assert self.endpoint
        if self.by_file:
            where = read_json(Path(f"{self.endpoint}.nodes")) or {}
            return where.get("addresses", []), where.get("port", 0), where.get("secret", "")
        host, port = values.endpoint(self.endpoint)
        return [host], port, self.secret

    async def _try_joining(self, hello: Message, started: float) -> Channel | None:
        hosts, port, secret = self._candidates()
        before, limit = time.monotonic() - started, self.job.config.timeouts.init
        patience = max(0.5, min(5, limit - before))
        for host in hosts:
            try:
                streams = await asyncio.wait_for(asyncio.open_connection(host, port), patience)
            except (OSError, UnicodeError, asyncio.TimeoutError):
                continue
            channel = Channel(*streams)
            try:
                await asyncio.wait_for(channel.introduce(secret, hello), min(limit, 15))
                return channel
            except (EOFError, asyncio.TimeoutError):
                channel.abort()
                waited = time.monotonic() - started
                if not self.by_file and waited > 1 and network.is_this_machine(host):
                    raise PortInUse(
                        f"port {port} is in use on this machine, and not by a node of this job. "
                        "Choose another port in store.endpoint."
                    ) from None
        await asyncio.sleep(0.02 if before < 2 else 0.25)
        waited = time.monotonic() - started
        if waited >= limit:
            raise StoreTimeout(
                f"nobody answered at {self.endpoint} within timeouts.init ({limit:g} s). Check "
                "that the job was started on that node, and that no firewall is in the way."
            )
        if waited >= self.remind_at:
            self.remind_at = waited + 60
            self.say(f"waiting for the node that hosts {self.endpoint}, which has not arrived")
        return None


def _shared_secret(path: Path) -> str:
    try:
        if not path.exists():
            write_file(path, secrets.token_hex(32).encode(), private=True, keep=True)
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise LaunchError(f"cannot use store.secret_file={path}: {error.strerror}.") from None
