# One TPU slice over ssh, a JAX process on each worker. Add backend.tpu=NAME or backend.hosts=[...].
defaults:
  - override /backend: ssh
  - override /accelerator: tpu
  - override /framework: jax
topology:
  processes_per_node: 1
  devices_per_process: 4 # the chips of each worker
job:
  command: ["${examples}/jax_regression.py"]
