"""Fetching a job's files, and copying its checkpoints between nodes. These need the ssh hosts."""

import contextlib
import shutil
import subprocess
import time
from pathlib import Path

import psutil
from clusters import cluster
from measure import LAUNCH, Failed, Row, medians, output, seconds

WRITES = """
import os, sys
count, size = map(int, sys.argv[1:])
for number in range(count):
    folder = f"{os.environ['LAUNCH_RUN_DIR']}/out/{number // 100}"
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(size))
print(os.environ["LAUNCH_RUN_DIR"])
"""
SAVES = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
weights, flags = torch.rand(125_000_000 if dist.get_rank() == 0 else 1), torch.zeros(1)
steps, saves, saving, began = 0, 0, 0, time.monotonic()
while not flags.item():
    time.sleep(0.05)
    elapsed = time.monotonic() - began
    if dist.get_rank() == 0 and elapsed > 1 + 20 * saves and saves < 3:
        torch.save(weights, os.environ["LAUNCH_RUN_DIR"] + "/checkpoint.pt")
        saves += 1
    steps, flags[0] = steps + 1, elapsed > 60
    dist.all_reduce(flags)
if dist.get_rank() == 0: print("steps", steps)
"""


def _timed_with_memory(*command: object) -> tuple[float, int]:
    """The memory is the sum of the peaks of `launch pull` and of its other end."""
    began, peaks = time.perf_counter(), dict[int, int]()
    process = subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if process.wait(0.25):
                raise Failed(f"{command} failed")
            return time.perf_counter() - began, sum(peaks.values())
        for each in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                if each.info["name"].startswith(("python", "launch")):
                    if {"pull", "--relay"} & {*each.cmdline()}:
                        status = Path(f"/proc/{each.pid}/status").read_text()
                        peaks[each.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])


def _fetching(what: str, login: list[object], count: int, size: int) -> Row:
    words = ["backend=ssh", "backend.hosts=node1", "framework=none", "backend.max_fetch=0"]
    said = output(*login, *LAUNCH, *words, "run.dir=run", "--", "writes.py", count, size)
    shutil.copytree("run", "unfetched")
    peaks = []

    def ours() -> float:
        shutil.rmtree("run")
        shutil.copytree("unfetched", "run")
        took, peak = _timed_with_memory(*login, *LAUNCH, "pull", "run")
        peaks.append(peak)
        assert sum(path.is_file() for path in Path("run/out").rglob("*")) == count
        return took

    def rsync() -> float:
        shutil.rmtree("copy", ignore_errors=True)
        return seconds(*login, "rsync", "-a", f"node1:{said.split()[-1]}/", "copy")

    our_time, theirs = medians(ours, rsync, rounds=5)
    for folder in ("copy", "unfetched"):
        shutil.rmtree(folder)
    output(*login, *LAUNCH, "clean", ".", "--keep=0", "--yes")
    ratio = f"{our_time / theirs:.2f}x the time"
    return Row(what, f"{our_time:.2f} s, {max(peaks) / 1e6:.0f} MB", f"rsync {theirs:.2f} s", ratio)


def fetching() -> list[Row]:
    Path("writes.py").write_text(WRITES)
    with cluster("ssh", "sshd") as folder:
        if not folder or not shutil.which("rsync"):
            return []
        login: list[object] = [folder / "bin/on-host", "login"]
        return [
            _fetching("ssh: fetch 4 files of 500 MB", login, 4, 500_000_000),
            _fetching("ssh: fetch 20,000 files of 4 kB", login, 20_000, 4000),
        ]


def copying() -> list[Row]:
    """The peer is the same job with restart.max=0, for which no copies are made."""
    Path("saves.py").write_text(SAVES)
    with cluster("ssh", "sshd") as folder:
        if not folder:
            return []
        launch = [folder / "bin/on-host", "login", *LAUNCH]
        words = ["backend=ssh", "backend.hosts=[node1,node2]", "backend.max_fetch=0", "run.dir=run"]

        def steps(restarts: int) -> float:
            said = output(*launch, *words, f"restart.max={restarts}", "--", "saves.py")
            output(*launch, "pull", "--give-up", "run")
            output(*launch, "clean", ".", "--keep=0", "--yes")
            return int(said.split()[-1])

        copied, plain = medians(lambda: steps(1), lambda: steps(0))
    what = "ssh, 2 hosts: steps in 60 s, saving 500 MB every 20 s"
    return [Row(what, f"{copied:.0f}", f"no copies {plain:.0f}", f"{1 - copied / plain:.1%} lost")]
