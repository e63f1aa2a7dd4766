"""launcher.submit, attach and map, and `launch wait`."""

import json
import linecache
import os
import pickle
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import command_line, wait_until

import launcher

pytestmark = pytest.mark.usefixtures("launch")


def holder():
    """A function that travels by value, and returns when there is a file `go`."""
    go = os.path.abspath("go")

    def hold(value):
        while not os.path.exists(go):
            time.sleep(0.05)
        return value * 2 + int(os.environ["RANK"])

    return hold


def test_a_submitted_job_outlives_its_caller_and_is_found_again(launch):
    script = """
        import os, time, launcher
        def hold():
            while not os.path.exists("go"): time.sleep(0.05)
            return os.environ["RANK"]
        print(launcher.submit(hold, overrides={"topology": {"processes_per_node": 2}}).run_dir)
    """
    run_dir = launch.spawn([sys.executable, launch.write("s.py", script)]).wait(0).out.strip()
    future = launcher.attach(run_dir)
    assert not future.done()
    with pytest.raises(TimeoutError):
        future.result(timeout=0)
    waiter = launch.spawn([launch.command, "wait"])
    Path("go").touch()
    assert future.result().values == ["0", "1"] and future.done() and not future.cancel()
    assert pickle.loads(pickle.dumps(future)).result().values == ["0", "1"]
    assert "succeeded" in waiter.wait(0).out


def test_a_failed_or_cancelled_future_is_no_success(launch):
    failed, held = launcher.submit("sh -c 'exit 7'"), launcher.submit(holder(), [1])
    with pytest.raises(launcher.JobFailed, match="code 7"):
        failed.result()
    launch.cli("wait", failed.run_dir, code=7)
    assert held.cancel()
    with pytest.raises(launcher.JobFailed) as caught:
        held.result()
    assert caught.value.report.state == "cancelled"


def test_a_waiting_trial_of_a_map_can_be_found_and_cancelled(launch):
    futures = launcher.map(holder(), [1, 2, 3])
    assert not launcher.attach(futures[2].run_dir).done()
    assert launcher.attach(futures[1].run_dir).cancel() and futures[1].done()
    Path("go").touch()
    assert [futures[n].result().values for n in (0, 2)] == [[2], [6]]
    with pytest.raises(launcher.JobFailed, match="cancelled before it started"):
        futures[1].result()
    assert not futures[1].run_dir.exists() and not list(Path().glob("runs/sweep-*/**/call.pkl"))
    (sweep,) = Path("runs").glob("sweep-*")
    assert "item=2" in launch.cli("wait", sweep, code=143).out


@pytest.mark.slow
def test_cancelling_a_sweep_ends_the_futures_that_never_started(launch):
    futures = launcher.map(holder(), [1, 2])
    wait_until(futures[0].run_dir.exists)
    launch.cli("cancel", *Path("runs").glob("sweep-*"))
    for future in futures:
        with pytest.raises(launcher.JobFailed) as caught:
            future.result()
        assert caught.value.report.state == "cancelled"


def test_values_come_back_over_ssh(here):
    future = launcher.submit(lambda: os.environ["TEST_HOST"], overrides=here("a", "b"))
    assert launcher.attach(future.run_dir).result().values == ["a", "b"]


@pytest.mark.slow
def test_the_values_of_a_map_come_back_over_ssh(here):
    futures = launcher.map(lambda x, y: x + y, [1, 2], [10, 20], overrides=here("a"))
    assert [future.result().values for future in futures] == [[11], [22]]


def test_a_job_file_and_a_dict_give_the_config(launch):
    launch.write("job.yaml", "topology: {processes_per_node: 3}\njob: {command: [echo]}")
    assert launcher.plan("job.yaml").world_size == 3
    assert launcher.plan(print, job_file=Path("job.yaml")).world_size == 3
    plan = launcher.plan("job.yaml", overrides={"job.env.A": "1,2", "backend": {"name": "local"}})
    assert plan.ranks[0].env["A"] == "1,2"
    assert {"run", "plan", "submit", "map", "attach"} <= set(dir(launcher))


def test_bad_input_for_a_future_starts_nothing(launch):
    for message, call in {
        "launcher.submit": lambda: launcher.run(print, overrides=["backend.detach=true"]),
        "topology.nodes": lambda: launcher.submit(print, overrides={"topology.node": 2}),
        "type object": lambda: launcher.submit(print, overrides={"job.name": object()}),
        "none.yaml": lambda: launcher.submit(print, job_file="none.yaml"),
        "differ in length": lambda: launcher.map(print, [1], [1, 2]),
        "Put it in a list": lambda: launcher.map(print, 3),
        "cannot be sent": lambda: launcher.map(print, [1, (n for n in ())]),
        "share run.dir": lambda: launcher.map(print, [1, 2], overrides={"run.dir": "one"}),
        "no run in": lambda: launcher.attach("nowhere"),
    }.items():
        with pytest.raises(launcher.LaunchError, match=message):
            call()
    assert launcher.map(print, []) == []
    assert not list(Path().rglob("*.json"))
    assert "no run in" in launch.refuses("wait")


def test_a_verdict_shows_the_source_of_a_cell(monkeypatch):
    cell, names = "def train():\n    return 1 / 0  # here\n", {}
    monkeypatch.setitem(linecache.cache, "cell", (len(cell), None, cell.splitlines(True), "cell"))
    exec(compile(cell, "cell", "exec"), names)
    with pytest.raises(launcher.JobFailed) as caught:
        launcher.run(names["train"])
    assert "# here" in str(caught.value).removesuffix(caught.value.traceback)
    assert "# here" in caught.value.traceback


def test_only_the_functions_own_lines_of_a_cell_are_stored(monkeypatch):
    cell, names = "TOKEN = 'secret'\ndef train():\n    return 1 * len(\n        'x'\n    )\n", {}
    monkeypatch.setitem(linecache.cache, "cell", (len(cell), None, cell.splitlines(True), "cell"))
    exec(compile(cell, "cell", "exec"), names)
    future = launcher.submit(names["train"])
    (cells,) = future.run_dir.rglob("cells.json")
    assert "".join(json.loads(cells.read_text())["cell"]) == cell.removeprefix("TOKEN = 'secret'")
    assert future.result().values == [1] and not cells.exists()


def test_the_values_of_someone_elses_run_are_loaded_only_on_trust(launch, monkeypatch):
    future = launcher.submit(pow, [2, 3])
    future.result()
    monkeypatch.setenv("XDG_STATE_HOME", str(launch.folder / "another user"))
    with pytest.raises(launcher.LaunchError, match="trust=True"):
        launcher.attach(future.run_dir).result()
    assert launcher.attach(future.run_dir, trust=True).result().values == [8]


def test_values_that_run_has_returned_are_not_found_again_as_none():
    result = launcher.run(pow, [2, 3])
    with pytest.raises(launcher.LaunchError, match="are not kept"):
        launcher.attach(result.run_dir).result()


def test_run_waits_though_a_file_says_to_detach(launch):
    launch.write("job.yaml", "backend: {detach: true}")
    assert launcher.run(pow, [2, 3], job_file="job.yaml").values == [8]


def test_a_star_import_leaves_pythons_own_map():
    names = {}
    exec("from launcher import *", names)
    assert "submit" in names and "map" not in names


def test_a_bare_wait_is_for_the_whole_sweep(launch):
    launch("--", "true")
    script = 'until [ -e go ]; do sleep .05; done; exit "$0"'
    launcher.map(["sh", "-c", script], [0, 5])
    waiter = launch.spawn([launch.command, "wait"])
    Path("go").touch()
    assert "item=1" in waiter.wait(5).out


def test_a_map_whose_runner_is_killed_has_failed_and_was_not_cancelled(launch):
    futures = launcher.map(holder(), [1, 2])
    wait_until(futures[0].run_dir.exists)
    (runner,) = [
        each for each in psutil.Process().children() if "sweep_runner" in str(command_line(each))
    ]
    runner.kill()
    with pytest.raises(launcher.JobFailed) as caught:
        futures[1].result()
    assert caught.value.report.cause.kind == "start_failed"
    wait_until(lambda: not launch.processes())
