"""The evidence behind the verdicts of tests/unit/test_verdict_details.py, from real ranks."""

import importlib.util

import pytest
import yaml
from harness import LIBRARY, line_of, wait_until

QUICK = ["timeouts.stall=1", "timeouts.hang=2"]


def test_a_long_error_shows_its_reason_without_colours_and_gets_advice(launch):
    message = (
        "NCCL error in: a.cpp\nncclInvalidUsage\nLast error:\n\x1b[1mDuplicate GPU detected\x1b[0m"
    )
    run = launch("--", launch.write("train.py", f"raise RuntimeError({message!r})"), code=1)
    assert run.cause["summary"].endswith("a.cpp ... Duplicate GPU detected")
    assert "set_device" in run.cause["advice"] and "?[1m" not in run.err


def test_a_thread_that_holds_up_the_exit_is_reported_and_left_to_finish(launch):
    script = """
        import os, threading, time
        def upload():
            while not os.path.exists("go"): time.sleep(0.05)  # uploads
        threading.Thread(target=upload).start()
    """
    # The limit for a hang has passed by the time that the stall is told.
    limits = "timeouts.stall=2", "timeouts.hang=1"
    run = launch.start(*limits, "--", launch.write("train.py", script), ranks=2)
    run.until("cannot exit").until(f"train.py:{line_of('train.py', '# uploads')}, in upload")
    launch.write("go", "")
    run.wait(0)


def test_the_writer_of_a_half_written_file_is_shown(launch):
    script = """
        import json, os, time
        if os.environ["RANK"] == "0":
            with open("index.json", "w") as file:
                while True: os.makedirs("begun", exist_ok=True); time.sleep(0.05)  # writes
        while not os.path.exists("begun"):
            time.sleep(0.05)
        json.load(open("index.json"))
    """
    run = launch("--", launch.write("train.py", script), ranks=2, code=1)
    assert run.blame == ("exception", [1])
    assert f"rank 0: writes index.json at train.py:{line_of('train.py', '# writes')}" in run.err


def test_a_wrong_world_size_is_named(launch):
    script = "import torch.distributed as dist\ndist.init_process_group('gloo', world_size=3)"
    run = launch(*QUICK, "--", launch.write("train.py", script), ranks=2, code=1)
    assert run.cause["kind"] == "mismatch" and set(run.cause["ranks"]) <= {0, 1}
    assert "world size of 3" in run.cause["summary"] and run.cause["location"]["line"] == 2


@pytest.mark.slow
def test_a_group_across_roles_may_wait_for_the_other_role(launch):
    script = """
        import os, sys, time, torch.distributed as dist
        rank = int(sys.argv[1])
        while rank and not os.path.exists("go"):
            time.sleep(0.05)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=2)
        dist.barrier()
    """
    launch.write("train.py", script)
    roles = {
        name: {"job": {"command": ["train.py", str(rank)]}}
        for rank, name in enumerate(("early", "late"))
    }
    config = launch.write("job.yaml", yaml.safe_dump({"roles": roles}))
    run = launch.start(config, "timeouts.stall=2", "timeouts.hang=1")
    wait_until(lambda: run.events("stall") or run.process.poll() is not None, "the stall")
    launch.write("go", "")
    assert "the job goes on" in run.wait(0).err


@pytest.mark.slow
def test_ranks_inside_one_call_of_a_library_show_where_they_part(launch):
    trainer = """
        import time, torch.distributed as dist
        def fit():
            dist.init_process_group("gloo")
            if dist.get_rank() == 0:
                save()
            dist.barrier()
        def save():
            time.sleep(1000)
    """
    launch.write(f"{LIBRARY}/trainer.py", trainer)
    script = launch.write("train.py", "import trainer\ntrainer.fit()")
    env = {"PYTHONPATH": str(launch.folder / LIBRARY)}
    run = launch("timeouts.hang=10", "--", script, ranks=2, env=env, code=1)
    assert run.blame == ("hang", [0])
    assert run.cause["places"][0]["text"].endswith("trainer.py:5, in fit > save (trainer.py:8)")


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_jax_process_with_other_shapes_is_named(launch):
    script = """
        import jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.distributed.initialize()
        rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        total = jax.jit(lambda batch: batch.sum(0))
        for width in (8, 8, 8 + 32 * jax.process_index()):
            np.asarray(total(jax.make_array_from_process_local_data(rows, np.ones((1, width), "f"))))
    """
    run = launch("timeouts.hang=20", "--", launch.write("train.py", script), ranks=2, code=1)
    assert run.blame == ("mismatch", [1]) and "float32[2,40]" in run.cause["summary"]
