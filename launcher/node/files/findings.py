"""Files that the agent writes for its ranks, so that a slow disk holds none of them up."""

import contextlib
import json
import os
import re
import time

from launcher.model.evidence import Abort
from launcher.model.plan import RankPlan
from launcher.node.files.disk import Disk
from launcher.node.peers.handshake import version
from launcher.runs.files import FORMAT, write_file, write_json

_INSTALLED = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")


class Findings:
    def __init__(self, disk: Disk, attempt: int, gang: str) -> None:
        self.disk, self.folder = disk, disk.run.attempt(attempt, gang)
        self.unwritten: dict[str, str] = {}

    def keep_dump(self, name: str, text: str) -> None:
        """If the disk falls behind, only the newest dump of each name is written."""
        name = os.path.basename(name)
        self.unwritten[name] = text

        def write() -> None:
            if newest := self.unwritten.pop(name, None):
                write_file(self.folder / "dumps" / name, newest.encode())

        self.disk.submit(write)

    def keep_versions(self, python: str, search_path: list[str]) -> None:
        """Those of the packages that a rank could import, by the names of their folders."""

        def write() -> None:
            found = {"python": python, "launch": version()}
            for folder in search_path:
                with contextlib.suppress(OSError):
                    for name in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder)))):
                        found.setdefault(name[1].lower().replace("_", "-"), name[2])
            write_json(self.folder / "versions.json", {"versions": found})

        self.disk.submit(write)

    def log_abort(self, rank: RankPlan, world_size: int, abort: Abort) -> None:
        """Add a line to the rank's c10d.jsonl, with the keys that the rank's own lines have."""
        line = {
            "format": FORMAT,
            "time": time.time(),
            "host": os.uname().nodename,
            "func_name": abort.call or "watchdog",
            "error": abort.message,
            "error_type": "SIGABRT",
            "pg_name": abort.group,
            "backend": abort.backend,
            "world_size": world_size,
            "global_rank": rank.rank,
            "local_rank": rank.local_rank,
            **dict.fromkeys(("group_size", "group_rank", "call_site")),
        }

        def write() -> None:
            with (self.folder / str(rank.rank) / "c10d.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")

        self.disk.submit(write)
