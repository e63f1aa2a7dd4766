"""A DDP training loop with one planted fault, on rank 1: `faults.py FAULT [SEED]`.

A comment that names a fault marks the line that its verdict must point to. With a seed, each rank
is also held up for a moment, somewhere after the fault.
"""

import datetime
import os
import re
import signal
import sys
import time

import torch
import torch.distributed as dist
from backends import backend
from jitter import pause_somewhere

fault = sys.argv[1]
rank = int(os.environ["RANK"])
culprit = rank == 1
timeout = datetime.timedelta(seconds=5 if fault.endswith("times_out") else 600)


def load(batch):
    raise KeyError("no such file")  # worker_raises


def go_wrong():
    if fault == "raises":
        {}["missing"]  # raises
    if fault == "exits":
        sys.exit(9)  # exits
    if fault == "aborts":
        os.abort()  # aborts
    if fault == "spins":
        while True: pass  # spins  # fmt: skip  # noqa: E701
    if fault == "holds_the_gil":
        re.match("(a+)+$", "a" * 80 + "b")  # holds_the_gil
    if fault == "is_stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "torch_times_out":
        time.sleep(600)  # torch_times_out
    if fault == "worker_raises":
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        next(iter(torch.utils.data.DataLoader([0], collate_fn=load, **workers)))
    if fault.startswith("barrier_in_finally"):
        try:
            int("x")  # barrier_in_finally # barrier_in_finally_times_out
        finally:
            dist.barrier()
    if fault == "calls_another":
        dist.barrier()  # calls_another
    if fault == "waits_elsewhere":
        dist.barrier(pairs[0])  # waits_elsewhere


def step(number):
    now = number == 2
    if now and sys.argv[2:]:
        pause_somewhere(f"{fault} {sys.argv[2]} {rank}")
    if now and culprit:
        go_wrong()
    if now and fault == "all_raise":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that all get to raise, however late
        dist.barrier()
        raise OSError("no data")  # all_raise
    if now and fault == "never_sends":
        time.sleep(600 * culprit)  # never_sends
        if rank == 0:
            dist.irecv(torch.ones(1), src=1).wait()
    if now and fault == "blocks_a_chain":
        time.sleep(600 * culprit)  # blocks_a_chain
        if rank < 2:
            dist.barrier(pairs[0])
        if rank in (0, 2):
            dist.barrier(pairs[1])
    if now and fault == "another_shape":
        dist.all_reduce(torch.ones(2 if culprit else 64))  # another_shape
    if fault == "skips_its_pair" and rank < 2 and not (culprit and number == 3):
        dist.all_reduce(torch.ones(1), group=pairs[0])
    if hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
        model(torch.ones(2)).sum().backward()
    else:  # this torch does not record gloo's collectives, so only those from Python are seen
        dist.all_reduce(torch.ones(2))


time.sleep(600 * (culprit and fault == "never_joins"))  # never_joins
dist.init_process_group(backend(), timeout=timeout)
pairs = [dist.new_group([0, 1]), dist.new_group([0, 2])]


class Model(torch.nn.Linear):
    """Reduces its gradients from C++ as DDP does, without the seconds that DDP takes to import."""

    def forward(self, batch):
        output = super().forward(batch)
        reducer.prepare_for_backward([])
        return output


model = Model(2, 1, bias=False)
reducer = dist.Reducer([model.weight], [[0]], [1 << 20], dist.group.WORLD)
try:
    for number in range(3 if culprit and fault == "ends_early" else 4):
        step(number)
    if fault == "cleans_up_slowly" and culprit:
        raise ValueError("bad metric")  # cleans_up_slowly
    if fault != "ends_early":
        dist.barrier()
finally:
    dist.destroy_process_group()
    time.sleep(600 * (culprit and fault in ("cleans_up_slowly", "barrier_in_finally_times_out")))
