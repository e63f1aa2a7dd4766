"""One collective, with the best that is installed: torch, else JAX, else the job's store."""

import importlib.util
import os

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if importlib.util.find_spec("torch"):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    tensor = torch.tensor(rank + 1)
    dist.all_reduce(tensor)
    dist.destroy_process_group()
    how, total = "torch and gloo", tensor.item()
elif importlib.util.find_spec("jax"):
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize()
    how, total = "JAX", multihost_utils.process_allgather(rank + 1).sum()
else:
    from launcher.store import connect

    store = connect()
    store.set(str(rank), str(rank + 1))
    how, total = "the store", sum(int(store.get(str(other))) for other in range(world_size))

assert total == world_size * (world_size + 1) // 2, f"the sum came out as {total}"
print(f"a collective of {world_size} ranks works, with {how}")
