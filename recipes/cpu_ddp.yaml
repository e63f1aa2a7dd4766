# Four DDP processes on CPU, with gloo.
defaults:
  - override /accelerator: cpu
topology:
  processes_per_node: 4
job:
  command: ["${examples}/ddp.py"]
