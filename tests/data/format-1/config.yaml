# format: 1
topology:
  nodes: '1'
  processes_per_node: 3
  devices_per_process: 1
  node_rank: null
  address: null
job:
  name: train
  command:
  - train.py
  args: {}
  env: {}
  cwd: /project
  python: /venv/bin/python
  interpret: true
  wrapper: []
  warm_start: auto
  snapshot: false
  stop_signals:
  - TERM
  - INT
  - HUP
  - QUIT
run:
  dir: null
  root: runs
  id: null
timeouts:
  init: 900.0
  settle: 3.0
  barrier: null
  heartbeat: 60.0
  shutdown: 30.0
  stall: 60.0
  hang: null
  silence: null
  job: null
logs:
  console: all
  file: all
  by: rank
  prefix: '[rank ${rank}] '
  filter_stdout: []
  filter_stderr: []
restart:
  max: 1
  kinds: []
  exit_codes: []
  repeats: 3
flight_recorder:
  enabled: true
  size: 2000
  dump_on_timeout: true
  pipe: false
  timing: false
  heartbeat: null
backend:
  name: local
accelerator:
  name: auto
  count: null
  visibility: all
  shortage: error
  bind_cpus: false
framework:
  name: auto
  version: 2.13.0+cpu
store:
  name: tcp
  endpoint: null
  serve: null
  secret_file: null
