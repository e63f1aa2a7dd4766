# Training that is killed at random, and resumes from its checkpoint.
defaults:
  - override /accelerator: cpu
# To grow and shrink too, run it on each node with topology.nodes=1:4 store.endpoint=HOST:PORT.
topology:
  processes_per_node: 2
restart:
  max: 100
job:
  command: ["${examples}/resumable.py", --kill, "0.04"]
