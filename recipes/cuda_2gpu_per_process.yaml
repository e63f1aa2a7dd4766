# Four processes with two GPUs each.
defaults:
  - override /accelerator: cuda
accelerator:
  visibility: own # each process sees its pair as cuda:0 and cuda:1
topology:
  processes_per_node: 4
  devices_per_process: 2
job:
  command: ["${examples}/ddp.py"]
