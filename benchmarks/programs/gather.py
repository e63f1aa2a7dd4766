"""One JAX collective. Under a shell loop it is told its place; under launch it is not."""

import sys

import jax
from jax.experimental import multihost_utils

if sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1],
        8,
        int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=sys.argv[1],
    )
else:
    jax.distributed.initialize()
multihost_utils.process_allgather(1)
