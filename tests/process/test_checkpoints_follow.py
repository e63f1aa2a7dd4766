"""Before each attempt, every node has the job's files as they were at one moment."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, wait_until
from hosts_here import tree

pytestmark = pytest.mark.thorough

PRELUDE = """
import json, os, pickle, signal, sys, time, zipfile
from pathlib import Path
os.chdir(os.environ["LAUNCH_RUN_DIR"])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["LAUNCH_ATTEMPT"])
def wait(name="go"):
    while not os.path.exists(f"{sys.argv[1]}/{name}"): time.sleep(0.01)
def die(): os.kill(os.getpid(), signal.SIGKILL)
def read(path): return path.read_bytes().decode("latin1")
if ATTEMPT:
    print(json.dumps({str(p): read(p) for p in Path().rglob("*") if p.is_file()}))
    sys.exit()
"""
LOSES_NODES = ("restart.max=1", "timeouts.heartbeat=10")


def program(launch, source):
    """Its later attempts only print the files that they find."""
    path = launch.write("t.py", PRELUDE + textwrap.dedent(source))
    return "framework=none", "--", path, launch.folder


def found_by(run, ranks, attempt=1):
    found = [json.loads(run.log(rank, attempt=attempt)) for rank in range(ranks)]
    assert all(each == found[0] for each in found), found
    return found[0]


def copies_of(launch, run):
    return json.loads(launch.cli("status", "--json", run.dir).out)["copies"] or {}


def wait_for_copies(launch, run, files):
    def are_there():
        copies = copies_of(launch, run)
        return copies and copies["files"] == files and not copies["seconds"]

    wait_until(are_there, "the copies")


def go_on_once_seen(launch, run, why):
    """Ends a rank's `wait("go-on")` when the copies are held up for that reason."""
    wait_until(lambda: copies_of(launch, run).get("why") == why, repr(why))
    launch.write("go-on", "")


def test_after_a_restart_every_node_has_what_any_had_saved(launch, here):
    source = """
        Path(f"shard{RANK}").write_text(str(RANK)); Path(sys.argv[1], f"go{RANK}").touch()
        wait("go0"), wait("go1")
        if RANK == 0: Path("last").write_text("just now"), die()
        wait()
    """
    run = launch(*here("a", "b"), "restart.max=1", *program(launch, source))
    assert found_by(run, 2) == {"shard0": "0", "shard1": "1", "last": "just now"}
    assert "restored 3 files (10 B) for attempt 1; the newest is last, saved " in run.err
    assert tree(run.dir) == found_by(run, 2)


@pytest.mark.parametrize("lost", ["a", "b"])
def test_the_files_of_a_lost_node_are_restored(launch, here, lost):
    source = """
        log, binary = open(f"steps{RANK}", "a"), open(f"events.out.tfevents.{RANK}", "wb")
        Path(f"shard{RANK}").write_text(str(RANK))
        while True:
            print("step", file=log, flush=True), binary.write(b"\\0"), binary.flush()
            with open(f"table{RANK}", "a") as table: print("row", file=table)
            time.sleep(0.003)
    """
    words = [*here("a", "b", "c"), "topology.nodes=2", *LOSES_NODES, *program(launch, source)]
    run = launch.start(*words).until("attempt 0")
    wait_for_copies(launch, run, 8)
    assert "the copies of the job's files, 8 files" in launch.cli("status", run.dir).out
    here.power_off(lost)
    found = found_by(run.wait(0), 2)
    assert (found["shard0"], found["shard1"], found["steps0"][:5]) == ("0", "1", "step\n")
    assert "a node is gone, and these are the last that were copied" in run.err
    assert tree(run.dir)["shard0"] == "0"


def test_a_job_that_saves_all_the_time_is_copied_too(launch, here):
    source = """
        for step in range(10**6 if RANK == 0 else 0):
            Path("new").write_text(f"step {step}"), os.replace("new", "last"), time.sleep(0.08)
        wait()
    """
    words = [*here("a", "b", "c"), "topology.nodes=2", *LOSES_NODES, *program(launch, source)]
    run = launch.start(*words).until("attempt 0")
    wait_until(lambda: '"files": 1' in launch.cli("status", "--json", run.dir).out)
    here.power_off("a")
    assert found_by(run.wait(0), 2)["last"].startswith("step ")


TORN = {
    "open for a while": "f = open('ckpt', 'w'); f.write('ne'); f.flush(); time.sleep(1.5); die()",
    "a zip": "z = zipfile.ZipFile('ckpt', 'w'); z.writestr('a', 'x' * 99999); die()",
    "a pickle": "f = open('ckpt', 'wb'); f.write(pickle.dumps([0] * 99)[:50]); f.flush(); die()",
    "emptied": "f = open('ckpt', 'w'); die()",
    "shorter": "f = open('ckpt', 'w'); f.write('n'); f.flush(); die()",
    "between two files": "def save_all(): Path('ckpt').write_text('new'); wait('go-on'); die()\nsave_all()",
    "an error": "def save_all(): Path('ckpt').write_text('new'); 1 / 0\nsave_all()",
}  # fmt: skip


@pytest.mark.parametrize("how", TORN)
def test_a_save_that_is_cut_short_is_moved_aside(launch, here, how):
    source = (
        "if RANK == 1: wait('never')\nPath('ckpt').write_text('old')\nwait()\n"
        f"Path('more').write_text('new')\n{TORN[how]}"
    )
    run = launch.start(*here("a", "b"), "restart.max=1", *program(launch, source)).until("attempt")
    wait_for_copies(launch, run, 1)
    launch.write("go", "")
    if how == "between two files":
        go_on_once_seen(launch, run, "rank 0 is saving")
    assert found_by(run.wait(0), 2) == {"ckpt": "old"}
    assert "a save was cut short" in run.err and "has moved 2 newer or unfinished files" in run.err
    aside = {path.name for path in run.dir.glob("set-aside/before_attempt_1/*/*")}
    assert aside == {"ckpt", "more"} and (run.dir / "ckpt").read_text() == "old"


def test_a_file_that_is_kept_open_does_not_keep_later_saves_from_being_copied(launch, here):
    source = """
        database = open("cache.bin", "wb"); database.write(b"\\0"); database.flush()
        Path("ckpt").write_text("early"), wait("go-on")
        time.sleep(3), Path("ckpt").write_text("whole"), wait(), die()
    """
    run = launch.start(*here("a"), "restart.max=1", *program(launch, source))
    wait_until(lambda: run.events("ranks_started"))
    go_on_once_seen(launch, run, "cache.bin is open for writing")
    wait_for_copies(launch, run, 1)
    launch.write("go", "")
    assert found_by(run.wait(0), 1) == {"cache.bin": "\0", "ckpt": "whole"}


def test_nodes_that_each_save_under_one_name_each_get_their_own(launch, here):
    source = """
        Path("state").write_text(str(RANK)); Path(sys.argv[1], f"go{RANK}").touch()
        wait("go0"), wait("go1"), sys.exit(1)
    """
    run = launch(*here("a", "b"), "restart.max=1", *program(launch, source))
    assert [json.loads(run.log(n, attempt=1)) for n in (0, 1)] == [{"state": "0"}, {"state": "1"}]
    assert sorted(tree(run.dir).values()) == ["0", "1"]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_is_named_and_does_not_end_the_job(launch, here):
    (small := here.folder / "b").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=90m", "none", small], check=True)
    try:
        source = "if RANK == 0: Path('ckpt').write_bytes(bytes(50 << 20))\nwait()"
        run = launch.start(*here("a", "b"), "restart.max=1", *program(launch, source))
        run.until("its disk is full")
        assert "behind: " in launch.cli("status", run.dir).out
        launch.write("go", "")
        assert (run.wait(0).dir / "ckpt").stat().st_size == 50 << 20
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


# Resuming.

COUNTS = """
import os
for path in (os.environ["LAUNCH_RUN_DIR"] + "/count", "count"):
    count = int(open(path).read()) if os.path.exists(path) else 0
    print(count, end=" ")
    if os.environ["RANK"] == "0": open(path, "w").write(str(count + 1))
"""


def counted(run, attempt, ranks):
    return [run.log(rank, attempt=attempt) for rank in range(ranks)]


def test_a_resumed_run_has_its_files_on_any_hosts_and_under_any_name(launch, here):
    launch.write("count", "10")
    run = launch(*here("a"), "--", launch.write("t.py", COUNTS))
    run.dir = run.dir.rename(launch.folder / "run-renamed")
    resumed = launch.cli("resume", run.dir, "backend.hosts=[b,a]", "topology.nodes=2")
    assert counted(run, 1, 2) == ["1 11 "] * 2 and "restored 2 files" in resumed.err
    here.power_off("a"), here.power_off("b")
    launch.cli("resume", run.dir, "backend.hosts=[c,d]")
    assert counted(run, 2, 2) == ["2 12 "] * 2
    assert tree(run.dir) == {"count": "3", "code/count": "13"}


def test_what_is_done_to_the_run_directory_holds_on_the_hosts(launch, here):
    source = "Path('bad').write_text('x'), Path('lr').write_text('1'), Path('kept').write_text('k')"
    run = launch(*here("a", "b"), *program(launch, source))
    (run.dir / "bad").unlink()
    (run.dir / "lr").write_text("0.5")
    (run.dir / "added").write_text("y")
    launch.cli("resume", run.dir)
    assert found_by(run, 2) == tree(run.dir) == {"lr": "0.5", "kept": "k", "added": "y"}


def test_a_run_goes_from_this_machine_to_hosts_and_back(launch, here):
    run = launch("--", launch.write("t.py", COUNTS))
    launch.cli("resume", run.dir, *here("a", "b"), "topology.nodes=2")
    assert counted(run, 1, 2) == ["1 1 "] * 2
    back = launch.cli("resume", run.dir, "backend=local", "topology.nodes=1")
    assert run.log(0, attempt=2) == "2 1 " and "working directory is in" in back.err


def test_files_that_were_too_large_to_fetch_are_restored_from_the_hosts(launch, here):
    run = launch(*here("a"), "backend.max_fetch=0", "--", launch.write("t.py", COUNTS))
    launch.cli("resume", run.dir, "backend.hosts=[b,a]", "topology.nodes=2")
    assert counted(run, 1, 2) == ["1 1 "] * 2 and tree(run.dir) == {}
    refused = launch.cli("resume", run.dir, "backend.hosts=[c]", "topology.nodes=1", code=1)
    assert "no node has 2 files" in refused.err and not run.log(0, attempt=2)
    launch.cli("pull", run.dir)
    launch.cli("resume", run.dir)
    assert run.log(0, attempt=2) == "2 2 "


def test_a_run_is_not_resumed_from_nothing_while_its_host_is_away(launch, here):
    run = launch(*here("a"), "backend.detach=true", "--", launch.write("t.py", COUNTS))
    wait_until(lambda: "succeeded" in launch.cli("status", run.dir).out)
    here.unplug("a")
    assert "is not resumed" in launch.cli("resume", run.dir, "backend.hosts=[b]", code=2).err
    here.plug_in("a")
    launch.cli("resume", run.dir, "backend.hosts=[b]", "backend.detach=false")
    assert run.log(0, attempt=1) == "1 1 "


def test_a_run_is_not_resumed_without_a_lost_disks_files_until_they_are_given_up(launch, here):
    run = launch(*here("a"), "backend.detach=true", "--", launch.write("t.py", COUNTS))
    wait_until(lambda: "succeeded" in launch.cli("status", run.dir).out)
    here.power_off("a"), here.plug_in("a")
    for command, code in [("resume", 2), ("pull", 1), ("resume", 2)]:
        assert "only on a disk that is gone" in launch.cli(command, run.dir, code=code).err
    launch.cli("pull", "--give-up", run.dir)
    assert "has given up" in launch.cli("pull", run.dir).err
    launch.cli("resume", run.dir, "backend.detach=false")


def test_what_a_resumed_run_writes_wins_over_another_nodes_older_file(launch, here):
    script = "cd $LAUNCH_RUN_DIR; echo $LAUNCH_ATTEMPT.$RANK >last; [ $LAUNCH_ATTEMPT != 0 ]"
    run = launch(*here("a", "b"), "restart.max=1", "framework=none", "--", "sh", "-c", script)
    launch.cli("resume", run.dir, "backend.hosts=[c]", "topology.nodes=1")
    launch.cli("resume", run.dir, "backend.hosts=[d]")
    assert tree(run.dir)["last"] == "3.0\n"


def test_a_resumed_run_has_exactly_todays_code(launch, here):
    launch.write("model/__init__.py", "WORD = 'old'")
    source = "import model, os; print(model.WORD); os.utime(__file__)"
    run = launch(*here("a"), "--", launch.write("t.py", source))
    shutil.rmtree("model")
    launch.write("model.py", "WORD = 'new'")
    launch.cli("resume", run.dir)
    assert run.log(0, attempt=1) == "new\n"


def test_the_files_that_an_earlier_release_left_on_hosts_are_taken_over(launch, here):
    shutil.copytree(ROOT / "tests/data/format-1", "old")
    info = json.loads(Path("old/run.json").read_text()) | {"token": "0123456789abcdef"}
    Path("old/run.json").write_text(json.dumps(info))
    launch.write("old/ckpt", "the laptop's older one")
    for number, host in enumerate("ab"):
        folder = here.folder / host / f".launch/runs/old-01234567.{number}"
        for name in ("state", ".agent.log", "events.jsonl", "ckpt")[: 4 - number]:
            launch.write(folder / name, host)
    words = [*here("a", "b"), "topology.nodes=2", "topology.processes_per_node=1", "job.cwd=."]
    said = launch.cli("resume", "old", *words, "job.python=null", *program(launch, "")).out
    assert '[rank 0] {"' in said
    found = {line[6]: json.loads(line[9:]) for line in said.splitlines()}
    assert found == {"0": {"ckpt": "a", "state": "a"}, "1": {"ckpt": "a", "state": "b"}}
    assert "the laptop's older one" in tree(Path("old")).values()
