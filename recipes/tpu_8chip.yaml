# Eight TPU chips, one JAX process each.
defaults:
  - override /accelerator: tpu
  - override /framework: jax
topology:
  processes_per_node: 8
job:
  command: ["${examples}/jax_regression.py"]
