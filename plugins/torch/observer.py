"""Runs inside ranks: connects torch to the job's store, and torch's recorder to the observer."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from urllib.parse import parse_qsl, unquote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from launcher.hookspecs import Observer


def install(observer: Observer) -> None:
    from . import recorder
    from .collectives import Collectives

    def observe(c10d: Any) -> None:
        collectives = Collectives(observer, c10d)

        def operations(dump: bool) -> list[dict[str, Any]]:
            groups, found = collectives.groups_by_name(), []
            for name, trace in _traces(with_entries=True):
                entries = trace.get("entries") or []
                trace["entries"] = [e for e in entries if e["time_created_ns"] >= collectives.since]
                found += recorder.operations(trace["entries"], groups)
                if dump and trace["entries"]:
                    _write_dump(name, trace, groups)
            return found

        observer.progress, observer.operations = _progress, operations

    observer.on_import("torch.distributed.distributed_c10d", observe)
    observer.on_import("torch.distributed.rendezvous", _redirect_rendezvous)
    observer.after_fork.append(_reseed)
    observer.holders.append("torch.distributed.distributed_c10d")


def _reseed() -> None:
    generator = sys.modules["torch"].default_generator
    if generator.initial_seed() >= 2**32:  # from entropy; people choose small ones
        generator.seed()


def _traces(with_entries: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for package, name in (("torch", "fr"), ("torch", "nccl"), ("torch_npu", "hccl")):
        with contextlib.suppress(KeyError, AttributeError, RuntimeError, ValueError):
            dump = getattr(sys.modules[package]._C._distributed_c10d, f"_dump_{name}_trace_json")
            yield name, json.loads(dump(includeCollectives=with_entries))


def _progress() -> tuple[object, bool]:
    counts = [
        (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
        for _, trace in _traces(with_entries=False)
        for group in (trace.get("pg_status") or {}).values()
    ]
    return counts, any(enqueued > completed for enqueued, completed in counts)


def _write_dump(name: str, trace: dict[str, Any], groups: dict[str, tuple[list[int], str]]) -> None:
    trace["pg_config"] = {  # gloo leaves the ranks out
        group: {"name": group, "desc": "", "ranks": str(ranks)}
        for group, (ranks, _) in groups.items()
    }
    attempt, rank = os.path.split(os.environ["LAUNCH_RANK_DIR"])
    path = os.path.join(attempt, "dumps", f"{'' if name == 'fr' else f'{name}_'}rank_{rank}.json")
    with contextlib.suppress(OSError):
        with open(f"{path}.tmp", "w") as file:
            file.write(json.dumps(trace))
        os.replace(f"{path}.tmp", path)


def _redirect_rendezvous(module: Any) -> None:
    create, from_env = module._create_c10d_store, module._rendezvous_handlers["env"]
    uses_agent = module._torchelastic_use_agent_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        # Nobody listens on a port that the script has picked for itself, unless its rank 0 does.
        ours = os.environ.get("LAUNCH_STORE", "").endswith(f":{port}")
        module._torchelastic_use_agent_store = uses_agent if ours else lambda: False
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            module._torchelastic_use_agent_store = uses_agent

    def env_handler(url: str, **kwargs: Any) -> Any:
        store = os.environ.get("LAUNCH_STORE", "tcp://")
        scheme, _, path = store.partition("://")
        if scheme == "tcp":
            return from_env(url, **kwargs)
        given = dict(parse_qsl(url.partition("?")[2]))
        rank, size = (int(given.get(n) or os.environ[n.upper()]) for n in ("rank", "world_size"))
        dist = sys.modules["torch.distributed"]
        if scheme == "hash":
            return iter([(dist.HashStore(), rank, size)])
        if scheme == "file":  # -1: it is the agent that removes the file
            return iter([(dist.FileStore(unquote(path, errors="surrogateescape"), -1), rank, size)])
        return module._rendezvous_handlers[scheme](
            f"{store}?rank={rank}&world_size={size}", **kwargs
        )

    module._create_c10d_store = create_store
    module._rendezvous_handlers["env"] = env_handler
