"""A DDP transformer whose step takes about 100 ms. It prints that, and the time in the checks.

That is measured directly, since the machine's speed drifts by more than the checks cost.
"""

import json
import sys
import time

import torch
import torch.distributed as dist

STEPS, spent, depth = 128, 0.0, 0


def timed(function):
    def call(*args):
        global spent, depth
        began, depth = time.perf_counter(), depth + 1
        try:
            return function(*args)
        finally:
            depth -= 1
            spent += (time.perf_counter() - began) * (depth == 0)

    return call


(checks,) = (module for name, module in sys.modules.items() if name.endswith(".checks"))
for kind in (checks.Passes, checks.Weights):
    for name, function in list(vars(kind).items()):
        if callable(function) and not name.startswith("_"):
            setattr(kind, name, timed(function))

torch.set_num_threads(1)
dist.init_process_group("gloo")
layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 6))
optimizer = torch.optim.AdamW(model.parameters())
began = time.perf_counter()
for _ in range(STEPS):
    model(torch.randn(2, 64, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps({"step": (time.perf_counter() - began) / STEPS, "checks": spent / STEPS}))
dist.destroy_process_group()
