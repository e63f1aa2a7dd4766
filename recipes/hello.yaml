# Four ranks that greet each other; needs neither torch nor JAX.
defaults:
  - override /accelerator: cpu
  - override /framework: none
topology:
  processes_per_node: 4
job:
  command: ["${examples}/hello.py"]
