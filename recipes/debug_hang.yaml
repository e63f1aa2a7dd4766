# Find a hang fast: say who waits for whom after 3 s, and end the job after 10 s.
topology:
  processes_per_node: 4
accelerator:
  shortage: share
timeouts:
  stall: 3s
  hang: 10s
job:
  command: ["${examples}/hang.py"]
