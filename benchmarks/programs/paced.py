"""The known pace of `paced_torch.py` and `paced_jax.py`, which take `KIND SEED [SLOW_RANK EXTRA]`.

Sleeping stands for a device's work, so that eight ranks can take their steps together on two cores.
Every job has what must not be taken for a straggler: a slow first step on one rank, a checkpoint and
an evaluation on rank 0, steps that vary, and hiccups that move from rank to rank.
"""

import os
import random
import sys
import time

kind, seed = sys.argv[1], int(sys.argv[2])
slow_rank, extra = (int(sys.argv[3]), float(sys.argv[4])) if sys.argv[3:] else (None, 0)
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, MICROBATCHES = int(os.environ.get("STEPS", 36)), 8
WORK = 0.32 if kind == "pipeline" else random.Random(seed).uniform(0.12, 0.2)
own, shared = random.Random(f"{seed} {rank}"), random.Random(seed)


def augment(seconds):
    time.sleep(seconds)  # the slow line


def work(seconds):
    time.sleep(seconds * own.uniform(0.95, 1.05))
    if rank == slow_rank:
        augment(seconds * extra)


def train(step):
    for number in range(STEPS):
        if number == 0 and rank == seed % size:
            time.sleep(1)
        if shared.randrange(3 * size) == rank:
            time.sleep(WORK * own.uniform(0.2, 0.8))
        step()
        if rank == 0:
            print("step", number + 1, time.time(), flush=True)
            if number % 12 == 11:
                time.sleep(3 * WORK if number % 24 == 11 else 0.5 * WORK)
