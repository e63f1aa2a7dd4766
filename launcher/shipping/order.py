"""What a node is given besides code: the job, and the first files of its run directory."""

import base64
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.model import records
from launcher.model.job import Job


def as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def as_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


@dataclass(frozen=True)
class Order:
    job: dict[str, Any]
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> "Order":
        folder = Path(job.run_dir)
        paths = [folder / "run.json", folder / "config.yaml", *folder.glob("call/*")]
        files = {os.path.relpath(p, folder): as_text(p.read_bytes()) for p in paths if p.exists()}
        return cls(records.dump(job), files)

    def encode(self) -> bytes:
        return json.dumps(records.dump(self)).encode()
