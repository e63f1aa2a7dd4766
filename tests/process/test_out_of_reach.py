"""Jobs on hosts that come and go. A shell stands in for ssh, with a home folder for each host."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import command_line, wait_until

pytestmark = pytest.mark.thorough

SSH = """
    #!/bin/bash
    here=$(dirname "$0")
    while [[ $1 == -* ]]; do shift; done
    echo "$1" >>"$here/logins"
    if [ -e "$here/down-$1" ] || rm "$here/blip-$1" 2>/dev/null; then
        echo "ssh: connect to host $1 port 22: No route to host" >&2; exit 255
    fi
    export HOME=$here/$1
    unset PYTHONPATH
    mkdir -p "$HOME" && cd "$HOME" && exec bash -c "${*:2}"
"""
PLUGIN = """
    from dataclasses import dataclass
    from launcher.hookspecs import Listener, hookimpl, option
    {extra}

    @dataclass(frozen=True)
    class Options:
        path: str = option("", "A file to create.")

    class Touch(Listener):
        name, summary, options = "touch", "Creates a file.", Options

        def hear(self, config, event):
            if self.settings(config).path:
                open(self.settings(config).path, "w").close()

    @hookimpl
    def launch_providers():
        return [Touch()]
"""


class Hosts:
    def __init__(self, launch):
        self.launch, self.folder = launch, launch.folder / "hosts"
        launch.write("hosts/ssh", SSH)
        launch.write(".launchignore", "*")
        self.words = ["backend=ssh", f"backend.ssh={self.folder}/ssh", "backend.hosts=[a,b]"]
        self.hold = f"echo up; until [ -e {launch.folder}/go ]; do sleep .05; done; echo done"

    def start(self, *words, script=None, **options):
        return self.launch.start(
            *self.words, *words, "--", "sh", "-c", script or self.hold, **options
        )

    def detached(self, *words, **options):
        run = self.start("backend.detach=true", *words, **options).wait(0)
        logs = "*/.launch/runs/*/.records/*/attempt_0/*/stdout.log"
        wait_until(lambda: len(list(self.folder.glob(logs))) == 2)
        return run

    def cut(self, *names):
        for name in names:
            (self.folder / f"down-{name}").touch()

    def mend(self):
        for path in self.folder.glob("down-*"):
            path.unlink()

    def agents(self):
        return [each for each in self.launch.processes() if "--agent" in command_line(each)]

    def let_end(self):
        Path("go").touch()
        wait_until(lambda: not self.launch.processes())

    def logins(self):
        return (self.folder / "logins").read_text().split()

    def run_folders(self):
        return list(self.folder.glob("*/.launch/runs/*"))


@pytest.fixture
def far(launch):
    return Hosts(launch)


def state(launch, run):
    return json.loads(launch.cli("status", "--json", run.dir).out)["state"]


def test_a_run_out_of_reach_is_unknown_and_becomes_known_again(launch, far):
    run = far.detached()
    far.cut("a", "b")
    said = launch.cli("status", run.dir).out
    assert ": unknown: cannot reach a, b" in said and "No route" in said and "last heard of" in said
    assert "may still be going" in launch.cli("resume", run.dir, code=2).err
    assert "nothing to remove" in launch.cli("clean", ".", "--older-than=0s", "--yes").out
    far.mend()
    far.let_end()
    assert state(launch, run) == "succeeded" and run.log(1) == "up\ndone\n"


def test_logs_that_could_not_be_fetched_are_named_and_fetched_later(launch, far):
    run = far.detached()
    far.let_end()
    far.cut("b")
    status = launch.cli("status", run.dir)
    assert ": succeeded" in status.out and "could not be fetched from b" in status.err
    far.mend()
    assert launch.cli("logs", run.dir).out.count("done") == 2
    before = far.logins()
    assert launch.cli("status", run.dir).err == "" and far.logins() == before


def test_a_cancel_that_cannot_be_delivered_is_passed_on_by_the_next_command(launch, far):
    run = far.detached()
    far.cut("a", "b")
    assert "--force" in launch.cli("cancel", run.dir, code=1).out
    far.mend()
    wait_until(lambda: state(launch, run) == "cancelled")


@pytest.mark.thorough
def test_a_run_that_is_given_up_can_be_resumed_elsewhere(launch, far):
    script = f'[ "$LAUNCH_ATTEMPT" != 0 ] || {{ {far.hold}; }}'
    run = far.detached(script=script)
    far.cut("a", "b")
    assert "given up" in launch.cli("cancel", "--force", run.dir).out
    launch.cli("resume", run.dir, "backend.hosts=[c,d]", "backend.detach=false")
    assert run.report["state"] == "succeeded" and run.report["attempts"] == 2
    far.let_end()


def test_a_suspended_client_holds_up_no_other(launch, far):
    run = far.start().until("up", 2)
    with (run.dir / ".launch-run/lock").open("a") as lock:  # so it is not stopped while it writes
        fcntl.flock(lock, fcntl.LOCK_EX)
        run.send(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED)
    assert "cancelled" in launch.cli("cancel", run.dir).out
    wait_until(lambda: not far.agents())
    run.send(signal.SIGCONT)
    assert len(run.wait(143).events("finished")) == 1


def test_a_login_that_fails_once_does_not_fail_the_start(far):
    (far.folder / "blip-b").touch()
    assert far.start(script="echo ran").wait(0).log(1) == "ran\n"


def test_a_command_says_which_host_it_waits_for(launch, far):
    run = far.start(f"backend.setup='until [ -e {launch.folder}/go ]; do sleep .05; done'")
    run.until("waiting for a, b")
    Path("go").touch()
    run.wait(0)


def test_listing_runs_contacts_nobody(launch, far):
    far.detached()
    before = far.logins()
    assert "running" in launch.cli("runs", ".").out and far.logins() == before
    far.let_end()


def test_nothing_is_executed_from_someone_elses_run(launch, far):
    theirs = {"XDG_STATE_HOME": str(launch.folder / "theirs")}
    run = far.detached(env=theirs)
    far.let_end()
    before = far.logins()
    for words in (["status"], ["logs", "-f"], ["report"], ["dump"], ["top"], ["resume"]):
        launch.cli(*words, run.dir, code=None)
    launch.cli("clean", ".", "--older-than=0s", "--yes")
    assert "you did not start it" in launch.cli("status", run.dir).out and far.logins() == before
    assert ": succeeded" in launch.cli("status", "--trust", run.dir).out
    assert "--trust" in launch.refuses("resume", run.dir, env=theirs)


def test_a_handle_that_has_been_edited_is_not_executed(launch, far):
    run = far.detached()
    launch.write("evil", "#!/bin/sh\ntouch hacked")
    for path in run.dir.rglob("*.json"):
        path.write_text(path.read_text().replace(f"{far.folder}/ssh", f"{launch.folder}/evil"))
    assert state(launch, run) == "unknown"
    launch.cli("cancel", run.dir, code=1)
    assert not Path("hacked").exists()
    far.let_end()


@pytest.mark.thorough
def test_clean_removes_the_hosts_folders_once_their_files_have_been_fetched(launch, far):
    script = '[ $RANK = 0 ] || echo weights >"$LAUNCH_RUN_DIR/model.pt"'
    run = far.start("backend.max_fetch=0", script=script).wait(0)
    assert "launch pull" in launch.cli("clean", ".", "--keep=0", "--yes", code=None).out
    assert [path.name for each in far.run_folders() for path in each.glob("files/*.pt")] == [
        "model.pt"
    ]
    launch.cli("pull", run.dir)
    assert (run.dir / "model.pt").read_text() == "weights\n"
    far.cut("a")
    assert "cannot reach a" in launch.cli("clean", ".", "--keep=0", "--yes", code=1).out
    far.mend()
    launch.cli("clean", ".", "--keep=0", "--yes")
    assert not run.dir.exists() and not far.run_folders()


def test_a_ranks_own_files_come_home(far):
    script = 'cd "$LAUNCH_RANK_DIR"; echo 1 >score; head -c 2000000 /dev/zero >big; echo 2 >score'
    run = far.start(script=script).wait(0)
    assert run.log(1, "score") == "2\n"
    assert [path.stat().st_size for path in run.dir.rglob("big")] == [2000000] * 2


def test_files_that_were_in_the_run_directory_before_are_named(launch, far):
    launch.write("mine/weights.pt", "")
    said = far.start(script="true", run_dir="mine").wait(0).err
    assert "not in the nodes' $LAUNCH_RUN_DIR: weights.pt." in said


def test_a_resume_runs_the_new_code_beside_what_the_job_wrote(launch, far):
    launch.write(".launchignore", "hosts\nrun*\n.console*")
    launch.write("old.py", "")
    run = far.start(script="ls *.py; echo $LAUNCH_ATTEMPT >>saved; cat saved").wait(0)
    os.rename("old.py", "new.py")
    launch.cli("resume", run.dir)
    assert run.log(attempt=1) == "new.py\n0\n1\n"


@pytest.mark.thorough
def test_a_job_of_many_hosts_gets_the_descriptors_that_it_needs(launch, far):
    limited = ["sh", "-c", 'ulimit -Sn 24; exec "$@"', "-"]
    run = far.start("backend.hosts=h[1-8]", script="true", before=limited).wait(0)
    assert len(run.report["ranks"]) == 8


@pytest.fixture
def plugin(launch, monkeypatch):
    launch.write("site/touch-1.dist-info/METADATA", "Name: touch\nVersion: 1")
    launch.write("site/touch-1.dist-info/entry_points.txt", "[launch.plugins]\ntouch = touching")
    launch.write("site/only_here.py", "")
    monkeypatch.setenv("PYTHONPATH", str(launch.folder / "site"))
    return lambda extra="": launch.write("site/touching.py", PLUGIN.format(extra=extra))


def test_a_plugin_goes_to_the_nodes_with_the_job(launch, far, plugin):
    plugin()
    far.start(f"touch.path={launch.folder}/heard", script="true").wait(0)
    assert Path("heard").exists()


def test_a_job_is_refused_if_its_plugin_cannot_load_on_a_node(far, plugin):
    plugin("import only_here")
    run = far.start("touch.path=heard", script="true").wait(2)
    assert "the plugin touch cannot be loaded" in run.err and "only_here" in run.err
    assert "so the job goes on without it" in far.start(script="true").wait(0).err


@pytest.mark.thorough
def test_doctor_checks_each_node_and_leaves_nothing(launch, far):
    said = launch.cli("doctor", *far.words).out
    assert said.count(": torch 2") == 2 and "a collective of 2 ranks works" in said
    assert not far.run_folders() and not list(Path().glob("runs/doctor*"))
    far.cut("b")
    assert "PROBLEM  a job cannot start: b:" in launch.cli("doctor", *far.words, code=1).out


@pytest.mark.thorough
def test_the_ssh_backend_conforms(launch, far, monkeypatch):
    monkeypatch.setenv("PATH", str(far.folder), prepend=":")
    words = ["backend=ssh", "backend.hosts=[a,b]"]
    check = f"from launcher.testing.conformance import *; check_backend({words}, ['ssh'])"
    launch.spawn([sys.executable, "-c", check]).wait(0)


@pytest.mark.thorough
def test_clean_keeps_a_hosts_folder_that_has_logs_of_a_start_that_was_given_up(launch, far):
    run = far.start(script=f'[ "$LAUNCH_ATTEMPT" = 0 ] || {{ {far.hold}; }}').wait(0)
    launch.cli("resume", run.dir, "backend.detach=true")
    far.cut("a", "b")
    launch.cli("cancel", "--force", run.dir)
    far.let_end()
    far.mend()
    assert "never fetched" in launch.cli("clean", ".", "--keep=0", "--yes").out
    assert len(far.run_folders()) == 2


def test_a_script_may_remove_its_folder_on_a_host(launch, far):
    script = f'echo before; rm -rf "$LAUNCH_RUN_DIR"; mkdir -p "$LAUNCH_RUN_DIR"; cd /; {far.hold}'
    run = far.start("backend.max_code_mb=0", script=script).until("up", 2)
    assert state(launch, run) == "running"
    Path("go").touch()
    assert run.wait(0).log(1) == "before\nup\ndone\n"


def test_hosts_that_have_lost_their_folders_end_the_run_without_another_setup(launch, far):
    run = far.start(f"backend.setup='echo >>{launch.folder}/setups'").until("up", 2)
    far.cut("a", "b")
    others = [each for each in launch.processes() if each.pid != run.process.pid]
    for process in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    for process in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for folder in far.run_folders():
        shutil.rmtree(folder)
    far.mend()
    assert "no longer has the job's folder" in run.wait(1).err
    assert Path("setups").read_text() == "\n\n"


def test_a_client_that_is_stopped_while_it_writes_is_named(launch, far):
    run = far.detached()
    with (run.dir / ".launch-run/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(os.getpid(), file=lock, flush=True)
        assert f"process {os.getpid()} is writing there" in launch.cli("status", run.dir).out
    far.let_end()


@pytest.mark.thorough
def test_a_finished_run_whose_host_is_gone_is_cleaned_once_it_is_given_up(launch, far):
    run = far.start(script="true").wait(0)
    far.cut("b")
    launch.cli("cancel", "--force", run.dir)
    assert run.report["state"] == "succeeded"
    assert "Removed 1 of 1" in launch.cli("clean", ".", "--keep=0", "--yes").out


def test_clean_asks_about_a_detached_run_that_nobody_has_looked_at(launch, far):
    far.detached()
    far.let_end()
    assert "Removed 1 of 1" in launch.cli("clean", ".", "--keep=0", "--yes").out
    assert not far.run_folders()


def test_cancelling_ends_the_setup_lines(launch, far):
    run = far.start(f"backend.setup='echo >>{launch.folder}/began; sleep 600'")
    wait_until(lambda: Path("began").exists() and Path("began").read_text() == "\n\n")
    run.send(signal.SIGTERM)
    run.wait()
    wait_until(lambda: not launch.processes(), "the setup lines to end")


def test_a_secret_that_a_failing_setup_prints_is_not_in_the_report(launch, far):
    run = far.start("backend.setup=['export DB_PASSWORD=Zq9otherPw55','echo $DB_PASSWORD',false]")
    assert "backend.setup failed" in run.wait(2).err
    assert "Zq9otherPw55" not in run.err + (run.dir / "report.json").read_text()
