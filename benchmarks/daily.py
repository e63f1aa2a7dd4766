"""Listing runs, a local sweep, and a job with a node that keeps crashing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from measure import LAUNCH, PROGRAMS, Row, free_port, medians, output, seconds

ROOT = PROGRAMS.parent.parent
RECORD = ("run.json", "report.json", ".launch-run/run.json", ".launch-run/start-0/report.json")
READ = """
import glob, json
for name in ("run", "report"):
    for path in glob.glob(f"runs/*/{name}.json"):
        with open(path, "rb") as file: json.load(file)
"""


def runs() -> list[Row]:
    """Start-up is what each takes over a folder with one run."""
    output(*LAUNCH, "run.dir=good", "--nproc-per-node=4", "--no-python", "true")
    subprocess.run(
        [*LAUNCH, "run.dir=bad", "--nproc-per-node=4", "--no-python", "false"], capture_output=True
    )

    def add(number: int) -> None:
        Path(f"runs/{number}/.launch-run/start-0").mkdir(parents=True)
        for name in RECORD:
            shutil.copy(Path("good" if number % 4 else "bad", name), f"runs/{number}/{name}")

    def both() -> list[float]:
        return medians(
            lambda: seconds(*LAUNCH, "runs"), lambda: seconds(sys.executable, "-c", READ), rounds=9
        )

    add(0)
    before = both()
    for number in range(1, 5001):
        add(number)
    assert len(json.loads(output(*LAUNCH, "runs", "--json"))["runs"]) == 5001
    ours, reading = (after - start for after, start in zip(both(), before, strict=True))
    peer = f"only reading their JSON {reading:.2f} s"
    return [
        Row("`launch runs`, 5,000 runs", f"{ours:.2f} s", peer, f"{ours / reading:.2f}x the time")
    ]


def sweep() -> list[Row]:
    Path("nvml").mkdir()
    shutil.copy(ROOT / "tests/support/fake_nvml.py", "nvml/pynvml.py")
    Path("trial.py").write_text("import time; time.sleep(3)")

    def took(*words: str) -> float:
        command = [*LAUNCH, "--multirun", "accelerator=cuda", "job.args.n=range(8)", *words]
        return seconds(*command, "--", "trial.py", PYTHONPATH="nvml")

    ours, in_turn = medians(took, lambda: took("backend.max_parallel=1"))
    peer, ratio = f"one after another {in_turn:.2f} s", f"{ours / in_turn:.2f}x the time"
    return [Row("A sweep of 8 trials of 3 s on 4 fake GPUs", f"{ours:.2f} s", peer, ratio)]


def spare() -> list[Row]:
    program = ["--", ROOT / "examples/resumable.py", "--steps=40", "--pause=0.05"]
    calm = output(*LAUNCH, *program).split()[-1]
    words = ["topology.nodes=2", "topology.spares=1", "restart.max=3", "run.dir=shared"]
    words += [f"store.endpoint=127.0.0.1:{free_port()}"]
    nodes = [
        subprocess.Popen(
            [
                *LAUNCH,
                *words,
                f"topology.node_rank={number}",
                *program,
                f"--kill={0.5 * (number == 1)}",
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for number in range(3)
    ]
    weights = "".join(node.communicate()[0] for node in nodes).partition("weights ")[2].strip()
    report = json.loads(Path("shared/report.json").read_text())
    ours = f"{report['attempts']} attempts, {len(report['excluded'])} node left out"
    same = "the same weights" if weights == calm else "OTHER WEIGHTS"
    return [
        Row(
            "A job with a spare, whose second node keeps crashing", ours, "an undisturbed job", same
        )
    ]
