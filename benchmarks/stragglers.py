"""How often a slow rank is named, and a balanced job accused. `JOBS` is how many of each there are."""

import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import LAUNCH, PROGRAMS, Row, output

PACE = PROGRAMS / "paced.py"
KINDS = {"ddp": "DDP", "fsdp": "FSDP2", "pipeline": "pipeline", "jax": "JAX"}
JOBS, WITHIN = int(os.environ.get("JOBS", 40)), 30
SLOW_LINE = next(
    n for n, line in enumerate(PACE.read_text().split("\n"), 1) if "# the slow line" in line
)


class Case(NamedTuple):
    kind: str
    seed: int
    ranks: int
    slow: int | None
    extra: float


class Outcome(NamedTuple):
    named_at: int | None
    """The step by which the slow rank had been named, with its line."""
    has_accused_another: bool


def cases(are_slow: bool, first_seed: int, count: int) -> Iterator[Case]:
    for seed, kind in zip(range(first_seed, first_seed + count), itertools.cycle(KINDS)):
        dice = random.Random(seed)
        ranks = dice.randint(4, 8)
        slow = dice.randrange(ranks) if are_slow else None
        yield Case(kind, seed, ranks, slow, dice.choice([0.2, 0.2, 0.3, 0.5]))


def run(case: Case) -> Outcome:
    fault = [] if case.slow is None else [case.slow, case.extra]
    folder, framework = f"run{case.seed}", "jax" if case.kind == "jax" else "torch"
    words = [
        f"run.dir={folder}",
        f"topology.processes_per_node={case.ranks}",
        f"framework={framework}",
        "accelerator=cpu",
        "--",
        PROGRAMS / f"paced_{framework}.py",
        case.kind,
        case.seed,
        *fault,
    ]
    stepped = [
        float(line.split()[-1]) for line in output(*LAUNCH, *words).splitlines() if "] step" in line
    ]
    events = map(json.loads, Path(folder, "events.jsonl").read_text().splitlines())
    told = [event for event in events if event["event"] == "straggler"]
    right = [
        e
        for e in told
        if e["ranks"] == [case.slow] and (e["location"] or {}).get("line") == SLOW_LINE
    ]
    named_at = sum(moment <= right[0]["time"] for moment in stepped) if right else None
    outcome = Outcome(named_at, any(event["ranks"] != [case.slow] for event in told))
    print(case, outcome, [event["slowdown"] for event in told], file=sys.stderr)
    return outcome


@contextlib.contextmanager
def loaded() -> Iterator[None]:
    """With a busy loop for each core."""
    loops = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for _ in os.sched_getaffinity(0)
    ]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def summary(what: str, found: dict[Case, Outcome]) -> Row:
    steps = [each.named_at for each in found.values() if each.named_at and each.named_at <= WITHIN]
    accused = f"{sum(each.has_accused_another for each in found.values())} of {len(found)} accuse a healthy rank"
    if all(case.slow is None for case in found):
        return Row(what, accused, "", "")
    median = f"; median {statistics.median(steps):.0f}" if steps else ""
    named = f"{len(steps)} of {len(found)} named within {WITHIN} steps{median}"
    return Row(what, named, accused, f"{len(steps) / len(found):.0%}")


def stragglers() -> list[Row]:
    def all_of(chosen: Iterator[Case]) -> dict[Case, Outcome]:
        listed = list(chosen)
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(listed, pool.map(run, listed), strict=True))

    slow, balanced = all_of(cases(True, 0, JOBS)), all_of(cases(False, 1000, JOBS // 2))
    with loaded():
        slow_loaded = all_of(cases(True, 2000, JOBS // 5))
        balanced_loaded = all_of(cases(False, 3000, JOBS // 2))
    return [
        *(
            summary(f"A slow rank, {name}", {c: each for c, each in slow.items() if c.kind == kind})
            for kind, name in KINDS.items()
        ),
        summary("A slow rank, in all", slow),
        summary("A slow rank, on a loaded machine", slow_loaded),
        summary("Balanced jobs", balanced),
        summary("Balanced jobs, on a loaded machine", balanced_loaded),
    ]
