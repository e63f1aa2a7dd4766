"""What is said of jobs that do not fail, with real torch."""

import importlib.util
import json
import signal
from pathlib import Path

import pytest
from harness import LAUNCH, SUPPORT, line_of

FLAWED, HEALTHY = SUPPORT / "flawed.py", SUPPORT / "healthy.py"
CHECKED = "job.check_training=true"


def found(run):
    return {each["kind"]: each for each in run.report["findings"]}


def until_found(launch, kind, flaw, *words, ranks=2):
    """The job goes on until that has been said, and then ends by itself."""
    run = launch.start(*words, "--", FLAWED, flaw, ranks=ranks).until(f"found {kind}")
    Path("go").touch()
    return run.wait(0), found(run)[kind]


def test_a_finding_is_said_once_posted_and_shown_and_the_job_goes_on(launch, webhook):
    url, posts = webhook
    words = f"notify.webhook={url}", "--", FLAWED, "slow_workers"
    run = launch.start(*words, ranks=2).until("found waits_for_data")
    top = launch.cli("top", "--once", run.dir).out
    Path("go").touch()
    finding = found(run.wait(0))["waits_for_data"]
    assert (finding["ranks"], finding["location"]["line"]) == ([0, 1], line_of(FLAWED, "# reads"))
    assert run.err.count(finding["summary"][:30]) == 1 and not run.report["stragglers"]
    assert [each["finding"] for each in posts if each["event"] == "finding"] == [finding]
    assert "waiting for data" in top and "found: waits_for_data on ranks 0-1" in top
    assert finding["advice"][:30] in launch.cli("report", run.dir).out
    launch.cli("report", run.dir, "--html")
    assert json.dumps(finding["summary"]) in (run.dir / "report.html").read_text()


@pytest.mark.parametrize(
    ("flaw", "kind", "ranks", "says"),
    [
        ("alone", "never_joined", [0, 1], "none has joined"),
        ("one_slow_worker", "waits_for_data", [1], "ms a step"),
        ("slow_epochs", "waits_for_data", [0, 1], "at the start of each epoch"),
        ("garbage", "garbage_collection", [0, 1], "of the job's time"),
        ("uneven", "uneven_work", [0, 1], "changes from step to step"),
        ("many_threads", "too_many_threads", [0, 1], "threads are busy"),
        ("leaking_rank", "memory_grows", [1], "runs out in"),
        ("leaking_worker", "memory_grows", [0, 1], "the workers of"),
    ],
    ids=[
        "alone",
        "one_worker",
        "epochs",
        "garbage",
        "uneven",
        "threads",
        "leaking_rank",
        "workers",
    ],
)
@pytest.mark.quick_cases("alone", "garbage", "leaking_rank")
def test_what_is_always_looked_for_is_found(launch, flaw, kind, ranks, says):
    _, finding = until_found(launch, kind, flaw)
    assert finding["ranks"] == ranks and says in finding["summary"]


@pytest.mark.parametrize(
    ("flaw", "kind", "ranks", "says"),
    [
        ("bad_sample", "not_finite", [1], "in step 21, in the input data"),
        ("bad_gradient", "not_finite", [1], "in step 21, in a gradient"),
        ("skips_a_step", "replicas_differ", [2], "body.weight"),
        ("same_seed", "same_data", [0, 1, 2], "the same inputs"),
        ("same_seed_sharded", "same_data", [0, 1, 2], "the same inputs"),
    ],
)
def test_check_stops_the_job_and_fails_if_the_training_is_wrong(launch, flaw, kind, ranks, says):
    words = "check", "--steps", "40", "run.dir=run", "topology.processes_per_node=3"
    run = launch.spawn([LAUNCH, *words, "--", FLAWED, flaw], "run").wait(1)
    assert found(run)[kind]["ranks"] == ranks and says in found(run)[kind]["summary"]
    assert f"the training is wrong ({kind})" in run.err and "waiting for other ranks" in run.err
    assert run.report["step_times"][0]["was_stopped"] and "made" not in run.out


def test_tensors_are_not_read_unasked_and_a_kind_can_be_ignored(launch):
    assert not found(launch("job.env.STEPS=30", "--", FLAWED, "bad_sample", ranks=2))
    words = "job.env.STEPS=5", "job.ignore_findings=[never_joined]", "--", FLAWED, "alone"
    assert not found(launch(*words, ranks=2))
    assert "Did you mean same_data?" in launch.refuses("job.ignore_findings=[same]", "--", "true")
    assert "--steps cannot be '0'" in launch.refuses("check", "--steps=0", "--", "true")


@pytest.mark.parametrize(
    "kind",
    [
        "mixed_precision", "tensor_parallel", "uneven_data", "compiled", "ddp", "loader",
        "accumulation", "masks", "zero", "fsdp2", "hybrid_shards", "pipeline", "lightning",
        "hugging_face",
    ],
)  # fmt: skip
@pytest.mark.quick_cases("mixed_precision", "tensor_parallel", "uneven_data", "compiled")
def test_checks_find_nothing_in_a_healthy_job_and_change_no_weight(launch, kind):
    package = {"lightning": "lightning", "hugging_face": "transformers"}.get(kind, "torch")
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    program = "--", HEALTHY, kind, 48, 0
    checked, plain = launch(CHECKED, *program, ranks=2), launch(*program, ranks=2)
    assert not found(checked) and "has changed" not in checked.err
    for rank in (0, 1):
        assert checked.log(rank).splitlines()[-1] == plain.log(rank).splitlines()[-1]


def test_a_signal_during_a_collection_still_reaches_the_program(launch):
    """It would be lost in a callback that was written in Python."""
    launch.write(
        "train.py",
        """
        import gc, signal, sys, time, torch
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        torch.optim.SGD([torch.zeros(1)]).step()
        while not gc.callbacks: time.sleep(0.01)
        kept = [[] for _ in range(2_000_000)]
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        gc.collect()
        time.sleep(0.1)
        """,
    )
    assert "Exception ignored" not in launch("--", "train.py", code=7).err


@pytest.mark.parametrize(
    ("flaw", "whose"), [("leaking_worker", "a worker of "), ("leaking_rank", "")]
)
def test_what_the_kernel_kills_for_memory_is_named_with_its_growth(
    launch, memory_limit, flaw, whose
):
    (group,) = Path("/sys/fs/cgroup/memory").rglob(f"launch-{launch.mark}")
    (group / "memory.limit_in_bytes").write_text("1500M")
    run = launch.start("job.warm_start=true", "--", FLAWED, flaw, ranks=2, before=memory_limit)
    assert run.wait().code in (1, 128 + signal.SIGKILL) and run.cause["kind"] == "out_of_memory"
    assert run.cause["summary"].startswith(f"{whose}rank") and "growing by" in run.cause["summary"]
    assert run.cause["location"]["file"] == str(FLAWED)


SAVES = """
    import sys, time, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 1000):
        model(torch.ones(4) * (torch.nan if step == int(sys.argv[1]) else 1)).backward()
        optimizer.step()
        print("step", step)
        if step == 20:
            with open("model.pt", "wb", buffering=0) as file:
                for _ in range(10): file.write(b"."), time.sleep(0.1)
"""


def test_check_stops_after_the_last_steps_save_and_sees_that_step(launch):
    run = launch.cli("check", "--steps=20", "--", launch.write("train.py", SAVES), 20, code=1)
    assert Path("model.pt").read_text() == "." * 10 and run.out.endswith("step 20\n")
    assert "in step 20" in " ".join(run.err.split())


@pytest.mark.thorough
def test_check_stops_roles_together(launch):
    launch.write("train.py", SAVES)
    roles = """
        roles:
          learner: {job: {command: [train.py, 0]}}
          actor: {job: {command: [sleep, 600]}}
    """
    run = launch.cli("check", "--steps=20", launch.write("job.yaml", roles))
    assert "ended it after step 20" in run.err and "there was one rank" in run.err


@pytest.mark.thorough
def test_what_comes_before_the_first_step_is_not_judged(launch):
    launch.write(
        "train.py",
        """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        layers = []
        for _ in range(70):
            layers.append(torch.ones(2**21))
            dist.broadcast(layers[-1][:8], 0), time.sleep(0.1)
        optimizer = torch.optim.SGD(layers)
        for _ in range(100): optimizer.step(), time.sleep(0.01)
        dist.destroy_process_group()
        """,
    )
    report = launch("--", "train.py", ranks=1).report
    assert not report["findings"] and report["step_times"][0]["steps"] == 100
