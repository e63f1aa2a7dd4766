"""What a node is given besides code: the job, and the first files of its run directory's record."""

import os
from pathlib import Path

from launcher.model import records
from launcher.model.job import Job
from launcher.model.protocol import Order
from launcher.shipping.variables import forwarded


def order_for(job: Job) -> Order:
    record = Path(job.own_dir).parent
    paths = [record / "run.json", record / "config.yaml", *record.glob("call/*")]
    paths += sorted(Path(job.own_dir, "plugins").rglob("*"))
    files = {os.path.relpath(path, record): path.read_bytes() for path in paths if path.is_file()}
    return Order(records.dump(job), files, forwarded(job.config.job, os.environ))
