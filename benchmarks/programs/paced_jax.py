"""A JAX program at the pace of `paced.py`."""

import jax
import numpy as np
from paced import WORK, train, work

jax.distributed.initialize()
mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
sharding = jax.NamedSharding(mesh, jax.P("data"))
x = jax.make_array_from_process_local_data(sharding, np.ones((64, 64), "float32"))
loss = jax.jit(lambda x: (x @ np.ones((64, 64), "float32")).mean())


def step():
    work(WORK)
    float(loss(x))


train(step)
