"""Training that checkpoints, and ends with the same weights however often it is interrupted.

With `--kill 0.02`, each rank has that chance of being killed at every step. The global batch is
fixed, so the job can also go on with a different number of ranks.
"""

import argparse
import hashlib
import os
import random
import signal
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--kill", type=float, default=0)
parser.add_argument("--pause", type=float, default=0, help="seconds that a step takes")
args = parser.parse_args()

SHARDS = 12
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
checkpoint = os.path.join(os.environ["LAUNCH_RUN_DIR"], "checkpoint.pt")

first_step, weights = 0, torch.zeros(8)
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint)
    first_step, weights = saved["step"], saved["weights"]
if rank == 0 and first_step:
    print(f"resuming from step {first_step} with {world_size} ranks")

for step in range(first_step, args.steps):
    # A row for each shard keeps the sum's order, and so its rounding, the same for any world size.
    gradients = torch.zeros(SHARDS, 8)
    for shard in range(rank, SHARDS, world_size):
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * SHARDS + shard))
        gradients[shard] = x.T @ (x @ weights - x @ torch.arange(8.0)) / len(x)
    dist.all_reduce(gradients)
    weights -= 0.1 * gradients.mean(0)
    if rank == 0:
        torch.save({"step": step + 1, "weights": weights}, f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
    if random.random() < args.kill:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(args.pause)

if rank == 0:
    print("weights", hashlib.sha256(str(weights.tolist()).encode()).hexdigest()[:16])
dist.destroy_process_group()
