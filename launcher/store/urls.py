"""Open a store from a URL: env://, tcp://, file://, hash://, or a plugin's scheme."""

import functools
import os
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from launcher.errors import suggest
from launcher.model import values
from launcher.store.base import HashStore, Store, StoreError
from launcher.store.client import TCPStore
from launcher.store.file import FileStore


class Rendezvous(NamedTuple):
    store: Store
    rank: int
    world_size: int


def connect(url: str = "env://", timeout: float = 300) -> Store:
    """A client of the store at `url`. In a rank, the default is the job's own store."""
    return _open(url, timeout, serve=False)


def rendezvous(
    url: str = "env://",
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = 300,
) -> Rendezvous:
    """Like torch's function of this name: over TCP, rank 0 hosts the store unless the agent does.

    The rank and size come from the arguments, from `?rank=0&world_size=4` in the URL, or, for
    env://, from RANK and WORLD_SIZE.
    """
    query = dict(parse_qsl(url.partition("?")[2]))
    numbers = []
    for name, given in (("rank", rank), ("world_size", world_size)):
        inherited = os.environ.get(name.upper()) if url.startswith("env://") else None
        text = str(query.get(name, inherited) if given is None else given)
        if not text.isdecimal():
            problem = "is missing" if text == "None" else f"cannot be {text}"
            raise StoreError(
                f"the {name} for {url} {problem}. Pass {name}=N, add ?{name}=N to the URL, or, "
                f"with env://, set {name.upper()}."
            )
        numbers.append(int(text))
    if numbers[0] >= numbers[1]:
        raise StoreError(f"rank {numbers[0]} is outside a world of {numbers[1]}. Ranks start at 0.")
    return Rendezvous(_open(url, timeout, serve=numbers[0] == 0), *numbers)


@functools.cache
def _process_store() -> HashStore:
    return HashStore()


def _from_environment() -> str:
    if not os.environ.get("LAUNCH_STORE", "tcp://").startswith("tcp://"):
        return os.environ["LAUNCH_STORE"]
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise StoreError(
                f"env:// needs {name}, which is not set. Set it, or give a tcp:// URL."
            )
    return f"tcp://[{os.environ['MASTER_ADDR'].strip('[]')}]:{os.environ['MASTER_PORT']}"


def _open(url: str, timeout: float, serve: bool) -> Store:
    url = _from_environment() if url.startswith("env://") else url
    scheme, separator, rest = url.partition("?")[0].partition("://")
    if scheme == "tcp":
        try:
            host, port = values.endpoint(rest)
        except ValueError as error:
            raise StoreError(f"cannot use {url}. {error}") from None
        agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        hosted = agents and os.environ.get("LAUNCH_STORE", "").endswith(f":{port}")
        return TCPStore(host, port, timeout, serve=serve and not hosted)
    if scheme == "file":
        if not rest:
            raise StoreError(f"cannot use {url}. The path is missing. Write file:///folder/name.")
        return FileStore(unquote(rest), timeout)
    if scheme == "hash":
        _process_store().timeout = timeout
        return _process_store()

    from launcher.registry import installed

    known = {"env", *installed().providers["store"]} - {"native"}
    if not separator or scheme not in known:
        raise StoreError(f"{url} has an unknown scheme. {suggest(scheme, known)}")
    return installed().store(scheme).connect(url, timeout)
