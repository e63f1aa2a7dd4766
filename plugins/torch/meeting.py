"""Runs inside ranks: takes an unchanged `init_process_group()` to the job's store."""

from __future__ import annotations

import functools
import os
import sys
from urllib.parse import parse_qsl, unquote, urlsplit

from . import versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from launcher.hookspecs import Observer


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
        self.module = rendezvous
        self.create, self.from_env = (
            rendezvous._create_c10d_store,
            rendezvous._rendezvous_handlers["env"],
        )

        @functools.wraps(self.create)
        def create_store(*args: Any, **kwargs: Any) -> Any:
            return self._tcp_store(*args, **kwargs)

        rendezvous._create_c10d_store = create_store
        rendezvous._rendezvous_handlers["env"] = self._open_from_env

    def _tcp_store(self, hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if not os.environ.get("LAUNCH_STORE", "").endswith(f":{port}"):
            # Nobody listens on a port that the script has picked for itself, unless rank 0 does.
            return self._open(False, hostname, port, *args, **kwargs)
        by_agent = self.module._torchelastic_use_agent_store()
        version = sys.modules["torch"].__version__
        if by_agent and not versions.can_use_our_store(version):
            self.observer.notice(versions.untested(version))  # the plan could not know
            hostname, _, spare = os.environ["LAUNCH_TORCH_STORE"].rpartition(":")
            by_agent, port = False, int(spare)
        _opened["store"] = self._open(by_agent, hostname, port, *args, **kwargs)
        return _opened["store"]

    def _open(self, by_agent: bool, *args: Any, **kwargs: Any) -> Any:
        """Have torch open a TCPStore, telling it whether the agent serves it or rank 0 must."""
        names = vars(self.module)
        asked = {"_torchelastic_use_agent_store", "_agent_store_serves"} & names.keys()
        originals = {name: names[name] for name in asked}
        names.update(dict.fromkeys(asked, lambda *address: by_agent))
        try:
            return self.create(*args, **kwargs)
        finally:
            names.update(originals)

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
            given = dict(zip(("host_name", "port", "world_size", "is_master"), args), **kwargs)
            by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if by_agent and os.environ.get("LAUNCH_STORE", "").endswith(f":{given.get('port')}"):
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
            _opened["store"].add(self.counter, 1)
