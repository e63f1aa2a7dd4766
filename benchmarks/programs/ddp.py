"""One DDP step with AdamW. Then, by its argument: exit, idle, or die once."""

import os
import sys
import time

import torch
import torch.distributed as dist

mode = sys.argv[1]
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model(torch.ones(256, 8)).sum().backward()
optimizer.step()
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
dist.destroy_process_group()
