"""Runs inside ranks: takes an unchanged `init_process_group()` to the job's store."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from urllib.parse import parse_qsl, unquote, urlsplit

from . import trial, versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from launcher.hookspecs import Observer

_STORE_PARAMETERS = ("host_name", "port", "world_size", "is_master")
_opened: dict[str, Any] = {}
"""Has the job's store, as it was last opened. Holding it keeps a server in rank 0 alive."""


class Meeting:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        observer.holders.append(__name__)
        self.counter: str | None = None
        """The key that counts this rank's groups, while it is making one on the job's store."""

    def redirect(self, rendezvous: Any) -> None:
        """Patch `torch.distributed.rendezvous`."""
        import inspect

        self.module, self.tcp_store = rendezvous, rendezvous.TCPStore
        self.create = rendezvous._create_c10d_store
        self.from_env = rendezvous._rendezvous_handlers["env"]
        self.signature = inspect.signature(self.create)
        if not {"hostname", "port"} <= self.signature.parameters.keys():
            raise TypeError(f"_create_c10d_store takes {self.signature}")

        @functools.wraps(self.create)
        def create_store(*args: Any, **kwargs: Any) -> Any:
            return self._tcp_store(*args, **kwargs)

        rendezvous._create_c10d_store = create_store
        rendezvous._rendezvous_handlers["env"] = self._open_from_env

    def _tcp_store(self, *args: Any, **kwargs: Any) -> Any:
        call = self.signature.bind(*args, **kwargs)
        hostname, port = call.arguments["hostname"], call.arguments["port"]
        if not _is_the_jobs_port(port):
            # Nobody listens on a port that the script has picked for itself, unless rank 0 does.
            return self._open(False, *args, **kwargs)
        by_agent = _agent_serves()
        version = sys.modules["torch"].__version__
        if by_agent and not versions.is_tested(version) and (why := trial.failure(hostname, port)):
            self.observer.notice(
                f"torch {version} cannot use our store ({why}), so rank 0 hosts torch's own"
            )
            hostname, _, spare = os.environ["LAUNCH_TORCH_STORE"].rpartition(":")
            call.arguments.update(hostname=hostname, port=int(spare))
            by_agent = False
        with self._listening_on_one_address():
            _opened["store"] = self._open(by_agent, *call.args, **call.kwargs)
        return _opened["store"]

    def _open(self, by_agent: bool, *args: Any, **kwargs: Any) -> Any:
        """Have torch open a TCPStore, telling it whether the agent serves it or rank 0 must."""
        asked = {"_torchelastic_use_agent_store", "_agent_store_serves"} & vars(self.module).keys()
        with _replaced(self.module, dict.fromkeys(asked, lambda *address: by_agent)):
            return self.create(*args, **kwargs)

    def _listening_on_one_address(self) -> contextlib.AbstractContextManager[None]:
        """torch's server listens on every interface, unless it is handed a socket. The address
        of a job on one node is loopback."""

        def open_store(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(_STORE_PARAMETERS, args), **kwargs)
            if given.get("is_master") and os.environ.get("GROUP_WORLD_SIZE") == "1":
                # The port is taken if an earlier store of this process is still serving it.
                with (
                    self.observer.relying("torch's own store listens on every interface"),
                    self.observer.swallow(OSError),
                ):
                    if "master_listen_fd" not in self.tcp_store.__init__.__doc__:
                        raise TypeError("TCPStore takes no master_listen_fd")
                    kwargs["master_listen_fd"] = _listen(given["host_name"], given["port"])
            return self.tcp_store(*args, **kwargs)

        return _replaced(self.module, {"TCPStore": open_store})

    def _open_from_env(self, url: str, **kwargs: Any) -> Any:
        store = os.environ.get("LAUNCH_STORE", "tcp://")
        scheme, _, path = store.partition("://")
        if scheme == "tcp":
            return self.from_env(url, **kwargs)
        given = dict(parse_qsl(url.partition("?")[2]))
        rank, size = (int(given.get(n) or os.environ[n.upper()]) for n in ("rank", "world_size"))
        dist = sys.modules["torch.distributed"]
        if scheme == "hash":
            opened = dist.HashStore()
        elif scheme == "file":  # -1: it is the agent that removes the file
            opened = dist.FileStore(unquote(path, errors="surrogateescape"), -1)
        else:
            handler = self.module._rendezvous_handlers[scheme]
            opened, rank, size = next(handler(f"{store}?rank={rank}&world_size={size}", **kwargs))
        _opened["store"] = opened
        return iter([(opened, rank, size)])

    def share_port(self) -> None:
        """A script that hosts a TCPStore on MASTER_PORT joins the agent's, which has that port.

        Newer releases of torch see to that themselves.
        """
        if not versions.insists_on_hosting(sys.modules["torch"].__version__):
            return
        tcp_store = sys.modules["torch._C._distributed_c10d"].TCPStore
        original = tcp_store.__init__

        def __init__(store: Any, *args: Any, **kwargs: Any) -> None:
            given = dict(zip(_STORE_PARAMETERS, args), **kwargs)
            if _agent_serves() and _is_the_jobs_port(given.get("port")):
                if len(args) > 3:
                    args = (*args[:3], False, *args[4:])
                else:
                    kwargs["is_master"] = False
            original(store, *args, **kwargs)

        __init__.__doc__ = original.__doc__
        tcp_store.__init__ = __init__

    def separate_groups(self, c10d: Any) -> None:
        """Give each `init_process_group` keys of its own.

        The job's store outlives a process group, so a second one would read the addresses of the
        first. The count is kept in the store, because the second may be another process's.
        """
        rendezvous = c10d.rendezvous

        @functools.wraps(rendezvous)
        def meet(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
            store, rank, size = next(rendezvous(*args, **kwargs))
            if _opened and store is _opened["store"]:
                self.counter = f"launch/groups/{size}/{rank}"
                earlier = store.add(self.counter, 0)
                if earlier or str(size) != os.environ.get("WORLD_SIZE"):
                    store = c10d.PrefixStore(f"launch/group/{size}/{earlier}", store)
            return iter([(store, rank, size)])

        c10d.rendezvous = meet

    def before_init(self, given: dict[str, Any]) -> tuple[int, int, bool]:
        """Returns the rank and the size that `init_process_group` is about to use, and whether it
        meets somewhere other than at the job's store."""
        self.counter = None
        if versions.has_old_recorder(sys.modules["torch"].__version__):
            for new, old in versions.RECORDER_VARIABLES.items():
                if new in os.environ:
                    os.environ.setdefault(old, os.environ[new])
        url = urlsplit(given.get("init_method") or "env://")
        query = dict(parse_qsl(url.query))
        rank, size = (
            given[name]
            if given.get(name, -1) >= 0
            else int(query.get(name) or os.environ[name.upper()])
            for name in ("rank", "world_size")
        )
        store = os.environ.get("LAUNCH_STORE", "")
        port = (
            os.environ.get("MASTER_PORT") if url.scheme == "env" else url.netloc.rpartition(":")[2]
        )
        is_ours = store.endswith(f":{port}") if store.startswith("tcp:") else url.scheme == "env"
        return rank, size, given.get("store") is not None or not is_ours

    def after_init(self) -> None:
        """Only a group that came about counts, so that a rank may try again to meet the others."""
        if self.counter:
            with self.observer.swallow(RuntimeError):  # rank 0 hosted the store, and has finished
                _opened["store"].add(self.counter, 1)


def _is_the_jobs_port(port: object) -> bool:
    return os.environ.get("LAUNCH_STORE", "").endswith(f":{port}")


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@contextlib.contextmanager
def _replaced(module: Any, names: dict[str, Any]) -> Iterator[None]:
    originals = {name: vars(module)[name] for name in names}
    vars(module).update(names)
    try:
        yield
    finally:
        vars(module).update(originals)


def _listen(host: str, port: int) -> int:
    """A socket on that address alone, for the caller to own."""
    import socket

    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN).detach()
