# Two roles on CPU: a trainer of two ranks, and the HTTP server that scores its samples.
defaults:
  - override /accelerator: cpu
roles:
  reward:
    service: true
    ports: [http]
    ready: {port: http}
    job: {command: ["${examples}/reward_server.py", "${port:http}"]}
  trainer:
    after: [reward]
    topology: {processes_per_node: 2}
    job: {command: ["${examples}/reinforce.py", "${address:reward.http}"]}
