"""The smallest distributed job: ranks add up their numbers through the job's store."""

import os

from launcher.store import connect

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
with connect() as store:
    store.set(f"number/{rank}", str(rank + 1))
    total = sum(int(store.get(f"number/{other}")) for other in range(world_size))
print(f"hello from rank {rank} of {world_size}; together we count {total}")
