"""A trainer with a server, and a replica that is killed, beside the shell scripts that people use."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from measure import LAUNCH, Failed, Row, medians

TORCHRUN = f"{Path(sys.executable).with_name('torchrun')} --standalone"
SERVER = """
import http.server, sys, torch
model = torch.nn.Linear(8, 1)
http.server.HTTPServer(("", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
TRAINER = """
import http.client, os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
for address in sys.argv[1:]:
    connection = http.client.HTTPConnection(address)
    connection.request("HEAD", "/"), connection.getresponse()
model(torch.ones(8)).backward(), optimizer.step()
if dist.get_rank() == 0: print("stepped", os.getpid(), flush=True)
time.sleep(600)
"""
WITH_A_SERVER = """
roles:
  server: {service: true, ports: [http], ready: {port: http}, job: {command: [server.py, "${port:http}"]}}
  trainer:
    after: [server]
    topology: {processes_per_node: 4}
    job: {command: [trainer.py, "${address:server.http}"]}
"""
POLLING = f"""
{sys.executable} server.py 19123 &
until (: </dev/tcp/127.0.0.1/19123) 2>/dev/null; do sleep 0.1; done
{TORCHRUN} --nproc-per-node 4 trainer.py 127.0.0.1:19123
"""
REPLICAS = """
roles:
  trainer:
    replicas: 2
    topology: {processes_per_node: 2}
    restart: {scope: replica, max: 1}
    job: {command: [trainer.py]}
"""
ONE_TORCHRUN_EACH = f"""
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
for replica in 0 1; do {TORCHRUN} --max-restarts 1 --nproc-per-node 2 trainer.py & done
wait
"""


@contextlib.contextmanager
def _running(*command: object) -> Iterator[Callable[[], int]]:
    """Gives a function that waits for the next first step, and returns that rank's process id."""
    words = [*map(str, command)]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)

    def next_step() -> int:
        for line in process.stdout or ():
            if "stepped" in line:
                return int(line.split()[-1])
        raise Failed(f"{command} ended without a step")

    try:
        yield next_step
    finally:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        for each in family:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.communicate()


def _to_the_first_step(*command: object) -> float:
    began = time.perf_counter()
    with _running(*command) as next_step:
        next_step()
        return time.perf_counter() - began


def _to_step_again(*command: object) -> float:
    with _running(*command) as next_step:
        victim, _ = next_step(), next_step()
        began = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        next_step()
        return time.perf_counter() - began


def roles() -> list[Row]:
    Path("server.py").write_text(SERVER)
    Path("trainer.py").write_text(TRAINER)

    def row(what: str, measure: Callable[..., float], job: str, script: str) -> Row:
        Path("job.yaml").write_text(job)
        ours, theirs = medians(
            lambda: measure(*LAUNCH, "job.yaml"), lambda: measure("bash", "-c", script)
        )
        beside = f"a script with torchrun {theirs:.2f} s"
        return Row(what, f"{ours:.2f} s", beside, f"{theirs / ours:.1f}x faster")

    first = "Roles: a server and 4 DDP ranks, from the command to the first step"
    again = "Roles: from the death of one of 2 replicas to its next step"
    return [
        row(first, _to_the_first_step, WITH_A_SERVER, POLLING),
        row(again, _to_step_again, REPLICAS, ONE_TORCHRUN_EACH),
    ]
