"""Programs that do not fail, and have something wrong: `flawed.py KIND`. Each runs until it has
made STEPS steps or the file `go` exists."""

import os
import random
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

KIND, RANK = sys.argv[1], int(os.environ["RANK"])
STEPS = int(os.environ.get("STEPS", 10**6))


class Pictures:
    def __len__(self):
        return 6 if KIND == "slow_epochs" else 10**6

    def __getitem__(self, _):
        if KIND == "slow_workers" or (KIND == "one_slow_worker" and RANK == 1):
            time.sleep(0.08)  # reads
        if KIND == "leaking_worker":
            kept.append(torch.ones(2**20))  # leaks
        return torch.randn(4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, batch, step):
        hidden = self.body(batch)
        if KIND == "bad_gradient" and (RANK, step) == (1, 21):
            hidden = hidden + (hidden * 0).sqrt()
        return self.head(hidden).square().mean()


def batches():
    if "worker" in KIND or KIND == "slow_epochs":
        slow_start = (lambda _: time.sleep(0.4)) if KIND == "slow_epochs" else None
        loader = DataLoader(Pictures(), 1, num_workers=1, worker_init_fn=slow_start)
        while True:
            yield from loader
    torch.manual_seed(0 if "same_seed" in KIND else RANK)
    while True:
        yield torch.randn(8, 4)


def wrapped(model):
    if KIND == "alone":
        return model
    dist.init_process_group("gloo")
    if KIND == "same_seed_sharded":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        return fully_shard(Model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return DistributedDataParallel(model)


kept, model, dice = [], wrapped(Model()), random.Random(0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if KIND == "many_threads":
    torch.set_num_threads(8 * os.cpu_count())
if KIND == "garbage":
    kept = [[number] for number in range(400_000)]
is_over = torch.zeros(1)
for step, batch in enumerate(batches(), 1):
    if KIND == "bad_sample" and (RANK, step) == (1, 21):
        batch[0, 0] = torch.nan
    if KIND == "leaking_rank" and RANK == 1:
        kept.append(torch.ones(2**20))
    if KIND == "garbage":
        recent = [[] for _ in range(60_000)]
    if KIND == "uneven":
        time.sleep(0.08 * (dice.randrange(dist.get_world_size()) == RANK))
    if KIND == "many_threads":
        for _ in range(20):
            torch.ones(256, 256).matmul(torch.ones(256, 256)).relu()
    time.sleep(0.02)
    optimizer.zero_grad()
    model(batch, step).backward()  # backward
    if not (KIND == "skips_a_step" and (RANK, step) == (2, 5)):
        optimizer.step()
    is_over[0] = step >= STEPS or os.path.exists("go")
    if dist.is_initialized():
        dist.all_reduce(is_over)
    if is_over:
        break
print("made", step)
if dist.is_initialized():
    dist.destroy_process_group()
