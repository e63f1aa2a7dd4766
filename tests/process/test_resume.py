"""Resuming runs, and sweeps on this machine."""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import ROOT, wait_until

COUNTS = """
import os, pathlib, sys
saved = pathlib.Path(os.environ["LAUNCH_RUN_DIR"], "saved")
with saved.open("a") as file: file.write(".")
print(os.environ["LAUNCH_RUN_ID"], os.environ["LAUNCH_ATTEMPT"], saved.read_text(), *sys.argv[1:])
sys.exit(not os.path.exists("fixed"))
"""
TRIAL = """
import os, sys, time
n = sys.argv[2]
with open(f"up{n}.tmp", "w") as file: print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
os.rename(f"up{n}.tmp", f"up{n}")
while not (os.path.exists(f"go{n}") or os.path.exists("go")): time.sleep(0.02)
print("done", n)
"""


def table(launch):
    (sweep,) = Path("runs").glob("sweep-*")
    return sweep, json.loads(launch.cli("status", "--json", sweep).out)["trials"]


def up(*numbers):
    wait_until(lambda: all(Path(f"up{n}").exists() for n in numbers))
    return [Path(f"up{n}").read_text().split() for n in numbers]


def test_a_run_goes_on_in_its_directory_and_keeps_its_overrides(launch):
    first = launch(
        "run.id=mine", "job.args.lr=1", "logs.prefix=", "--", launch.write("t.py", COUNTS), code=1
    )
    assert launch.cli("resume", first.dir, "job.args.lr=2", code=1).out == "mine 1 .. --lr 2\n"
    launch.write("fixed", "")
    assert launch.cli("resume", first.dir).out == "mine 2 ... --lr 2\n"
    assert (first.report["state"], first.report["attempts"], first.report["run_id"]) == (
        "succeeded",
        3,
        "mine",
    )
    assert json.loads((first.dir / "attempt_0/report.json").read_text())["state"] == "failed"
    assert launch.cli("logs", first.dir, "--rank=0", "--tail=5").out == "mine 2 ... --lr 2\n"
    assert launch.cli("logs", first.dir, "--rank=0").out.count("mine") == 3
    assert "`launch resume run0`" in launch.refuses(
        "run0"
    ) and "`launch report run0`" in launch.refuses("--", "run0")


def test_what_cannot_be_resumed_is_left_as_it_was(launch):
    run = launch.start("--", "sh", "-c", "echo up; until [ -e go ]; do sleep .05; done").until("up")
    assert "is still running" in launch.refuses("resume", run.dir)
    launch.write("go", "")
    before = {path: path.read_bytes() for path in run.wait(0).dir.glob("[!.]*.*")}
    assert "keeps its directory" in launch.refuses("resume", run.dir, "run.id=x")
    assert "there is no key" in launch.refuses("resume", run.dir, "job.nonesuch=1")
    no_slurm = {"PATH": str(launch.folder)}
    assert (
        "needs sbatch" in launch.cli("resume", run.dir, "backend=slurm", env=no_slurm, code=2).err
    )
    assert {path: path.read_bytes() for path in run.dir.glob("[!.]*.*")} == before


def test_a_run_of_the_first_release_is_resumed(launch):
    shutil.copytree(ROOT / "tests/data/format-1", "old")
    launch.write(
        "train.py", "import os; print(os.environ['LAUNCH_RUN_ID'], os.environ['LAUNCH_ATTEMPT'])"
    )
    name = json.loads(Path("old/run.json").read_text())["id"]
    assert (
        f"[rank 2] {name} 2"
        in launch.cli("resume", "old", "job.cwd=.", f"job.python={sys.executable}").out
    )
    assert "step 1" in launch.cli("logs", "old", "--attempt=1").out


def test_a_bare_python_stays_the_one_on_path(launch, monkeypatch):
    launch.write("bin/python", "#!/bin/sh\necho from the path")
    monkeypatch.setenv("PATH", str(launch.folder / "bin"), prepend=":")
    run = launch("--", "python", launch.write("t.py", ""))
    assert "from the path" in launch.cli("resume", run.dir).out


def test_trials_run_side_by_side_on_devices_of_their_own_and_harm_no_other(launch):
    words = [
        "--multirun",
        "job.args.n=range(4)",
        "topology.devices_per_process=2",
        "--",
        launch.write("t.py", TRIAL),
    ]
    sweep = launch.spawn([launch.command, *words], env=launch.fake_gpus())
    (pid, devices), (_, others) = up(0, 1)
    assert (devices, others) == ("0,1", "2,3") and not Path("up2").exists()
    assert "2 runs are going on" in launch.refuses("cancel") and "is still going" in launch.refuses(
        "resume"
    )
    os.kill(int(pid), signal.SIGKILL)
    ((pid, devices),) = up(2)
    psutil.Process(int(pid)).parent().parent().kill()  # its guard
    assert devices == "0,1" == up(3)[0][1] and not psutil.pid_exists(int(pid))
    launch.write("go", "")
    assert "[job 2] [rank 0] done 1" in sweep.wait(137).out
    folder, trials = table(launch)
    assert [trial["state"] for trial in trials] == ["failed", "succeeded", "cancelled", "succeeded"]
    again = launch.cli("resume", env=launch.fake_gpus())
    assert sorted(line[-1] for line in again.out.splitlines() if "done" in line) == ["0", "2"]
    assert [trial["run_dir"] for trial in table(launch)[1]] == [
        trial["run_dir"] for trial in trials
    ]
    assert launch.cli("report", folder).out.count("succeeded") == 4


def test_trials_on_one_core_start_in_turn_and_still_run_side_by_side(launch):
    launch.before = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    words = ["--multirun", "backend.max_parallel=3", "job.args.n=range(3)"]
    sweep = launch.spawn([launch.command, *words, "--", launch.write("t.py", TRIAL)])
    up(0, 1, 2)
    sweep.send(signal.SIGTERM)
    sweep.wait(143)
    launch.write("go", "")
    launch.cli("resume")
    began, started = [], []
    for trial in table(launch)[1]:
        lines = Path(trial["run_dir"], "events.jsonl").read_text().splitlines()
        events = [json.loads(line) for line in lines]
        began.append([each["time"] for each in events if each["event"] == "attempt_started"])
        started.append([each["time"] for each in events if each["event"] == "ranks_started"])
    for number, attempt in itertools.product((1, 2), (0, 1)):
        assert started[number - 1][attempt] <= began[number][attempt]


def test_a_detached_sweep_is_cancelled_and_its_other_trials_are_run_later(launch):
    words = ["backend.detach=true", "backend.max_parallel=2", "job.args.n=range(3)"]
    folder = launch.cli("--multirun", *words, "--", launch.write("t.py", TRIAL)).out.strip()
    up(0, 1)
    launch.cli("cancel", folder)
    wait_until(lambda: not launch.processes())
    assert [trial["state"] for trial in table(launch)[1]] == [
        "cancelled",
        "cancelled",
        "not started",
    ]
    launch.write("go", "")
    assert launch.cli("resume", folder, "backend.detach=false").out.count("succeeded") == 3


@pytest.mark.parametrize("ending", ["cancel", "go"])
def test_a_detached_job(launch, ending):
    started = launch.cli("backend.detach=true", "--", launch.write("t.py", TRIAL), "-n", "0")
    assert ": running" in launch.cli("status").out
    launch.cli("--", "true")
    up(0)
    if ending == "cancel":
        assert f"{started.out.strip()}: cancelled" in launch.cli("cancel").out
    else:
        launch.write("go", "")
        assert "done 0" in launch.cli("logs", "-f", started.out.strip()).out


def test_a_sweep_of_an_earlier_release_opens_whole_and_is_resumed(launch):
    """tests/data/format-1-sweep has no .launch-run folders. Never regenerate it."""
    shutil.copytree(ROOT / "tests/data/format-1-sweep", "runs")
    (sweep,), (_, failed) = Path("runs").glob("sweep-*"), sorted(Path("runs").glob("fit-*"))
    before = (failed / "events.jsonl").read_text()
    rows = [line.split()[:2] for line in launch.cli("status", sweep).out.splitlines()[1:]]
    assert rows == [["job.args.lr=1", "succeeded"], ["job.args.lr=2", "failed"]]
    assert "--trust" in launch.refuses("resume")
    launch.write("fit.sh", 'cat "$LAUNCH_RUN_DIR/checkpoint"')
    launch.cli("resume", sweep, "job.cwd=.", f"job.python={sys.executable}")
    printed = launch.cli("logs", "--rank=0", failed).out
    assert printed == "attempt 0, lr 2\nattempt 1, lr 2\n0\n1\n"
    assert (failed / "events.jsonl").read_text().startswith(before)
    assert json.loads((failed / "report.json").read_text())["attempts"] == 3
    assert json.loads((failed / "attempt_1/report.json").read_text())["state"] == "failed"
