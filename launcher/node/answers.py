"""Gather what the nodes answer to a `Look`, for the client that asked this one."""

import asyncio
from collections import deque

from launcher.model import records
from launcher.model.messages import Seen
from launcher.node.files.disk import Disk
from launcher.runs.directory import write_json

_FOR_THE_OTHER_NODES = 3


class Answers:
    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        self.waiting: dict[str, list[Seen]] = {}
        self.written: deque[str] = deque(maxlen=64)

    def hear(self, seen: Seen) -> None:
        look = seen.look
        if look.id in self.written:
            return
        if look.id not in self.waiting:
            patience = look.seconds + _FOR_THE_OTHER_NODES
            asyncio.get_running_loop().call_later(patience, self._write, look.id)
        answers = self.waiting.setdefault(look.id, [])
        answers.append(seen)
        if len(answers) == look.nodes:
            self._write(look.id)

    def _write(self, id: str) -> None:
        answers = self.waiting.pop(id, None)
        if not answers or self.disk.is_stalled:
            return
        self.written.append(id)
        look = answers[0].look
        ranks = [rank for each in answers for rank in (each.profiles or each.views)]
        path = self.disk.run.live_file(look.attempt, is_profile=bool(look.seconds))

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"id": id, "ranks": records.dump(ranks)})

        self.disk.submit(write)
