"""Correct programs, in which nothing may be found: `healthy.py KIND STEPS SECONDS_A_STEP`.

Each rank prints a digest of its final weights. The ranks sleep in place of a device's work.
"""

import contextlib
import hashlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

KIND, STEPS, PAUSE = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 12))


def samples(count):
    return torch.randn(count, 12, generator=torch.Generator().manual_seed(1))


def batches(count=STEPS, seed=None):
    dice = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    return (torch.randn(8, 12, generator=dice) for _ in range(count))


def train(model, data=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in data or batches():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(PAUSE)
    return model


def mesh(*shape, **options):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), **options)


def ddp():
    return train(DistributedDataParallel(nn.Sequential(network(), nn.Dropout(0.1))))


def loader():
    """With workers, several epochs, and the same validation on every rank."""
    data = TensorDataset(samples(2 * STEPS * dist.get_world_size()))
    sampler, model = DistributedSampler(data), DistributedDataParallel(network())
    load = DataLoader(data, 8, sampler=sampler, num_workers=1, persistent_workers=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        train(model, (batch for (batch,) in load), optimizer)
        with torch.no_grad():
            for batch in batches(20, seed=0):
                model(batch)
    return model


def accumulation():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, batch in enumerate(batches(3 * STEPS), 1):
        with model.no_sync() if number % 3 else contextlib.nullcontext():
            model(batch).square().mean().backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(PAUSE)
    return model


def mixed_precision():
    """The scaler keeps growing until it overflows, and then skips a step."""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
    for batch in batches():
        with torch.autocast("cpu", torch.float16):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        time.sleep(PAUSE)
    return model


def masks():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.allowed = network(), nn.Parameter(torch.zeros(12))
            self.allowed.data[0] = -torch.inf

        def forward(self, pair):
            return (self.network(pair[0]) + pair[1] + self.allowed).softmax(1)

    mask = torch.zeros(12).index_fill(0, torch.tensor([1]), -torch.inf)
    return train(DistributedDataParallel(Masked()), ((batch, mask) for batch in batches()))


def uneven_data():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(4):
        with model.join():
            train(model, batches(STEPS // 4 + 2 * (dist.get_rank() == 0)), optimizer)
    return model


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    return train(model, None, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def compiled():
    return train(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def fsdp2(over=None):
    from torch.distributed.fsdp import fully_shard

    model, over = network(), over or mesh()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=over)
    return train(model)


def hybrid_shards():
    size = dist.get_world_size()
    return fsdp2(mesh(2, size // 2, mesh_dim_names=("replicate", "shard")))


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return train(parallel.parallelize_module(network(), mesh(), plan), batches(seed=0))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, size, model = dist.get_rank(), dist.get_world_size(), network()
    model.register_forward_hook(lambda *_: time.sleep(PAUSE / (3 + size)))
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches(seed=0):
        schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    return model


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, _):
            time.sleep(PAUSE)
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    shape = {"accelerator": "cpu", "strategy": "ddp", "devices": dist.get_world_size()}
    trainer, module = lightning.Trainer(max_steps=STEPS, **shape, **quiet), Module()
    trainer.fit(module, DataLoader(samples(4000), 8))
    return module


def hugging_face():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            time.sleep(PAUSE)
            return {"loss": self.network(x).square().mean()}

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=STEPS, **quiet)
    model = Model()
    Trainer(model, arguments, train_dataset=[{"x": x} for x in samples(4000)]).train()
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    digest = hashlib.sha256()
    for parameter in globals()[KIND]().parameters():
        own = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        digest.update(own.detach().numpy().tobytes())
    print("weights", digest.hexdigest(), torch.rand(1).item())
    dist.barrier()
    dist.destroy_process_group()
