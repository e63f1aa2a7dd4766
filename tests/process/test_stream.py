"""A job that is reached over byte streams, and whose nodes cannot see the client's disk."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import ROOT, command_line, free_port, wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="hiding a folder needs root")

FAR = ["backend=far", "topology.nodes=2", "run.root=client"]
COUNTS = """
import os, sys, time
def wait(name):
    while not os.path.exists(os.path.join(os.environ["ROOT"], name)): time.sleep(0.01)
for n in range(20_000):
    if n == 10: wait("more")
    print(n)
wait("go")
"""
ALL = "".join(f"{n}\n" for n in range(20_000))


@pytest.fixture(autouse=True)
def _backend(launch, monkeypatch):
    launch.write("site/far-1.dist-info/METADATA", "Name: far\nVersion: 1")
    launch.write("site/far-1.dist-info/entry_points.txt", "[launch.plugins]\nfar = far_backend")
    shutil.copy(ROOT / "tests/support/far_backend.py", "site")
    os.mkdir("client")
    monkeypatch.setenv("PYTHONPATH", str(launch.folder / "site"))
    monkeypatch.setenv("FAR_ENDPOINT", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("ROOT", str(launch.folder))


def start(launch, source, *words, **options):
    return launch.start(
        *FAR, *words, "--", launch.write("t.py", source), run_dir="client/run", **options
    )


def relays(launch):
    return [each for each in launch.processes() if command_line(each)[-1:] == ["--relay"]]


def test_the_job_goes_in_and_its_verdict_comes_out(launch):
    source = (
        "import os, time\nprint(os.getcwd())\nif os.environ['RANK'] == '3': 1 / 0\ntime.sleep(600)"
    )
    run = start(launch, source, "restart.max=1", ranks=2).wait(1)
    assert run.blame == ("exception", [3]) and run.cause["location"]["line"] == 3
    assert "/staged/" in run.log(3, attempt=1) and run.out.count("[rank 3] ") == 2
    assert run.log(3, "error.json") and (run.dir / "attempt_1/plan.json").exists()
    assert [len(run.events(kind)) for kind in ("attempt_started", "finished")] == [2, 1]
    assert "ZeroDivisionError" in launch.cli("report", run.dir).out


def test_a_stream_that_breaks_is_opened_again_and_nothing_is_missed(launch):
    run = start(launch, COUNTS).until("] 9\n", 2)
    Path("unreachable1").touch()
    for relay in relays(launch):
        relay.kill()
    Path("more").touch()
    run.until("cannot reach node1").until("[rank 0] 19999\n")
    Path("unreachable1").unlink()
    Path("go").touch()
    assert run.wait(0).log(1) == ALL and len(run.out.splitlines()) == 40_000


def test_a_client_can_go_away_and_attach_again(launch):
    run = start(launch, COUNTS).until("] 9\n", 2)
    run.send(signal.SIGHUP)
    run.wait(129)
    wait_until(lambda: not relays(launch))
    Path("more").touch()
    assert ": running" in launch.cli("status", run.dir).out
    follower = launch.spawn([launch.command, "logs", "-f", "--rank=1", run.dir]).until("19999\n")
    assert "t.py" in launch.cli("dump", run.dir).out
    Path("go").touch()
    assert follower.wait(0).out == ALL == run.log(0) and run.report["state"] == "succeeded"


def test_a_detached_job_is_cancelled_from_afar(launch):
    run = start(launch, COUNTS, env={"FAR_DETACH": "1"}).wait(0)
    assert "cancelled" in launch.cli("cancel", run.dir).out
    assert run.report["exit_code"] == 143


def test_ctrl_c_ends_it(launch):
    run = start(launch, COUNTS).until("] 9\n", 2)
    run.send(signal.SIGINT)
    assert run.wait(130).report["state"] == "cancelled"


@pytest.mark.thorough
def test_a_node_that_cannot_be_reached_is_named(launch):
    Path("unreachable0").touch()
    run = start(launch, COUNTS, "topology.nodes=1").wait(2)
    assert run.cause["summary"] == "node0: no route to host."


def test_a_sweep_is_one_request_and_the_plan_shows_it(launch):
    words = [*FAR, "topology.nodes=1", "--", launch.write("t.py", "")]
    assert launch.plan(*words)["request"] == "1 far jobs" and not os.path.exists("staged")
    launch.cli("--multirun", "job.args.n=1,2,3", *words)
    assert Path("requests").read_text() == "3 far jobs\n"
    assert len(list(Path("client").glob("*/report.json"))) == 3


def test_a_functions_results_come_back(launch):
    call = f"import launcher, os; print(launcher.run(lambda: os.environ['NODE'] * 3, overrides={FAR}).values)"
    assert launch.spawn([sys.executable, "-c", call]).wait(0).out == "['000', '111']\n"
