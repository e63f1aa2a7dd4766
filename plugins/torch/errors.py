"""Runs inside ranks: writes a line to the rank's c10d.jsonl for each call that fails."""

from __future__ import annotations

import json
import os
import sys
from time import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .groups import Groups

_FROM_VARIABLES = {"world_size": "WORLD_SIZE", "global_rank": "RANK", "local_rank": "LOCAL_RANK"}


def log(groups: Groups, name: str, process_group: Any, error: BaseException) -> None:
    observer, c10d = groups.observer, groups.c10d
    line: dict[str, Any] = {"format": 1, "time": time(), "host": os.uname().nodename}
    line |= dict.fromkeys(("pg_name", "backend", "group_size", "group_rank"))
    line |= {"func_name": name, "error": str(error), "error_type": type(error).__name__}
    for key, variable in _FROM_VARIABLES.items():
        line[key] = int(os.environ[variable]) if variable in os.environ else None
    with observer.swallow(Exception):  # there may be no process group, yet or any more
        line |= {"world_size": c10d.get_world_size(), "global_rank": c10d.get_rank()}
        line |= {"pg_name": groups.get(process_group).name}
        line |= {"backend": str(c10d.get_backend(process_group))}
        line |= {"group_size": c10d.get_world_size(process_group)}
        line |= {"group_rank": c10d.get_rank(process_group)}
        if "nccl" in line["backend"]:
            line["nccl_version"] = ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    site = observer.call_site()
    line["call_site"] = site and {key: site[key] for key in ("file", "line", "function")}
    with open(os.path.join(os.environ["LAUNCH_LOG_DIR"], "c10d.jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")
