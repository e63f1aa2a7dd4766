"""One DDP optimizer step. Then, by its argument: exit, idle, die once, or time many steps."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

mode = sys.argv[1]
dist.init_process_group("gloo")
width = 512 if mode == "loop" else 8
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, width))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def step() -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    model(torch.ones(256, width)).sum().backward()
    optimizer.step()
    return time.perf_counter() - start


step()
if dist.get_rank() == 0:
    print("stepped", time.time(), flush=True)
if mode == "idle":
    time.sleep(600)
if mode == "die" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.barrier()
    if dist.get_rank() == 3:
        print("dying", time.time(), flush=True)
        os.kill(os.getpid(), 9)
    dist.barrier()
if mode == "loop":
    print("mean", statistics.mean([step() for _ in range(1200)][100:]))
dist.destroy_process_group()
