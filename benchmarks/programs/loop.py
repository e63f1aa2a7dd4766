"""A DDP loop: `loop.py ME OTHER`.

Two jobs take turns of 20 steps through the FIFOs of those names, because the machine's speed drifts
by more than the difference between them. Prints the median step, the share of a core that watching
took, and the time that a collective called from Python spends in the launcher's wrapper: once after
20 steps, when the caches are cold, and in a run of such calls.
"""

import json
import os
import runpy
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

backend = os.environ.get("TEST_BACKEND", "gloo")
if backend == "nccl":
    runpy.run_path(str(Path(__file__).parents[2] / "tests/support/backends.py"))["share_one_gpu"]()
device = "cuda:0" if backend == "nccl" else "cpu"
one = torch.ones(1, device=device)
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
watchers = [t for t, frame in sys._current_frames().items() if frame.f_code.co_name == "_serve"]
spans: list[float] = []


def timed(function):
    def call(*args):
        start = time.perf_counter()
        function(*args)
        spans.append(time.perf_counter() - start)

    return call


if watchers:  # time the call on both sides of the wrapper
    cells = dict(
        zip(dist.all_reduce.__code__.co_freevars, dist.all_reduce.__closure__, strict=True)
    )
    cells["function"].cell_contents = timed(cells["function"].cell_contents)
all_reduce = timed(dist.all_reduce)


def step() -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    model(torch.ones(256, 512, device=device)).sum().backward()
    optimizer.step()
    if backend == "nccl":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def watching() -> float:
    processes = sum(sum(parent.cpu_times()[:2]) for parent in psutil.Process().parents()[:2])
    return processes + sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in watchers)


def turn() -> list[float]:
    if dist.get_rank() == 0:
        os.read(mine, 1)
    dist.barrier()
    times = [step() for _ in range(20)]
    all_reduce(one.zero_())
    if dist.get_rank() == 0:
        os.write(other, b".")
    return times[2:]


mine, other = (os.open(name, os.O_RDWR) for name in sys.argv[1:])
turn(), turn()
began, before, times = time.monotonic(), watching(), [t for _ in range(50) for t in turn()]
share = (watching() - before) / (time.monotonic() - began)


def added() -> float:
    return statistics.median(b - a for a, b in zip(spans[::2], spans[1::2], strict=True))


cold = added() if watchers else 0
spans.clear()
for _ in range(2000 if watchers else 0):
    all_reduce(one.zero_())
if dist.get_rank() == 0:
    wrapper = {"cold": cold, "wrapper": added() if watchers else 0}
    print(json.dumps({"step": statistics.median(times), "share": share, **wrapper}))
dist.destroy_process_group()
