# Eight Ascend NPUs, one process each, with HCCL's flight recorder on.
defaults:
  - override /accelerator: npu
topology:
  processes_per_node: 8
job:
  command: ["${examples}/ddp.py"]
