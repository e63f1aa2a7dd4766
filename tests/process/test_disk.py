"""A run directory that is frozen, moved or deleted is named, and harms neither job nor console."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import wait_until

TALKS = "n=0; until [ -e go ]; do n=$((n + 1)); echo line $n.; sleep .02; done; echo last"


def numbers(text):
    return [int(line.split()[-1][:-1]) for line in text.splitlines() if "line" in line]


@pytest.fixture
def freezer(launch):
    """Mounts a disk at `disk`. Calling it with True makes every write there wait."""
    subprocess.run("truncate -s 64m image; mkdir disk", shell=True, check=True)
    made = subprocess.run(
        "mkfs.ext4 -q image && mount -o loop image disk", shell=True, capture_output=True
    )
    if made.returncode or not shutil.which("fsfreeze"):
        pytest.skip("needs root, a loop device and fsfreeze")
    disk = launch.folder / "disk"
    yield lambda frozen: subprocess.run(["fsfreeze", "-f" if frozen else "-u", disk], check=True)
    subprocess.run(["fsfreeze", "-u", disk], capture_output=True)
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_frozen_disk_is_no_dead_node_and_the_console_goes_on(node, freezer):
    words = 2, "timeouts.heartbeat=4", "timeouts.silence=1"
    runs = [node(*words, script=TALKS, run_dir="disk/run") for _ in range(2)]
    for run in runs:
        run.until("line 5.")
    freezer(True)  # for 6 s or more: 2 until it is named, and 2 for each node's hundred lines
    for run in runs:
        run.until("is slow or frozen")
        run.until(f"line {numbers(run.out)[-2] + 100}.")
    freezer(False)
    runs[0].until("is working again")
    Path("go").touch()
    shown = sorted(run.wait(0).out.replace(run.out[:9], "") for run in runs)
    assert shown == sorted(runs[0].log(rank) for rank in (0, 1))


def test_a_job_that_ends_meanwhile_says_so_and_loses_nothing(launch, freezer):
    run = launch.start("--", "sh", "-c", TALKS, run_dir="disk/run").until("line 5.")
    freezer(True)
    Path("go").touch()
    run.until("last").until("the job has ended (succeeded); waiting for the run directory")
    freezer(False)
    assert run.wait(0).log().endswith("last\n") and run.report["state"] == "succeeded"


def test_a_directory_that_is_moved_is_followed_even_into_a_restart(launch):
    script = f'{TALKS}; touch "$LAUNCH_RANK_DIR/own"; [ $LAUNCH_ATTEMPT = 1 ]'
    run = launch.start("restart.max=1", "--", "sh", "-c", script).until("line 5.")
    run.dir = run.dir.rename(launch.folder / "elsewhere")
    run.until("was moved")
    assert ": running" in launch.cli("status", "elsewhere").out
    Path("go").touch()
    assert "logs are in elsewhere\n" in run.wait(0).err and run.report["attempts"] == 2
    assert numbers(run.log()) == numbers(run.out) and (run.dir / "attempt_1/0/own").exists()
    assert not os.path.exists("run0")


@pytest.mark.parametrize(
    ("removal", "notice"),
    [
        ("rm -rf run0", "was deleted"),
        ("rm run0/attempt_0/0/stdout.log", "were removed or cut short"),
    ],
)
def test_what_is_deleted_is_named_and_the_console_has_every_line(launch, removal, notice):
    run = launch.start("--", "sh", "-c", TALKS).until("line 5.")
    # The console does not wait for the disk, and `launch` writes source.json in the background.
    wait_until(lambda: run.log() and (run.dir / "source.json").exists(), "the files")
    agent = run.agent()
    agent.suspend()  # or it could write there while `rm` is at work
    wait_until(lambda: agent.status() == "stopped", "the agent to stop")
    subprocess.run(removal, shell=True, check=True)
    agent.resume()
    run.until(notice)
    Path("go").touch()
    shown = numbers(run.wait(0).out)
    (run.dir,) = launch.folder.glob("run0*")
    assert f"logs are in {run.dir.name}\n" in run.err
    assert shown == list(range(1, len(shown) + 1)) and run.log().endswith("last\n")
    assert "succeeded" in launch.cli("status", run.dir).out


def test_a_limit_on_the_size_of_files_is_named_and_the_job_goes_on(launch):
    script = "yes | head -c 2000000; touch finished"
    run = launch(
        "logs.console=none", "--", "sh", "-c", script, before=["prlimit", "--fsize=1000000"]
    )
    assert (
        os.path.exists("finished")
        and "could not be written: File too large" in run.report["notes"][-1]
    )


def test_filtering_a_long_log_loses_no_node(node):
    script = "[ $RANK = 1 ] || { yes 'step 1, loss 0.5' | head -n 3000000; echo 'the best'; }"
    words = 2, "timeouts.heartbeat=1", "logs.console=none", "logs.filter_stdout=[best,nan]"
    runs = [node(*words, f"topology.node_rank={rank}", script=script) for rank in (0, 1)]
    assert runs[1].wait(0) and runs[0].wait(0)
    assert (runs[0].dir / "attempt_0/filtered_stdout.log").read_text() == "[rank 0] the best\n"
