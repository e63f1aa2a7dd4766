"""A DDP loop that reduces its loss, on odd steps past the launcher's wrapper. Prints the median
step, the wrapper's cost, and the share of a core that the launcher's processes and thread used."""

import json
import statistics
import sys
import time

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
watchers = [t for t, frame in sys._current_frames().items() if frame.f_code.co_name == "_serve"]
reducers = dist.all_reduce, dist.all_reduce.__wrapped__ if watchers else dist.all_reduce


def step(number: int) -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = model(torch.ones(256, 512)).sum()
    loss.backward()
    optimizer.step()
    reducers[number % 2](loss.detach())
    return time.perf_counter() - start


def watching() -> float:
    processes = sum(sum(parent.cpu_times()[:2]) for parent in psutil.Process().parents()[:2])
    return processes + sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in watchers)


[step(number) for number in range(100)]
before, times = watching(), [step(number) for number in range(2000)]
share = (watching() - before) / sum(times)
if dist.get_rank() == 0:
    wrapper = statistics.median(a - b for a, b in zip(times[::2], times[1::2], strict=True))
    print(json.dumps({"step": statistics.median(times[::2]), "wrapper": wrapper, "share": share}))
dist.destroy_process_group()
