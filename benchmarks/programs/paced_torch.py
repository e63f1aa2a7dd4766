"""DDP, FSDP2 or a pipeline, at the pace of `paced.py`."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

# isort: split
from paced import MICROBATCHES, WORK, kind, rank, size, train, work


class Stage(torch.nn.Linear):
    def forward(self, x):
        work(WORK / MICROBATCHES)
        return super().forward(x)


dist.init_process_group(os.environ.get("PACED_BACKEND", "gloo"))
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
x = torch.ones(MICROBATCHES, 32)
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif kind == "fsdp":
    mesh = init_device_mesh("cpu", (size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
else:
    model = Stage(32, 32)
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICROBATCHES, torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def step():
    if kind == "pipeline":
        schedule.step(*([x] if rank == 0 else []), target=x if rank == size - 1 else None)
    else:
        work(WORK)
        model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    x.sum().item()  # as for a loss that is logged, which makes a host wait for its device


train(step)
dist.destroy_process_group()
