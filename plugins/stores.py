"""store=tcp, native, file and hash"""

import contextlib
import os
import zlib
from urllib.parse import quote, unquote

from launcher.hookspecs import (
    Config,
    LaunchError,
    Provider,
    Slot,
    StoreType,
    hookimpl,
    join_endpoint,
)
from launcher.store import Store, connect


class _BuiltIn(StoreType):
    def connect(self, url: str, timeout: float) -> Store:
        return connect(url, timeout)


class Tcp(_BuiltIn):
    name = "tcp"
    summary = "The agent hosts a server that speaks the protocol of torch's TCPStore."

    def url(self, slot: Slot) -> str:
        return f"tcp://{join_endpoint(slot.store_host, slot.store_port)}"


class Native(_BuiltIn):
    name = "native"
    summary = "Rank 0 hosts torch's own TCPStore."

    def ports(self, config: Config, processes: int) -> int:
        return 1

    def _address(self, slot: Slot) -> tuple[str, int]:
        endpoint, first = slot.config.store.endpoint or "/", slot.nodes[0]
        is_alone = slot.config.topology.all_nodes == 1 and not slot.gang
        if is_alone and "/" not in endpoint and endpoint[-2:] != ":0":
            return slot.store_host, int(endpoint.rpartition(":")[2])
        return first.address, first.ports[self.name][0]

    def env(self, slot: Slot) -> dict[str, str]:
        host, port = self._address(slot)
        return {
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }

    def url(self, slot: Slot) -> str:
        return f"tcp://{join_endpoint(*self._address(slot))}"


class _ByTheObserver(_BuiltIn):
    """A store that torch finds only because the observer takes it there."""

    def check(self, config: Config) -> None:
        if not config.job.observe:
            raise LaunchError(
                f"with job.observe=false, nothing takes torch to store={self.name}. Use store=tcp."
            )


class File(_ByTheObserver):
    name = "file"
    summary = "A file that all ranks see: beside store.endpoint, or in the run directory."

    def check(self, config: Config) -> None:
        super().check(config)
        if config.topology.max_nodes > 1 and "/" not in (config.store.endpoint or "/"):
            raise LaunchError(
                "store=file on several nodes needs a file that they share. Set store.endpoint to "
                "a path, or use store=tcp."
            )

    def url(self, slot: Slot) -> str:
        base = slot.config.store.endpoint or ""
        base = base if "/" in base else f"{slot.run_dir}/store"
        # A name that no other run or attempt has, so a file left by a killed one does no harm.
        unique = zlib.crc32((slot.nodes[0].id + slot.gang).encode())
        return f"file://{quote(os.fsencode(base))}.{unique:08x}.{slot.attempt}"

    def clean_up(self, url: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(unquote(url.removeprefix("file://"), errors="surrogateescape"))


class Hash(_ByTheObserver):
    name = "hash"
    summary = "In memory, for a job of one process."

    def url(self, slot: Slot) -> str:
        if slot.world_size > 1 or slot.config.topology.max_nodes > 1:
            raise LaunchError(
                "store=hash lives inside one process, and this job has more. Use store=tcp."
            )
        return "hash://"


@hookimpl
def launch_providers() -> list[Provider]:
    return [Tcp(), File(), Hash(), Native()]
