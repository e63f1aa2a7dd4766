"""A correct JAX program: `healthy_jax.py STEPS SECONDS_A_STEP`."""

import hashlib
import sys
import time

import jax
import numpy as np

jax.distributed.initialize()
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
dice, weights = np.random.default_rng(jax.process_index()), np.ones((12, 12), "float32")


@jax.jit
def step(weights, batch):
    return weights - 0.01 * jax.grad(lambda w: ((batch @ w) ** 2).mean())(weights)


for _ in range(int(sys.argv[1])):
    batch = jax.make_array_from_process_local_data(rows, dice.random((8, 12), "float32"))
    weights = step(weights, batch).block_until_ready()
    time.sleep(float(sys.argv[2]))
print("weights", hashlib.sha256(np.asarray(weights.addressable_data(0)).tobytes()).hexdigest())
