# Multi-process JAX on CPU: two processes with two virtual devices each.
defaults:
  - override /accelerator: cpu
  - override /framework: jax
topology:
  processes_per_node: 2
  devices_per_process: 2
job:
  command: ["${examples}/jax_regression.py"]
