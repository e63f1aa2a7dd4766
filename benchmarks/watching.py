"""`launch --watch`: from a save to the next first step, and what many reruns leave behind."""

import contextlib
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from clusters import FOUR_EACH, cluster
from measure import BIN, LAUNCH, PROGRAMS, ROUNDS, TORCHRUN, Row, faster, output

SCRIPT = (PROGRAMS / "ddp.py").read_text()
RERUNS = 200


@contextlib.contextmanager
def watched(*command: object) -> Iterator[tuple[psutil.Popen, Callable[[], str]]]:
    """The process, and a function that saves train.py and returns what the next run prints."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = psutil.Popen([*map(str, command)], text=True, **pipes)

    def until_it_rests() -> str:
        lines = []
        while "watching:" not in (line := process.stdout.readline()):
            assert line, "".join(lines)
            lines.append(line)
        return "".join(lines)

    def save() -> str:
        Path("train.py").write_text(f"# An edit.\n{Path('train.py').read_text()}")
        return until_it_rests()

    try:
        until_it_rests()
        yield process, save
    finally:
        process.communicate("q")


def until_a_step(start: Callable[[], str]) -> float:
    began = time.time()
    return float(start().partition("stepped ")[2].split()[0]) - began


def in_turns(what: str, peer: str, ours: Callable[[], str], theirs: Callable[[], str]) -> Row:
    rounds = [(until_a_step(ours), until_a_step(theirs)) for _ in range(ROUNDS)]
    return faster(what, peer, *map(statistics.median, zip(*rounds, strict=True)))


def rerun() -> list[Row]:
    Path("train.py").write_text(SCRIPT)
    words = "--nproc-per-node=8", "train.py", "exit"
    with watched(*LAUNCH, "--watch", *words) as (_, save):
        what = "`--watch`, 8 DDP ranks: from a save to the first step"
        return [in_turns(what, "torchrun", save, lambda: output(*TORCHRUN, *words))]


def rerun_over_ssh() -> list[Row]:
    Path("train.py").write_text(SCRIPT)
    with cluster("ssh", "sshd") as folder:
        if not folder:
            return []
        on_host = folder / "bin/on-host"
        for node in ("node1", "node2"):
            output(on_host, node, "sh", "-c", f"echo {shlex.quote(SCRIPT)} >/tmp/train.py")

        def torchrun(rank: int) -> str:
            flags = [*FOUR_EACH, f"--node-rank={rank}", "--master-addr=node1", "/tmp/train.py"]
            return output(
                on_host, "login", "ssh", f"node{rank + 1}", BIN / "torchrun", *flags, "exit"
            )

        def theirs() -> str:
            with ThreadPoolExecutor() as pool:
                return "".join(pool.map(torchrun, range(2)))

        words = "backend=ssh", "backend.hosts=[node1,node2]", "topology.processes_per_node=4"
        with watched(on_host, "login", *LAUNCH, "--watch", *words, "--", "train.py", "exit") as (
            _,
            save,
        ):
            return [
                in_turns("The same over ssh, 2 hosts x 4 ranks", "ssh + torchrun", save, theirs)
            ]


def reruns() -> list[Row]:
    def census(process: psutil.Process) -> tuple[int, int, float]:
        time.sleep(1)
        everyone = [process, *process.children(recursive=True)]
        memory = sum(each.memory_info().rss for each in everyone) / 2**20
        return len(everyone), sum(each.num_fds() for each in everyone), memory

    Path("train.py").write_text("import os\nprint('ran')\nexit(os.environ['RANK'] == '0')")
    with watched(*LAUNCH, "--watch", "--nproc-per-node=8", "train.py") as (process, save):
        for _ in range(10):
            save()
        before = census(process)
        for _ in range(RERUNS):
            save()
        processes, descriptors, memory = (
            b - a for a, b in zip(before, census(process), strict=True)
        )
    grown = f"{processes:+} processes, {descriptors:+} descriptors, {memory:+.1f} MiB"
    return [Row(f"Growth over {RERUNS} reruns", grown, "", "")]
