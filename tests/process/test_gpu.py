"""The suite behind `./dev gpu`: real NCCL, with several ranks sharing one GPU.

Its scripts run on gloo too, here and in test_programs.py.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import line_of
from test_programs import PROGRAMS, VERDICTS, check_verdict

from launcher.model.schema import Config
from launcher.plugins.cuda import Cuda
from launcher.plugins.torch.watchdog import TIMED_OUT

FOUND = Cuda().discover(Config(), os.environ)
needs_a_gpu = pytest.mark.skipif(not FOUND.devices, reason=f"needs an NVIDIA GPU: {FOUND.missing}")
on_both = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_a_gpu)])


@pytest.fixture
def job(launch, request):
    """Runs one of programs.py. With GPU_RESULTS set, the run directory is kept there."""

    def run(backend, *words, name, **options):
        shared = ["accelerator=cuda", "accelerator.shortage=share"] if backend == "nccl" else []
        done = launch(
            *shared, *words, "--", PROGRAMS, name, env={"TEST_BACKEND": backend}, **options
        )
        if kept := os.environ.get("GPU_RESULTS"):
            folder = Path(kept, request.node.name, done.dir.name)
            shutil.copytree(
                done.dir, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
            )
            (folder / "console.txt").write_text(done.out + done.err)
        return done

    return run


@on_both
@pytest.mark.thorough
def test_warm_start_and_a_restart_change_no_weight(job, backend):
    cold = job(backend, "job.warm_start=false", name="trains", ranks=2)
    warm = job(backend, "restart.max=1", name="dies_once", ranks=2)
    started = warm.events("ranks_started")
    assert len(started) == 2 and all(
        each["warm"] and "import torch" in each["preloaded"] for each in started
    )
    assert warm.log(attempt=1).splitlines()[-1] == cold.log().splitlines()[-1] != ""


@needs_a_gpu
def test_the_recipe_runs_on_every_gpu(launch):
    run = launch("+recipe=cuda_8gpu", ranks="auto")
    assert run.events("ranks_started")[0]["warm"] and "step 200" in run.log()


@needs_a_gpu
def test_healthy_programs_raise_no_alarm(job):
    run = job("nccl", "timeouts.stall=5", name="healthy", ranks=2)
    assert "trained 2.0" in run.log() and not run.events("stall"), run.err


@needs_a_gpu
@pytest.mark.parametrize("name", VERDICTS)
def test_the_classic_is_recognised(job, name):
    words = "timeouts.stall=null", "timeouts.hang=12", "timeouts.shutdown=3", "timeouts.job=90"
    check_verdict(job("nccl", *words, name=name, ranks=VERDICTS[name][0], code=None), name)


@needs_a_gpu
@pytest.mark.parametrize(
    ("name", "setting", "said"),
    [
        ("stuck_in_ddp", "flight_recorder.enabled=true", "rank 1 is stuck"),
        ("stuck_in_ddp", "flight_recorder.enabled=false", "rank 1 is stuck"),
        ("stuck_kernel", "flight_recorder.timing=true", "its device never started it"),
        ("stuck_in_a_graph", "flight_recorder.enabled=true", "going by the stacks"),
    ],
)
def test_a_hang_on_the_device(job, launch, name, setting, said):
    words = setting, "timeouts.hang=12", "timeouts.shutdown=3", "timeouts.job=90"
    run = job("nccl", *words, name=name, ranks=3, code=1)
    assert run.blame == ("hang", [1]) and said in run.cause["summary"], run.err
    if name == "stuck_kernel":
        assert json.loads(launch.cli("analyze", run.dir, "--json").out)["cause"]["ranks"] == [1]
    else:
        assert run.cause["location"]["line"] == line_of(PROGRAMS, f"# {name}")


@needs_a_gpu
def test_an_error_on_the_device(job):
    run = job("nccl", "timeouts.shutdown=3", name="bad_index", ranks=3, code=None)
    assert run.cause["ranks"] == [1] and "device-side assert" in run.cause["summary"], run.err


@needs_a_gpu
def test_the_watchdogs_timeout(job):
    words = "timeouts.barrier=15", "job.env.TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=1000"
    run = job("nccl", *words, "timeouts.shutdown=3", name="stuck_in_ddp", ranks=2, code=1)
    assert run.blame == ("hang", [1]) and re.search(TIMED_OUT, run.cause["summary"]), run.err
    assert re.search(TIMED_OUT, run.log(0, "c10d.jsonl"))
