# Three replica groups that go on training while any one restarts. Needs `pip install torchft`.
defaults:
  - override /accelerator: cpu
roles:
  lighthouse:
    service: true
    ports: [rpc]
    ready: {port: rpc}
    job:
      command: ["${examples}/lighthouse.py", "${port:rpc}"]
  trainer:
    replicas: 3
    after: [lighthouse]
    restart: {scope: replica, max: 10}
    job:
      command: ["${examples}/replica.py"]
      args: {steps: 200}
      env:
        TORCHFT_LIGHTHOUSE: http://${address:lighthouse.rpc}
        REPLICA_GROUP_ID: ${replica}
        NUM_REPLICA_GROUPS: ${roles.trainer.replicas}
