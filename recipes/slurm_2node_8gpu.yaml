# Two Slurm nodes with eight GPUs each, one process for each GPU.
defaults:
  - override /backend: slurm
  - override /accelerator: cuda
backend:
  time: 1h # put your account and partition in ~/.config/launch/defaults.yaml
  cpus_per_process: 4
topology:
  nodes: 2
  processes_per_node: 8
job:
  command: ["${examples}/ddp.py"]
