# Two Slurm nodes with two DDP processes each, on CPU.
defaults:
  - override /backend: slurm
  - override /accelerator: cpu
backend:
  time: 10m # put your account and partition in ~/.config/launch/defaults.yaml
topology:
  nodes: 2
  processes_per_node: 2
job:
  command: ["${examples}/ddp.py"]
