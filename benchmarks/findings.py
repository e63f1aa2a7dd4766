"""Whether healthy jobs get a finding, and what job.check_training changes and costs."""

import itertools
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import LAUNCH, PROGRAMS, ROUNDS, Row, output
from stragglers import loaded

HEALTHY = PROGRAMS.parents[1] / "tests/support/healthy.py"
FAMILIES = {
    "DDP": ("ddp", "loader", "accumulation", "masks", "uneven_data", "zero"),
    "FSDP2": ("fsdp2", "hybrid_shards"),
    "Tensor-parallel": ("tensor_parallel",),
    "Pipeline": ("pipeline",),
    "Mixed precision": ("mixed_precision",),
    "Compiled": ("compiled",),
    "Lightning": ("lightning",),
    "Hugging Face's Trainer": ("hugging_face",),
    "JAX": ("jax",),
}
STEPS, SECONDS_A_STEP = 120, 0.05


class Outcome(NamedTuple):
    findings: list[str]
    weights: list[str]


def run(kind: str, ranks: int, is_checked: bool) -> Outcome:
    folder = f"run-{os.urandom(4).hex()}"
    program = [PROGRAMS / "healthy_jax.py"] if kind == "jax" else [HEALTHY, kind]
    words = [f"run.dir={folder}", f"topology.processes_per_node={ranks}", "accelerator=cpu"]
    words.append(f"job.check_training={is_checked}")
    printed = output(*LAUNCH, *words, "--", *program, STEPS, SECONDS_A_STEP)
    report = json.loads(Path(folder, "report.json").read_text())
    findings = [each["summary"] for each in report["findings"]]
    print(kind, ranks, is_checked, findings, file=sys.stderr)
    return Outcome(findings, sorted(line for line in printed.splitlines() if "] weights" in line))


def findings() -> list[Row]:
    jobs = list(itertools.product(itertools.chain(*FAMILIES.values()), (2, 4)))

    def all_of(is_checked: bool) -> dict[tuple[str, int], Outcome]:
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(jobs, pool.map(lambda job: run(*job, is_checked), jobs), strict=True))

    plain, checked = all_of(False), all_of(True)
    with loaded():
        under_load = all_of(True)
    rows = []
    for family, kinds in FAMILIES.items():
        own = [job for job in jobs if job[0] in kinds]
        pairs = [(plain[job], each[job]) for job in own for each in (checked, under_load)]
        alarms = sum(bool(one.findings or other.findings) for one, other in pairs)
        same = sum(bool(one.weights) and one.weights == other.weights for one, other in pairs)
        counts = f"{alarms} of {len(pairs)} have a finding", f"{same} have the same weights"
        rows.append(Row(f"Healthy jobs: {family}", *counts, ""))
    return rows


def checking() -> list[Row]:
    def share(_: int) -> dict[str, float]:
        words = "topology.processes_per_node=1", "job.check_training=true", "logs.prefix=''"
        return json.loads(output(*LAUNCH, *words, "--", PROGRAMS / "checked.py"))

    runs = [*map(share, range(ROUNDS))]
    step, checks = (statistics.median(run[key] for run in runs) for key in ("step", "checks"))
    what = "Time in job.check_training, for each step"
    return [
        Row(
            what, f"{checks * 1e3:.2f} ms", f"a step of {step * 1e3:.0f} ms", f"{checks / step:.1%}"
        )
    ]
