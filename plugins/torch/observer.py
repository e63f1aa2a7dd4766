"""Runs inside ranks: connects torch to the job's store, and torch's recorder to the observer."""

from __future__ import annotations

import contextlib
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from launcher.hookspecs import Observer


def install(observer: Observer) -> None:
    from . import captured, recorder
    from .collectives import Collectives
    from .meeting import Meeting

    meeting = Meeting(observer)

    def observe(c10d: Any) -> None:
        observer.imported("torch")
        meeting.share_port()
        meeting.separate_groups(c10d)
        collectives = Collectives(observer, c10d, meeting)

        def operations(dump: bool) -> list[dict[str, Any]]:
            groups, found = collectives.groups_by_name(), []
            for name, trace in _traces(with_entries=True):
                entries = trace.get("entries") or []
                trace["entries"] = [e for e in entries if e["time_created_ns"] >= collectives.since]
                found += recorder.operations(trace["entries"], groups)
                if dump and trace["entries"]:
                    with observer.swallow(OSError):
                        _write_dump(name, trace, groups)
            return found

        observer.progress, observer.operations = _progress, operations
        observer.released = collectives.all_groups_freed

    observer.on_import("torch.distributed.distributed_c10d", observe)
    observer.on_import("torch.distributed.rendezvous", meeting.redirect)
    observer.on_late_import |= dict.fromkeys(captured.CAPTURING, captured.capture_default_group)
    observer.holders += ["torch.distributed.distributed_c10d", *captured.CAPTURING]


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
    with open(f"{path}.tmp", "w") as file:
        file.write(json.dumps(trace))
    os.replace(f"{path}.tmp", path)
