"""What ssh hosts and Kubernetes have in common, on the real clusters."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import line_of, wait_until

FAULTY = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
for step in range(5):
    if step == 3 and dist.get_rank() == 1:
        1 / 0 if sys.argv[1] == "crash" else time.sleep(600)
    model(torch.ones(2)).sum().backward()
"""
COUNTS = """
import os, sys, time
def wait(name):
    while not os.path.exists(f"/tmp/{name}-{sys.argv[1]}"): time.sleep(0.01)
for n in range(20_000):
    if n == 10: wait("more")
    print(n)
wait("go")
"""
FLAKY = """
    #!/bin/bash
    ((RANDOM % 5)) || {{ echo "error: connection reset by peer" >&2; exit 255; }}
    exec {program} "$@"
"""
ENDS = """
import os, sys, time
from launcher.store import connect
rank, store = os.environ["RANK"], connect()
print("\\n".join(map(str, range(1, 501))), flush=True)
store.set(rank, "has printed")
time.sleep(1)
store.wait(["0", "1"])
sys.exit(0 if rank == "0" else int(sys.argv[1]))
"""
ALL = "".join(f"{n}\n" for n in range(20_000))


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("hosts", "kube")]
)
def cluster(request):
    return request.getfixturevalue(request.param)


def counting(launch, cluster, *words):
    return launch.start(*cluster.two, *words, "--", launch.write("t.py", COUNTS), launch.mark)


def test_the_checkout_is_sent_as_it_is_and_text_stays_text(launch, cluster):
    odd = "a b'c\"$(touch hacked) $(HOME) ${HOME} %j\\#\n`x`"
    launch.write(".gitignore", "data/\nrun*/\n.console*\n")
    launch.write("data/big.bin", "x")
    launch.write("lib/helper.py", "WORD = 'committed'")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@t commit -qm x"):
        subprocess.run(["git", *command.split()], check=True)
    launch.write("lib/helper.py", "WORD = 'changed'")
    source = """
        import json, os, sys
        from lib.helper import WORD
        print(json.dumps([WORD, os.path.exists("data"), os.environ["FROM"], os.environ["ODD"], sys.argv[1]]))
    """
    launch.write("job.yaml", json.dumps({"job": {"env": {"ODD": odd.replace("${", r"\${")}}}))
    words = [
        "job.yaml",
        "backend.setup=['export FROM=setup']",
        "--",
        launch.write("a b.py", source),
    ]
    run = launch(*cluster.two, *words, odd)
    assert json.loads(run.log(1)) == ["changed", False, "setup", odd, odd]
    assert len(run.out.splitlines()) == 2 and not {
        *run.dir.rglob("job.json"),
        *run.dir.rglob("*.tar.gz"),
    }


def test_ddp_with_a_crash_on_the_second_node(launch, cluster):
    run = launch(*cluster.two, "restart.max=1", "--", launch.write("t.py", FAULTY), "crash", code=1)
    assert run.blame == ("exception", [1]) and run.report["attempts"] == 2
    assert (
        run.cause["hosts"] == [run.report["ranks"][1]["host"]]
        and run.cause["hosts"][0][:4] == "node"
    )
    assert run.cause["location"]["file"] == str(launch.folder / "t.py")
    assert run.cause["location"]["line"] == line_of("t.py", "1 / 0")
    assert [event["warm"] for event in run.events("ranks_started")] == [True] * 4


def test_a_hang_on_the_second_node(launch, cluster):
    run = launch(
        *cluster.two, "timeouts.hang=4", "--", launch.write("t.py", FAULTY), "hang", code=1
    )
    assert run.blame == ("hang", [1]) and run.cause["hosts"] == [run.report["ranks"][1]["host"]]
    assert run.cause["location"]["line"] == line_of("t.py", "1 / 0")


def test_ddp_and_jax_across_nodes(launch, cluster):
    assert (
        "[rank 0] step  40"
        in launch("+recipe=cpu_ddp", *cluster.two, "job.args.steps=40", ranks=2).out
    )
    assert "process 1 has 2 of 4 devices" in launch("+recipe=jax_cpu", *cluster.two, ranks=1).out


def test_a_client_can_go_away_and_misses_nothing(launch, cluster):
    run = counting(launch, cluster).until("] 9\n", 2)
    run.send(signal.SIGKILL)
    run.wait()
    cluster.touch(f"more-{launch.mark}")
    assert ": running" in launch.cli("status", run.dir).out
    follower = launch.spawn([launch.command, "logs", "-f", "--rank=1", run.dir]).until("19999\n")
    wait_until(lambda: run.log(0) == ALL)
    assert "t.py:3" in launch.cli("dump", run.dir).out
    ranks = json.loads(launch.cli("top", "--json", run.dir).out)["ranks"]
    assert [rank["location"]["line"] for rank in ranks] == [3, 3]
    launch.cli("profile", "--seconds=1", run.dir)
    assert "wait t.py:3" in (run.dir / "profile.html").read_text()
    cluster.touch(f"go-{launch.mark}")
    assert follower.wait(0).out == ALL == run.log(0) and run.report["state"] == "succeeded"
    assert "already ended" in launch.cli("cancel", run.dir).out  # which removes what looking leaves


def test_ctrl_c_leaves_nothing(launch, cluster):
    run = counting(launch, cluster).until("] 9\n", 2)
    run.send(signal.SIGINT)
    assert run.wait(130).report["state"] == "cancelled"


def test_a_detached_job_is_cancelled_or_found_finished(launch, cluster):
    run = counting(launch, cluster, "backend.detach=true").wait(0)
    wait_until(lambda: "9\n" in launch.cli("logs", "--rank=1", run.dir).out)
    assert "cancelled" in launch.cli("cancel", run.dir).out and run.report["exit_code"] == 143
    wait_until(lambda: not cluster.leftovers())
    run = launch(*cluster.two, "backend.detach=true", "--", "sh", "-c", "sleep 1; echo bye; exit 3")
    cluster.wait_for_the_end()
    assert "exited with code 3" in launch.cli("report", run.dir).out
    assert run.log(run.cause["ranks"][0]) == "bye\n"
    launch.cli("clean", ".", "--keep=0", "--yes")


def test_a_sweep(launch, cluster):
    words = ["--multirun", *cluster.one, "job.env.CODE=0,5", "--", "sh", "-c", "exit $CODE"]
    rows = [line.split()[:3] for line in launch.cli(*words, code=5).out.splitlines()[1:]]
    assert rows == [["job.env.CODE=0", "succeeded", "0"], ["job.env.CODE=5", "failed", "5"]]


def test_a_functions_results_come_back(launch, cluster):
    launch.write("helper.py", "FACTOR = 7")
    source = f"""
        import launcher, os, helper
        print(launcher.run(lambda: helper.FACTOR * int(os.environ["RANK"]), overrides={cluster.two}).values)
    """
    assert launch.spawn([sys.executable, launch.write("t.py", source)]).wait(0).out == "[0, 7]\n"


def test_conformance(launch, cluster):
    check = f"from launcher.testing.conformance import *; check_job({cluster.one})"
    check += f"; check_backend({cluster.two}, [{cluster.command!r}])"
    launch.spawn([sys.executable, "-c", check]).wait(0)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("job.python=/opt/none/python", "job.python is /opt/none/python, and there is no such"),
        ("backend.setup=modul load x", "modul: command not found"),
    ],
)
def test_what_is_missing_on_the_node_is_said(launch, cluster, word, said):
    run = launch(*cluster.two, word, "--", "true", code=2)
    assert (
        said in run.cause["summary"]
        and run.cause["kind"] == "start_failed"
        and not Path(run.dir, "attempt_0").exists()
    )


def test_a_python_that_has_nothing_installed(launch, cluster):
    setup = f"backend.setup=['{sys.executable} -m venv --without-pip /tmp/bare']"
    source = "import sys, time; print(sys.prefix); time.sleep(600)"
    words = [
        setup,
        "job.python=/tmp/bare",
        "timeouts.silence=3",
        "--",
        launch.write("t.py", source),
    ]
    run = launch(*cluster.two, *words, code=1)
    assert run.log(1) == "/tmp/bare\n" and "t.py:1" in run.err


@pytest.mark.timeout(0)
def test_jobs_end_right_though_one_call_in_five_fails(launch, cluster):
    """They are followed or detached, and succeed or fail, in every combination."""
    launch.write("flaky", FLAKY.format(program=cluster.command))
    launch.write(".launchignore", "run*\n.console*")
    flaky = f"backend.{cluster.command}={launch.folder}/flaky"
    for number in range(int(os.environ.get("FLAKY_ROUNDS", 4))):
        code, is_detached = number % 2 * 3, number // 2 % 2 == 1
        command = [sys.executable, "-c", ENDS, code]
        words = [*cluster.two, flaky, f"backend.detach={is_detached}", "--", *command]
        run = launch(*words, code=0 if is_detached else code)
        if is_detached:
            assert launch.cli("logs", "-f", run.dir).out.count("] 500\n") == 2
            launch.cli("cancel", run.dir)
        assert (run.report["state"], run.report["exit_code"]) == (
            "failed" if code else "succeeded",
            code,
        )
        assert run.log(0) == run.log(1) == "".join(f"{n}\n" for n in range(1, 501))
