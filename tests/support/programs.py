"""Training programs as people write them, healthy or with a classic fault: `programs.py NAME`.

A comment that names a program marks the line that its verdict must point to.
"""

import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from backends import backend
from torch import nn

DEVICE = torch.device("cuda:0" if os.environ.get("TEST_BACKEND") == "nccl" else "cpu")


def ones(*shape, **options):
    return torch.ones(*shape, device=DEVICE, **options)


def settle():
    """On a device, this is where a rank waits."""
    dist.all_reduce(total := ones(1))
    return total.item()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, batch, both=True):
        return self.one(batch) + self.other(batch) if both else self.one(batch)


def ddp():
    return nn.parallel.DistributedDataParallel(TwoHeads().to(DEVICE))


def unused_parameters():
    model = ddp()
    for step in range(6):
        loss = model(ones(4), both=(rank, step) != (1, 3)).sum()
        loss.backward()
        dist.all_reduce(loss.detach())  # unused_parameters
        loss.item()


def skipped_backward():
    model = ddp()
    for step in range(6):
        loss = model(ones(4)).sum()
        if (rank, step) != (1, 3):
            loss.backward()
    dist.barrier()  # skipped_backward


def uneven_data():
    model = ddp()
    for _ in range(4 if rank == 1 else 6):
        model(ones(4)).sum().backward()
    dist.barrier()  # uneven_data


def stuck_before_ddp():
    time.sleep(600 * (rank == 1))  # stuck_before_ddp
    ddp()


def stuck_in_ddp():
    model = ddp()
    for step in range(6):
        time.sleep(600 * ((rank, step) == (1, 3)))  # stuck_in_ddp
        model(ones(4)).sum().backward()
    ones(1).item()


def extra_gather():
    for step in range(4):
        if (rank, step) == (1, 2):
            stamps = [ones(1, dtype=torch.long) for _ in range(world)]
            dist.all_gather(stamps, ones(1, dtype=torch.long) << 60)  # extra_gather
        dist.all_gather_object([None] * world, "a name")


def rank_0_alone():
    for _ in range(3):
        settle()
    if rank == 0:
        dist.broadcast(best := ones(3), 1)  # rank_0_alone
        best.sum().item()


def own_group_only():
    pair = dist.new_group([0, 3] if rank in (0, 3) else [1, 2])  # own_group_only
    dist.all_reduce(ones(1), group=pair)
    settle()


def stuck_worker():
    def load(batch):
        time.sleep(600 * (rank == 1 and batch == [3]))  # stuck_worker

    options = {"num_workers": 2, "collate_fn": load, "multiprocessing_context": "fork"}
    for _ in torch.utils.data.DataLoader(range(6), **options):
        settle()


def stuck_writer():
    def report():
        time.sleep(600)

    def write():
        time.sleep(600 * (rank == 1))  # stuck_writer

    written = ThreadPoolExecutor().submit(write)
    threading.Thread(target=report, daemon=True).start()
    written.result()
    settle()


def dead_prefetcher():
    def prefetch():
        batches.put(1 / (rank - 1))  # dead_prefetcher

    batches = queue.Queue()
    threading.Thread(target=prefetch).start()
    batches.get()
    settle()


def checkpoint_fails():
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if rank == 1:
                raise OSError("the disk is full")  # checkpoint_fails
            return super().write_data(plan, planner)

    dcp.save({"weights": ones(4)}, storage_writer=Writer("checkpoint"))


def stuck_stage():
    pipeline(lambda step: time.sleep(600 * ((rank, step) == (1, 2))))  # stuck_stage


def pipeline(before_step):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(nn.Linear(4, 4).to(DEVICE), rank, world, DEVICE)
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    for step in range(4):
        before_step(step)
        schedule.step(*[ones(4, 4)] * (rank == 0), target=ones(4, 4) if rank == world - 1 else None)
        ones(1).item()


def trains():
    torch.manual_seed(0)
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(ones(4) * (rank + 1)).square().mean().backward()
        optimizer.step()
    print(model.module.one.weight.sum().item())


def dies_once():
    settle()
    if rank == 1 and os.environ["LAUNCH_ATTEMPT"] == "0":
        os.abort()
    trains()


# These three need a GPU.


def stuck_kernel():
    settle()
    if rank == 1:
        torch.cuda._sleep(1 << 42)
    settle()


def bad_index():
    settle()
    ones(4)[ones(1, dtype=torch.long) * (99 if rank == 1 else 0)]
    settle()


def stuck_in_a_graph():
    settle()
    graph, total = torch.cuda.CUDAGraph(), ones(1)
    with torch.cuda.graph(graph):
        dist.all_reduce(total)
    for step in range(6):
        time.sleep(600 * ((rank, step) == (1, 3)))  # stuck_in_a_graph
        graph.replay()
        total.item()


def healthy():
    """FSDP2 with a slow asynchronous checkpoint, tensor and pipeline parallelism, and DDP with a
    slow compilation. Each of the slow parts outlasts timeouts.stall=4."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            time.sleep(6 * (rank == 1))
            return super().write_data(plan, planner)

    def compiler(graph, inputs):
        time.sleep(6 * (rank == 1))
        return graph

    mesh = init_device_mesh(DEVICE.type, (world,))
    sharded = fully_shard(nn.Linear(4, 4), mesh=mesh)
    split = parallel.parallelize_module(
        nn.Linear(4, 4).to(DEVICE), mesh, parallel.RowwiseParallel()
    )
    options = {
        "storage_writer": Writer("checkpoint"),
        "process_group": dist.new_group(backend="gloo"),
    }
    saved = dcp.async_save(sharded.state_dict(), **options)
    while _any(not saved.done()):
        sharded(ones(4)).sum().backward()
        split(ones(2, 4 // world)).sum().backward()
        time.sleep(0.1)
    saved.result()
    pipeline(lambda step: None)
    compiled = torch.compile(ddp(), backend=compiler)
    for _ in range(3):
        compiled(ones(4)).sum().backward()
    print("trained", settle())


def _any(flag):
    dist.all_reduce(total := ones(1) * flag)
    return total.item()


if __name__ == "__main__":
    dist.init_process_group(backend())
    rank, world = dist.get_rank(), dist.get_world_size()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
