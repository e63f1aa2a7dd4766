import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import wait_until

SAVES = """
import os, signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
subprocess.Popen(["setsid", "-f", "sleep", "600"]).wait()
def save(number, frame):
    time.sleep(0.3)
    print("saved on", signal.Signals(number).name, "with worker", worker.poll())
    sys.exit(0)
for name in ("TERM", "INT", "HUP", "QUIT"):
    if signal.getsignal(getattr(signal, "SIG" + name)) != signal.SIG_IGN:
        signal.signal(getattr(signal, "SIG" + name), save)
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
print("ready")
time.sleep(600)
"""
DEAF = "import signal, time\nfor n in (2, 15): signal.signal(n, lambda *_: print('ignored'))\nprint('ready')\ntime.sleep(600)"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_ranks_get_the_signal_first_and_time_to_save(launch, name):
    run = launch.start("--", launch.write("t.py", SAVES), ranks=2).until("ready", 2)
    run.send(signal.Signals[name])
    run.wait(128 + signal.Signals[name])
    assert not launch.processes() and run.report["state"] == "cancelled"
    assert run.out.count(f"saved on {name} with worker None") == 2


def test_python_behind_a_shell_script_gets_to_save(launch):
    launch.write("t.py", SAVES)
    launch.write("go.sh", f"#!/bin/bash\n{sys.executable} t.py\necho after")
    run = launch.start("--", "./go.sh", ranks=2).until("ready", 2)
    run.send(signal.SIGTERM)
    assert run.wait(143).out.count("saved on SIGTERM with worker None") == 2


def test_a_deaf_rank_is_killed_after_the_grace(launch):
    run = launch.start("timeouts.shutdown=0.5", "--", launch.write("t.py", DEAF)).until("ready")
    run.send(signal.SIGTERM)
    assert run.wait(143).report["ranks"][0]["signal"] == "SIGKILL"


def test_a_second_ctrl_c_kills_at_once(launch):
    run = launch.start("timeouts.shutdown=1h", "--", launch.write("t.py", DEAF)).until("ready")
    run.send(signal.SIGINT)
    run.until("ignored").send(signal.SIGINT)
    assert run.wait(130).report["ranks"][0]["signal"] == "SIGKILL"


def test_usr1_and_hup_under_nohup_end_nothing(launch):
    run = launch.start("--", launch.write("t.py", SAVES), ranks=2, before=["nohup"]).until(
        "ready", 2
    )
    run.send(signal.SIGHUP)
    os.kill(run.pids()[1], signal.SIGHUP)
    run.send(signal.SIGUSR1)
    run.until("got USR1").until("no handler").send(signal.SIGTERM)
    assert run.wait(143).out.count("saved on SIGTERM") == 2


def test_the_job_timeout(launch):
    run = launch("timeouts.job=1s", "--", "sleep", "600", code=124)
    assert run.cause["kind"] == "timeout" and run.report["ranks"][0]["signal"] == "SIGTERM"


@pytest.mark.parametrize("victim", ["launch", "agent"])
def test_nothing_survives_a_kill_9(launch, victim):
    run = launch.start("--", launch.write("t.py", SAVES), ranks=2).until("ready", 2)
    (run.process if victim == "launch" else run.agent()).kill()
    wait_until(lambda: not launch.processes())
    assert run.cause["ranks"] == [] and "killed" in run.cause["summary"]


def test_when_both_are_killed_the_ranks_die_and_status_says_so(launch):
    run = launch.start("--", launch.write("t.py", DEAF), ranks=2).until("ready", 2)
    agent = run.agent()
    agent.suspend()
    run.process.kill()
    agent.kill()
    wait_until(lambda: not launch.processes())
    assert "launcher died" in launch.cli("status", run.dir).out


def test_so_do_their_foreground_children(launch):
    run = launch.start("--", "sh", "-c", "trap '' HUP; sh -c 'echo ready; sleep 600; :'; :")
    agent = run.until("ready").agent()
    agent.suspend()
    run.process.kill()
    agent.kill()
    wait_until(lambda: not launch.processes())


@pytest.mark.skipif(os.geteuid() != 0, reason="a PID namespace needs root")
def test_as_pid_1_orphans_are_reaped(launch):
    script = "echo ready; until [ -e go ]; do sleep .05; done"
    run = launch.start("--", "sh", "-c", script, before=["unshare", "-pf", "--mount-proc"])
    (first,) = psutil.Process(run.until("ready").process.pid).children()
    subprocess.run(["nsenter", "-t", str(first.pid), "-p", "sh", "-c", "true & true &"], check=True)
    wait_until(lambda: len(first.children()) == 1)
    Path("go").touch()
    run.wait(0)


def test_a_process_that_kill_cannot_end_holds_up_no_restart(launch):
    """One that is frozen by its cgroup stands for one that is stuck in a driver."""
    cgroup = Path("/sys/fs/cgroup/freezer", launch.mark)
    try:
        cgroup.mkdir()
    except OSError:
        pytest.skip("needs root, and the freezer of cgroup v1")
    script = "echo attempt $LAUNCH_ATTEMPT; until [ -e go$LAUNCH_ATTEMPT$RANK ]; do sleep .05; done; exit $((1 - LAUNCH_ATTEMPT))"
    try:
        run = launch.start(
            "restart.max=1", "timeouts.shutdown=0.2", "--", "sh", "-c", script, ranks=2
        )
        stuck = psutil.Process(run.until("attempt 0", 2).pids()[1])
        (cgroup / "cgroup.procs").write_text(str(stuck.pid))
        (cgroup / "freezer.state").write_text("FROZEN")
        Path("go00").touch()
        run.until("is stuck in the kernel after KILL").until("attempt 1", 2)
    finally:
        (cgroup / "freezer.state").write_text("THAWED")
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()
    wait_until(lambda: not stuck.is_running())
    Path("go10").touch(), Path("go11").touch()
    assert run.wait(0).report["attempts"] == 2


def test_strays_are_removed_after_a_success_too(launch):
    script = (
        "exec > >(tee copy); setsid -f sleep 600; echo done; until [ -s copy ]; do sleep .01; done"
    )
    run = launch("timeouts.shutdown=1", "--", "bash", "-c", script)
    assert not launch.processes() and run.log() == "done\n"
    assert "timeouts.shutdown (1 s) cut short" in run.report["notes"][0]


def test_an_upload_that_a_finished_rank_left_running_is_waited_for(launch):
    script = "(until [ -e go ]; do sleep .05; done; echo uploaded) &"
    run = launch.start("timeouts.shutdown=1h", "--", "sh", "-c", script)
    run.until("waiting up to timeouts.shutdown (3600 s)")
    Path("go").touch()
    assert run.wait(0).log() == "uploaded\n"


def test_ctrl_c_does_not_wait_for_it(launch):
    run = launch.start("timeouts.shutdown=1h", "--", "sh", "-c", "sleep 600 &")
    run.until("waiting up to").send(signal.SIGINT)
    assert run.wait().report["ranks"][0]["exit_code"] == 0 and not launch.processes()


RAISES_THEN_SAVES = """
import atexit, os, time
@atexit.register
def save():
    while not os.path.exists("go"): time.sleep(0.01)
    print("saved")
raise ValueError("no")
"""


def test_a_rank_that_raised_gets_the_grace_for_its_exit_handlers(launch):
    launch.write("t.py", RAISES_THEN_SAVES)
    cut_short = launch("timeouts.shutdown=1", "--", "t.py", code=1)
    assert cut_short.blame == ("exception", [0]) and "cut short" in cut_short.err
    run = launch.start("timeouts.shutdown=1h", "--", "t.py").until("exit handlers of rank 0")
    Path("go").touch()
    assert run.wait(1).log() == "saved\n" and run.blame == ("exception", [0])


def test_one_failure_ends_the_others_with_its_exit_code(launch):
    run = launch(
        "--",
        "sh",
        "-c",
        '[ $RANK = 1 ] && { echo "disk on fire" >&2; exit 7; }; sleep 600',
        ranks=3,
        code=7,
    )
    assert run.blame == ("exit", [1]) and "disk on fire" in run.err.split("launch: failed")[1]
    assert [rank["exit_code"] for rank in run.report["ranks"]] == [-15, 7, -15]


def test_a_program_that_cannot_start(launch):
    run = launch("--", f"./{launch.write('bad', '#!/no/interpreter')}", code=1)
    assert run.blame == ("start_failed", [0])


def test_too_few_descriptors_are_explained(launch):
    run = launch("--", "true", ranks=100, before=["prlimit", "--nofile=256:256"], code=2)
    assert "100 ranks need 1064 open files, and the hard limit is 256" in run.err
    launch("--", "true", ranks=19, before=["prlimit", "--nofile=256:256"])


def test_a_module_that_is_not_there_fails_to_start(launch):
    run = launch("--", "-m", "nope", code=1)
    assert run.cause["summary"] == "rank 0 could not be started: No module named nope"
    assert run.blame == ("start_failed", [0]) and "runpy" not in run.err


def test_a_loopback_that_is_down_is_named(launch, network):
    network.ip("h1", "link set lo down")
    assert "ip link set lo up" in launch("--", "true", before=network.on(1)).err
    assert (
        "ip link set lo up" in launch.spawn([*network.on(1), launch.command, "doctor"]).wait(1).out
    )


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_the_limit_on_processes_is_explained(launch, limit):
    # Root is not bound by it, so: a user with no other processes, who may still use our files.
    user = [
        "setpriv",
        f"--reuid={random.randrange(50_000, 60_000)}",
        "--securebits=+no_setuid_fixup",
    ]
    user += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override", "prlimit"]
    probes = [[*user, "--nproc=1", "sh", "-c", script] for script in ("true", "true & wait")]
    if [subprocess.run(probe, capture_output=True).returncode == 0 for probe in probes] != [
        True,
        False,
    ]:
        pytest.skip("needs root, and a kernel that enforces the limit")
    run = launch("--", "sleep", "600", ranks=4, before=[*user, f"--nproc={limit}"], code=None)
    assert run.code != 0 and "Traceback" not in run.err
    assert "Raise `ulimit -u`" in " ".join(run.err.split())


@pytest.mark.slow
def test_twenty_jobs_at_once_do_not_collide(launch):
    runs = [
        launch.spawn([launch.command, "+recipe=hello", "topology.processes_per_node=2"])
        for _ in range(20)
    ]
    assert all(run.wait(0).out.count("we count 3") == 2 for run in runs)
    assert len(list(Path("runs").glob("hello-*"))) == 20


def test_one_node_listens_on_loopback_only(launch):
    run = launch.start("--", "sleep", "600")
    run.pids()
    assert [c.laddr.ip for c in run.agent().net_connections() if c.status == "LISTEN"] == [
        "127.0.0.1"
    ]
    assert not [m.path for m in run.agent().memory_maps() if "torch" in m.path or "yaml" in m.path]
    run.send(signal.SIGTERM)


CHAOS = """
import os, time
rank, attempt = os.environ["RANK"], os.environ["LAUNCH_ATTEMPT"]
with open(f"{os.environ['LAUNCH_RUN_DIR']}/written-{attempt}-{rank}", "wb", buffering=0) as written:
    for n in range(60):
        os.write(1, b"%d\\n" % n)
        written.write(b"%d\\n" % n)
        time.sleep(0.005)
if (rank, attempt) == ("1", "0"):
    os._exit(3)
while not os.path.exists("go"):
    time.sleep(0.01)
"""


@pytest.mark.parametrize(("number", "state"), [("TERM", "cancelled"), ("INT", "succeeded")])
def test_a_rank_that_exits_with_0_on_everyones_term_has_not_succeeded(launch, number, state):
    """A scheduler's TERM may come to the agent last. Ctrl-C never comes to a rank by itself."""
    script = "trap 'exit 0' TERM; sleep 600 & echo up; wait"
    run = launch.start("timeouts.hang=1h", "--", "sh", "-c", script, ranks=1).until("up")
    agent = run.agent()
    os.kill(run.pids()[0], signal.SIGTERM)
    # TERM counts for 3 s after a rank's exit. This is said as soon as the attempt has succeeded.
    run.until("no Python with our start-up hook ran there")
    agent.send_signal(signal.Signals[f"SIG{number}"])
    assert run.wait().report["state"] == state


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 25))))
def test_chaos(launch, seed):
    """Signals at random moments, across start-up, a restart and shutdown."""
    dice = random.Random(seed)
    run = launch.start(
        "restart.max=1", "timeouts.shutdown=2", "--", launch.write("t.py", CHAOS), ranks=3
    )
    wait_until((run.dir / "run.json").exists)
    hit, agent = set(), run.agent()
    Path("go").touch()
    target = dice.choice(["launch", "agent", "below", "below", "below"])
    for _ in range(dice.randint(1, 2)):
        time.sleep(dice.uniform(0, 0.7))  # the random moment, not a wait
        try:
            below = agent.children()  # the ranks and the template
            victim = {"launch": psutil.Process(run.process.pid), "agent": agent}.get(
                target
            ) or dice.choice(below)
            victim.send_signal(
                dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
            )
            hit.add(victim.pid)
        except (psutil.Error, IndexError):
            pass
    run.wait()
    wait_until(lambda: not launch.processes(), "every process to end")
    assert "Traceback" not in "".join(
        line for line in run.err.splitlines() if line.startswith("Trace")
    )
    for written in run.dir.glob("written-*"):
        _, attempt, rank = written.name.split("-")
        assert run.log(rank, attempt=attempt).startswith(written.read_text())
    if not (run.dir / "report.json").exists():
        assert "launcher died" in launch.cli("status", run.dir).out
    elif run.cause:
        pids = {rank["rank"]: rank["pid"] for rank in run.report["ranks"]}
        planted = run.report["attempts"] == 1
        assert all(pids[rank] in hit or (planted and rank == 1) for rank in run.cause["ranks"]), (
            run.cause
        )


def test_ctrl_z_suspends_the_ranks_too(launch):
    # Not dash: while its vforked child is stopped, it shows as "disk-sleep", and never "stopped".
    run = launch.start(
        "--", "bash", "-c", "until [ -e go ]; do sleep .05; done", stdin=subprocess.DEVNULL
    )
    rank = psutil.Process(run.pids()[0])
    run.send(signal.SIGTSTP)
    wait_until(lambda: {rank.status(), psutil.Process(run.process.pid).status()} == {"stopped"})
    Path("go").touch()
    run.send(signal.SIGCONT)
    assert run.wait(0).report["state"] == "succeeded"
