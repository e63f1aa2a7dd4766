import asyncio
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from harness import wait_until

import launcher

pytestmark = pytest.mark.usefixtures("launch")
TWO = ["topology.processes_per_node=2"]


def test_a_closure_returns_tensors_and_large_values(capsys):
    scale = 3

    def work(start, *, size):
        dist.init_process_group("gloo")
        tensor = torch.tensor([start + dist.get_rank()])
        dist.all_reduce(tensor)
        print("computed")
        return tensor * scale, bytes([dist.get_rank()]) * size

    result = launcher.run(work, args=(10,), kwargs={"size": 100 * 2**20}, overrides=TWO)
    assert [value[0].item() for value in result.values] == [
        63,
        63,
    ] and result.report.state == "succeeded"
    assert (
        result.values[1][1] == b"\1" * 100 * 2**20
        and "[rank 1] computed" in capsys.readouterr().out
    )
    assert '"import torch"' in (result.run_dir / "events.jsonl").read_text()


def test_a_failure_carries_the_verdict():
    def work():
        return 1 / (1 - int(os.environ["RANK"]))

    with pytest.raises(launcher.JobFailed, match="rank 1 raised ZeroDivisionError") as caught:
        launcher.run(work, overrides=TWO)
    failure = pickle.loads(pickle.dumps(caught.value))
    assert (
        failure.report.cause.location.function == "work" and "return 1 / (1 -" in failure.traceback
    )


def test_what_cannot_be_pickled_is_a_clear_error():
    with pytest.raises(launcher.JobFailed, match="returned cannot be pickled"):
        launcher.run(lambda: threading.Lock())
    with pytest.raises(launcher.LaunchError, match="cannot be sent"):
        launcher.run(print, args=[threading.Lock()])


def test_commands_recipes_and_plans():
    assert launcher.run("sh -c 'exit $1' -", args=[0], overrides=TWO).values == [None, None]
    assert launcher.run(recipe="hello").report.attempts == 1
    assert launcher.plan(lambda: 1, recipe="cpu_ddp").world_size == 4
    with pytest.raises(launcher.LaunchError, match="Did you mean"):
        launcher.run(print, overrides=["topology.node=1"])


def test_it_leaves_its_caller_alone():
    def state():
        return (
            [signal.getsignal(n) for n in (1, 2, 15, 17)],
            logging.root.handlers[:],
            dict(os.environ),
        )

    async def in_a_loop():
        return launcher.run(lambda: "loop").values

    child, before = subprocess.Popen(["sh", "-c", "exit 5"]), state()
    with ThreadPoolExecutor(2) as pool:
        assert [r.values for r in pool.map(lambda n: launcher.run(lambda: n), (1, 2))] == [[1], [2]]
    assert asyncio.run(in_a_loop()) == ["loop"] and state() == before and child.wait() == 5


def test_from_a_hydra_apps_main(launch):
    launch.write("conf/config.yaml", "size: 2")
    launch.write(
        "app.py",
        """
        import dataclasses, hydra, launcher, os
        @dataclasses.dataclass
        class Point:
            x: str
        def work(): return Point(os.environ["RANK"])
        @hydra.main("conf", "config", version_base=None)
        def main(config):
            values = launcher.run(work, overrides=[f"topology.processes_per_node={config.size}"]).values
            print(values == [Point("0"), Point("1")], hydra.compose("config").size)
        main()
        """,
    )
    assert launch.spawn([sys.executable, "app.py"]).wait(0).out == "True 2\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(launch, number):
    code = "import launcher, signal; signal.signal(2, signal.default_int_handler); launcher.run('sh -c \"echo up; sleep 600\"')"
    launch.spawn([sys.executable, "-c", code]).until("up").send(number)
    wait_until(lambda: not launch.processes())
    assert ": cancelled" in launch.cli("status").out
