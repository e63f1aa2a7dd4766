"""Redraw docs/top.svg: `launch top` on a real job of eight ranks, of which one is slow."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from launcher.cli import top
from launcher.client import finding

PICTURE, WIDTH = Path(__file__).with_name("top.svg"), 104
TRAIN = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
def load_batch():
    time.sleep(0.4 if dist.get_rank() == 5 else 0.1)
    return torch.randn(64, 8)
for step in range(1000):
    loss = model(load_batch()).square().mean()
    loss.backward()
    optimizer.step(), optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3f}")
"""
AS_NODE1 = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname node1; exec "$@"', "-"]
LAUNCH = [sys.executable, "-m", "launcher"]


def frame_in_which_the_others_wait() -> Console:
    while True:
        time.sleep(0.1)
        run = finding.latest("runs/train")
        views = run.views() or []
        has_straggler = any(event["event"] == "straggler" for event in run.events())
        if has_straggler and sum(view.state == "waiting" for view in views) == 7:
            console = Console(record=True, width=WIDTH)
            console.print(top.frame(run, views, 24, WIDTH))
            return console


def main() -> None:
    Path("train.py").write_text(TRAIN.lstrip())
    words = ["run.dir=runs/train", "topology.processes_per_node=8", "backend.detach=true"]
    subprocess.run([*AS_NODE1, *LAUNCH, *words, "accelerator=cpu", "--", "train.py"], check=True)
    try:
        svg = frame_in_which_the_others_wait().export_svg(title="launch top", unique_id="top")
    finally:
        subprocess.run([*LAUNCH, "cancel"], check=True)
    PICTURE.write_text(
        re.sub(r"@font-face \{[^}]*\}\s*", "", svg)
    )  # those are fetched from the web


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
