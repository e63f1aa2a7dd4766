"""Fit a line with JAX, the data spread over every device of every process."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()

rows = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))
own = np.random.default_rng(jax.process_index()).normal(size=(32 * jax.local_device_count(), 3))
x = jax.make_array_from_process_local_data(rows, own.astype(np.float32))
y = jax.make_array_from_process_local_data(rows, (own @ [1, -2, 3]).astype(np.float32))


@jax.jit
def step(weights, x, y):
    loss, gradient = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
    return weights - 0.1 * gradient, loss


weights = np.zeros(3, np.float32)
for number in range(41):
    weights, loss = jax.block_until_ready(step(weights, x, y))
    if number % 10 == 0 and jax.process_index() == 0:
        print(f"step {number:2}  loss {float(loss):.4f}")
print(
    f"process {jax.process_index()} has {jax.local_device_count()} of {jax.device_count()} devices"
)
