# Eight GPUs, one process each.
defaults:
  - override /accelerator: cuda
topology:
  processes_per_node: 8
job:
  command: ["${examples}/ddp.py"]
