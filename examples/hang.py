"""A job with a planted bug: rank 2 blocks on an empty queue while the others wait for it."""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
batches = queue.Queue()
for _ in range(3 if dist.get_rank() == 2 else 5):
    batches.put(torch.ones(4))


def train():
    for _ in range(5):
        batch = batches.get()
        dist.all_reduce(batch)


train()
