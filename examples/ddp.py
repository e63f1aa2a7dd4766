"""Train a small network with DistributedDataParallel, on CPUs, GPUs or NPUs."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=0.02)
args = parser.parse_args()

kind = os.environ.get("LAUNCH_ACCELERATOR", "cpu")
device = torch.device("cpu")
if kind in ("cuda", "npu"):
    if kind == "npu":
        import torch_npu  # noqa: F401
    devices = getattr(torch, kind)
    # The first of this rank's devices, whether it sees all of the node's or only its own.
    each = max(1, devices.device_count() // int(os.environ["LOCAL_WORLD_SIZE"]))
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]) * each % devices.device_count())
    devices.set_device(device)
dist.init_process_group({"cuda": "nccl", "npu": "hccl"}.get(kind, "gloo"))

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
model = DistributedDataParallel(network.to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
torch.manual_seed(1 + dist.get_rank())  # each rank draws its own data

for step in range(1, args.steps + 1):
    points = torch.randn(64, 2, device=device)
    target = points[:, :1].sin() + points[:, 1:] / 2
    loss = torch.nn.functional.mse_loss(model(points), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 1 or step % 40 == 0:
        total = loss.detach().clone()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {total.item() / dist.get_world_size():.4f}")

dist.destroy_process_group()
