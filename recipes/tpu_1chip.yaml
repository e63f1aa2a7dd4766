# One TPU chip, one JAX process.
defaults:
  - override /accelerator: tpu
  - override /framework: jax
topology:
  processes_per_node: 1
job:
  command: ["${examples}/jax_regression.py"]
