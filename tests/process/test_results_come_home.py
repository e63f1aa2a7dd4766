"""What a job writes on hosts ends up in the run directory, and none of it is lost on the way."""

import json
import os
import signal
import stat

import pytest
from harness import wait_until
from hosts_here import tree

LARGE = "head -c 3000000 /dev/urandom >$LAUNCH_RUN_DIR/big; cksum <$LAUNCH_RUN_DIR/big"


def shell(script):
    return "framework=none", "--", "sh", "-ec", script


def checksum_of(launch, path):
    return launch.spawn(["sh", "-c", 'cksum <"$0"', path]).wait(0).out


def test_files_come_to_the_same_place_and_the_working_directory_to_code(launch, here):
    launch.write("sent.txt", "as sent")
    launch.write("changed.txt", "as sent")
    script = """
        mkdir -p out "$LAUNCH_RUN_DIR/a b/empty"; echo $RANK >"$LAUNCH_RUN_DIR/a b/shard$RANK"
        echo $RANK >$LAUNCH_RANK_DIR/own; touch sent.txt
        [ $RANK = 1 ] || { echo model >out/m; echo new >changed.txt; echo up >../beside
            cd $LAUNCH_RUN_DIR; ln -s "$PWD/a b/shard1" last; chmod 700 "a b"; echo mine >config.yaml; }
    """
    run = launch(*here("a", "b"), *shell(script))
    beside = f"code-elsewhere{launch.folder.parent}/beside"
    assert tree(run.dir) == {
        "a b/shard0": "0\n", "a b/shard1": "1\n", "last": "1\n", "code/out/m": "model\n",
        "code/changed.txt": "new\n", beside: "up\n",
    }  # fmt: skip
    assert (run.dir / "attempt_0/1/own").read_text() == "1\n" and (run.dir / "a b/empty").is_dir()
    assert (run.dir / "config.yaml").read_text() == "mine\n"
    assert stat.S_IMODE((run.dir / "a b").stat().st_mode) == 0o700
    assert stat.S_IMODE(here.workspace("a").stat().st_mode) == 0o700
    assert "fetched 9 files" in run.err
    launch.cli("clean", ".", "--keep=0", "--yes")
    assert not [*here.folder.glob("*/.launch/runs/*")]


def test_different_contents_under_one_name_are_both_kept(launch, here):
    script = "cd $LAUNCH_RUN_DIR; echo same >equal; echo $RANK >differs"
    run = launch(*here("a", "b"), *shell(script))
    host = os.uname().nodename
    assert tree(run.dir) == {"equal": "same\n", "differs": "0\n", f"differs.from-{host}": "1\n"}
    assert "nodes wrote different contents as differs." in run.err


def test_a_folder_that_rank_0_renames_or_removes_takes_the_other_nodes_files_along(launch, here):
    source = """
        import os, shutil, torch.distributed as dist
        dist.init_process_group("gloo")
        os.chdir(os.environ["LAUNCH_RUN_DIR"])
        for step in range(3):
            os.makedirs(f"tmp{step}", exist_ok=True)
            open(f"tmp{step}/{dist.get_rank()}", "w").write(str(step))
            dist.barrier()
            if dist.get_rank() == 0:
                os.rename(f"tmp{step}", f"step{step}")
                shutil.rmtree(f"step{step - 2}", ignore_errors=True)
    """
    run = launch(*here("a", "b"), "--", launch.write("t.py", source))
    assert tree(run.dir) == {"step1/0": "1", "step1/1": "1", "step2/0": "2", "step2/1": "2"}


def test_a_file_of_the_users_is_not_overwritten_nor_a_link_written_through(launch, here):
    launch.write("run/model", "the user's")
    launch.write("elsewhere/x", "the user's")
    (launch.folder / "run/link").symlink_to(launch.folder / "elsewhere")
    script = "cd $LAUNCH_RUN_DIR; echo job >model; mkdir link; echo job >link/x"
    run = launch(*here("a"), *shell(script), run_dir="run")
    assert (run.dir / "model").read_text() == (run.dir / "link/x").read_text() == "the user's"
    assert sorted(tree(run.dir).values()) == ["job\n", "job\n", "the user's"]
    assert "run/model is taken by something of yours" in run.err


def test_what_is_too_large_stays_until_it_is_pulled(launch, here):
    script = f"cd $LAUNCH_RUN_DIR; echo 1 >small; mkdir d; echo 2 >d/index; {LARGE}; mv big d"
    run = launch(*here("a"), "backend.max_fetch=1MB", *shell(script))
    assert tree(run.dir) == {"small": "1\n"}
    assert f"2 files (3.0 MB) stay in a:{here.workspace('a')} (d/)" in run.err
    assert f"`launch pull {run.dir.name}`" in run.err
    assert "lacks 2 files (3.0 MB) on a" in launch.cli("status", run.dir).out
    assert "is kept, since it lacks" in launch.cli("clean", ".", "--keep=0", "-y", code=1).out
    assert "lacks 2 files" in launch.cli("resume", run.dir, "backend=local", code=2).err
    assert "no file of" in launch.cli("pull", run.dir, "*.pt", code=1).err
    launch.cli("pull", run.dir, "index")
    assert not (run.dir / "d/big").exists() and (run.dir / "d/index").exists()
    launch.cli("pull", run.dir)
    assert checksum_of(launch, run.dir / "d/big") == run.log()
    launch.cli("clean", ".", "--keep=0", "--yes")
    assert not [*here.folder.glob("*/.launch/runs/*")]


def test_files_that_are_given_up_are_removed_with_the_run(launch, here):
    run = launch(*here("a"), "backend.max_fetch=0", *shell(LARGE))
    launch.cli("pull", "--give-up", run.dir)
    launch.cli("clean", ".", "--keep=0", "--yes")
    assert not [*here.folder.glob("*/.launch/runs/*")] and not run.dir.exists()


def test_a_transfer_that_is_cut_off_goes_on_where_it_was(launch, here):
    run = launch(*here("a"), "backend.max_fetch=0", *shell(LARGE))
    # Each connection now breaks after less than the file's size.
    here.pass_output_through("a", "dd bs=4096 iflag=count_bytes count=1200000 status=none")
    launch.cli("pull", run.dir)
    assert checksum_of(launch, run.dir / "big") == run.log()


def test_a_file_that_is_damaged_on_the_way_is_not_put_in_place(launch, here):
    script = "yes | head -c 300000 >$LAUNCH_RUN_DIR/big; echo 1 >$LAUNCH_RUN_DIR/small"
    run = launch(*here("a"), "backend.max_fetch=0", *shell(script))
    spoil = (
        "import os\nwhile d := os.read(0, 99999): os.write(1, d.replace(b'y\\ny\\n', b'y\\nn\\n'))"
    )
    here.pass_output_through("a", f"python3 {launch.folder}/{launch.write('spoil.py', spoil)}")
    assert "could not be fetched" in launch.cli("pull", run.dir, code=1).err
    assert tree(run.dir) == {}
    here.pass_output_through("a", "")
    launch.cli("pull", run.dir)
    assert tree(run.dir) == {"big": "y\n" * 150_000, "small": "1\n"}


def test_a_job_whose_results_cannot_be_fetched_does_not_exit_with_0(launch, here):
    spoil = "import os\nwhile d := os.read(0, 99999): os.write(1, d.replace(b'y\\ny', b'y\\nn'))"
    here.pass_output_through("a", f"python3 {launch.folder}/{launch.write('spoil.py', spoil)}")
    run = launch.start(*here("a"), *shell("yes | head -c 3000 >$LAUNCH_RUN_DIR/big")).wait(1)
    assert run.report["state"] == "succeeded" and "could not be fetched" in run.err


def test_a_running_job_gives_its_finished_files_and_its_logs(launch, here):
    source = f"""
        import os, time
        os.chdir(os.environ["LAUNCH_RUN_DIR"])
        open("old", "w").write("1")
        log, half = open("steps", "a"), open("half", "w")
        print("a", file=log, flush=True), print("be", end="", file=half, flush=True), print("ready")
        while not os.path.exists("{launch.folder}/go"): time.sleep(0.01)
        print("b", file=log), half.write("gun"), os.remove("old")
    """
    run = launch.start(*here("a"), "--", launch.write("t.py", source)).until("ready")
    launch.cli("pull", run.dir)
    assert tree(run.dir) == {"old": "1", "steps": "a\n"}
    launch.write("go", "")
    assert tree(run.wait(0).dir) == {"half": "begun", "steps": "a\nb\n"}


def test_a_detached_job_is_fetched_when_its_host_can_be_reached(launch, here):
    run = launch(*here("a"), "backend.detach=true", *shell("echo 1 >$LAUNCH_RUN_DIR/x"))
    wait_until(lambda: "succeeded" in launch.cli("status", run.dir).out)
    assert "launch pull" in launch.cli("status", run.dir).out
    here.unplug("a")
    assert "may be missing, for want of a:" in launch.cli("pull", run.dir, code=1).err
    launch.cli("clean", ".", "--keep=0", "--yes", code=1)
    here.plug_in("a")
    launch.cli("pull", run.dir)
    assert tree(run.dir) == {"x": "1\n"} and "pull" not in launch.cli("status", run.dir).out


@pytest.mark.parametrize("how", ["Ctrl-C", "cancel"])
def test_what_a_job_saves_as_it_is_cancelled_comes_home(launch, here, how):
    source = """
        import os, signal, sys, time
        def save_and_exit(*_):
            open(os.environ["LAUNCH_RUN_DIR"] + "/last", "w").write("saved")
            sys.exit(1)
        signal.signal(signal.SIGINT, save_and_exit), signal.signal(signal.SIGTERM, save_and_exit)
        print("ready"), time.sleep(600)
    """
    words = [*here("a", "b"), "restart.max=1", "--", launch.write("t.py", source)]
    run = launch.start(*words).until("ready", 2)
    run.send(signal.SIGINT) if how == "Ctrl-C" else launch.cli("cancel", run.dir)
    assert tree(run.wait().dir) == {"last": "saved"} and run.report["state"] == "cancelled"


def test_hosts_that_share_a_disk_share_the_files_and_copy_none(launch, here):
    script = """
        cd $LAUNCH_RUN_DIR; echo $RANK >$RANK
        until [ -e 0 ] && [ -e 1 ]; do sleep 0.05; done; [ $LAUNCH_ATTEMPT = 1 ]
    """
    shared = here.folder / "shared"
    run = launch(*here("a", "b"), f"backend.folder={shared}", "restart.max=1", *shell(script))
    assert tree(run.dir) == {"0": "0\n", "1": "1\n"}
    (rounds,) = shared.glob("runs/*/copies/rounds/*")
    assert not json.loads(rounds.read_text()).get("is_protected")
    launch.cli("clean", ".", "--keep=0", "--yes")
    assert not [*shared.glob("runs/*")]


def test_pull_says_so_if_there_is_nothing_to_do(launch):
    run = launch(*shell("true"))
    assert "has all its files already" in launch.cli("pull", run.dir).err
    assert "runs/nope" in launch.refuses("pull", "runs/nope")
