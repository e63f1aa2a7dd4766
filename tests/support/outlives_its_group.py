"""A DDP model that is freed after `destroy_process_group`.

If the group is freed with it, under the GIL, a gloo thread that waits for the GIL deadlocks the
rank. In plain Python it is not: modules that DDP imports late hold on to it.
"""

import weakref

import torch
import torch.distributed as dist


def train():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 2))
    for step in range(6):
        model(torch.full((4, 16), float(step))).mean().backward()
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    return group


print("the group is alive:", train()() is not None)
