"""Training with a known pace: `paced.py KIND SEED [SLOW_RANK EXTRA]`.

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


def with_torch():
    import torch
    import torch.distributed as dist

    class Stage(torch.nn.Linear):
        def forward(self, x):
            work(WORK / MICROBATCHES)
            return super().forward(x)

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    x = torch.ones(MICROBATCHES, 32)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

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

    return step, dist.destroy_process_group


def with_jax():
    import jax
    import numpy as np

    jax.distributed.initialize()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.make_array_from_process_local_data(sharding, np.ones((64, 64), "float32"))
    loss = jax.jit(lambda x: (x @ np.ones((64, 64), "float32")).mean())

    def step():
        work(WORK)
        float(loss(x))

    return step, lambda: None


step, finish = with_jax() if kind == "jax" else with_torch()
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
finish()
