"""Starting on Slurm and over ssh, and recovering on Kubernetes. These need root, and the test clusters."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import BIN, LAUNCH, PROGRAMS, Row, faster, medians, output

FIRST = """
import time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0: print("met", time.time(), flush=True)
dist.destroy_process_group()
"""
DIES = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
model(torch.ones(8)).sum().backward()
mark = sys.argv[1]
was_killed = os.path.exists(mark)
dist.barrier()
if dist.get_rank() == 3:
    with open(mark, "a") as file: print(time.time(), file=file)
    if not was_killed: os.kill(os.getpid(), 9)
dist.barrier()
dist.destroy_process_group()
"""
FOUR_EACH = ["--nnodes=2", "--nproc-per-node=4"]


@contextlib.contextmanager
def cluster(kind: str, needs: str) -> Iterator[Path | None]:
    """None where it cannot be started."""
    if os.geteuid() != 0 or not shutil.which(needs, path=f"/usr/sbin:{os.environ['PATH']}"):
        yield None
        return
    tool, parent = (
        PROGRAMS.parent.parent / f"tests/support/{kind}-cluster",
        tempfile.mkdtemp(dir="/tmp"),
    )
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run([tool, "up", f"{parent}/c", "2"], check=True, stdout=subprocess.DEVNULL, env=env)
    try:
        yield Path(parent, "c")
    finally:
        subprocess.run([tool, "down", f"{parent}/c"], check=True)
        shutil.rmtree(parent, ignore_errors=True)


def until_they_met(began: float, text: str) -> float:
    return float(text.partition("met ")[2].split()[0]) - began


def slurm() -> list[Row]:
    Path("first.py").write_text(FIRST)
    torchrun = f"srun {BIN}/torchrun {' '.join(FOUR_EACH)} --rdzv-backend=c10d --rdzv-endpoint=node1:29400 first.py"
    with cluster("slurm", "slurmctld") as folder:
        if not folder:
            return []
        env = {
            "SLURM_CONF": f"{folder}/etc/slurm.conf",
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }

        def first_collective(*command: object) -> float:
            time.sleep(2)  # for the last job's nodes to become idle
            Path("out").write_text("")
            return until_they_met(time.time(), output(*command, **env) + Path("out").read_text())

        sbatch = ["sbatch", "--wait", "-N2", "--ntasks-per-node=1", "-c4", "--output=out"]
        times = medians(
            lambda: first_collective(*LAUNCH, "backend=slurm", *FOUR_EACH, "first.py"),
            lambda: first_collective(*sbatch, f"--wrap={torchrun}"),
        )
    return [
        faster(
            "Slurm, 2 nodes x 4 ranks: submission to first collective",
            "sbatch + srun + torchrun",
            *times,
        )
    ]


def ssh() -> list[Row]:
    """torchrun's script is on the hosts already, whereas `launch` sends it each time."""
    Path("first.py").write_text(FIRST)
    with cluster("ssh", "sshd") as folder:
        if not folder:
            return []
        on_host = folder / "bin/on-host"
        for node in ("node1", "node2"):
            output(on_host, node, "sh", "-c", f"echo {shlex.quote(FIRST)} >/tmp/first.py")

        def ours() -> float:
            words = ["backend=ssh", "backend.hosts=[node1,node2]", "topology.processes_per_node=4"]
            return until_they_met(
                time.time(), output(on_host, "login", *LAUNCH, *words, "--", "first.py")
            )

        def torchrun(rank: int) -> str:
            flags = [*FOUR_EACH, f"--node-rank={rank}", "--master-addr=node1", "/tmp/first.py"]
            return output(on_host, "login", "ssh", f"node{rank + 1}", BIN / "torchrun", *flags)

        def theirs() -> float:
            with ThreadPoolExecutor() as pool:
                return until_they_met(time.time(), "".join(pool.map(torchrun, range(2))))

        times = medians(ours, theirs)
    return [faster("ssh, 2 hosts x 4 ranks: command to first collective", "ssh + torchrun", *times)]


def _plain_job(name: str) -> str:
    """What an operator makes for torchrun."""
    flags = " ".join(
        [*FOUR_EACH, "--node-rank=$JOB_COMPLETION_INDEX", f"--master-addr={name}-0.{name}"]
    )
    script = f"echo {shlex.quote(DIES)} >/tmp/t.py; exec {BIN}/torchrun {flags} /tmp/t.py /data/{name[:-1]}"
    container = {"name": "main", "image": "localhost/machine:1", "command": ["sh", "-c", script]}
    pod = {
        "restartPolicy": "Never", "subdomain": name, "terminationGracePeriodSeconds": 0,
        "containers": [container | {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}],
    }  # fmt: skip
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    headless = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
    }
    items = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": headless},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec | {"template": {"spec": pod}}},
    ]  # fmt: skip
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def kubernetes() -> list[Row]:
    """The pods are made again the moment that the rank has died, which is sooner than any operator would."""
    Path("dies.py").write_text(DIES)
    names = (f"trial{number}" for number in range(100))
    with cluster("kube", "containerd") as folder:
        if not folder:
            return []
        env = {
            "KUBECONFIG": f"{folder}/etc/kubeconfig",
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }

        def marks(name: str, count: int) -> list[float]:
            path, deadline = folder / "shared" / name, time.time() + 300
            while len(found := path.read_text().split() if path.exists() else []) < count:
                assert time.time() < deadline
                time.sleep(0.05)
            return [*map(float, found)]

        def ours() -> float:
            name, words = next(names), ["backend=kubernetes", "backend.image=localhost/machine:1"]
            words += [
                "topology.nodes=2",
                "topology.processes_per_node=4",
                "restart.max=1",
                "backend.volumes=[shared:/data]",
            ]
            output(*LAUNCH, *words, "--", "dies.py", f"/data/{name}", **env)
            died, stepped = marks(name, 2)
            return stepped - died

        def theirs() -> float:
            name = next(names)
            for count, life in enumerate("ab", 1):
                Path("job.json").write_text(_plain_job(name + life))
                output("kubectl", "create", "-f", "job.json", **env)
                found = marks(name, count)
                output("kubectl", "delete", "-f", "job.json", "--wait=false", **env)
            time.sleep(5)
            return found[1] - found[0]

        times = medians(ours, theirs)
    return [
        faster(
            "Kubernetes, 2 pods x 4 ranks: from a rank's death to the next step",
            "new pods with torchrun",
            *times,
        )
    ]
