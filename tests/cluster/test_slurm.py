"""On a real Slurm: a controller and three nodes, each in its own namespaces."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import LAUNCH, ROOT, SUPPORT, line_of, wait_until
from reruns import check_a_rerun
from roles import check_across_nodes

from launcher.plugins.slurm import Slurm

TOOL = SUPPORT / "slurm-cluster"
FAULTS = SUPPORT / "faults.py"
TWO = ["backend=slurm", "topology.nodes=2"]
HOLD = ["--", "sh", "-c", "echo up $RANK; until [ -e go ]; do sleep .05; done"]
SAVES = """
import os, signal, sys, time
def save(number, frame):
    open(os.environ["LAUNCH_RUN_DIR"] + "/saved", "a").write(signal.Signals(number).name + " ")
    os._exit(0)
for number in (signal.SIGTERM, signal.SIGUSR2): signal.signal(number, save)
print("attempt", os.environ["LAUNCH_ATTEMPT"], "resumes", os.path.exists(os.environ["LAUNCH_RUN_DIR"] + "/saved"))
while not os.path.exists("go"): time.sleep(0.05)
"""
pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]


@contextlib.contextmanager
def started(nodes, **env):
    if os.geteuid() != 0 or not shutil.which("slurmctld", path="/usr/sbin"):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # sockets need a short path
    subprocess.run([TOOL, "up", folder, str(nodes)], check=True, stdout=subprocess.DEVNULL, env=env)
    try:
        yield folder
    finally:
        subprocess.run([TOOL, "down", folder], check=True)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def cluster_dir():
    with started(3) as folder:
        yield folder


@pytest.fixture
def cluster(cluster_dir, monkeypatch, launch):
    monkeypatch.setenv("SLURM_CONF", f"{cluster_dir}/etc/slurm.conf")
    monkeypatch.setenv("PATH", f"{cluster_dir}/bin:{os.environ['PATH']}")
    yield cluster_dir
    slurm("scancel", "--user=root")
    wait_until(lambda: not slurm("squeue", "-h"), "the queue to empty")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def job_id(run):
    return run.until("Slurm job").err.split("Slurm job ")[1].split()[0]


def test_ddp_and_jax_across_nodes(launch):
    run = launch("+recipe=slurm_cpu", "job.args.steps=40")
    assert "[rank 0] step  40" in run.out and [r["host"] for r in run.report["ranks"]][1:3] == [
        "node1",
        "node2",
    ]
    assert (run.dir / "job.sbatch").read_text().count("#SBATCH --nodes=2") == 1
    assert not list(run.dir.rglob("job.json"))
    assert "process 1 has 2 of 4 devices" in launch("+recipe=jax_cpu", *TWO, ranks=1).out


@pytest.mark.parametrize(("fault", "kind"), [("raises", "exception"), ("spins", "hang")])
def test_a_fault_on_the_second_node(launch, fault, kind):
    limit = ["timeouts.hang=4"] if kind == "hang" else []
    run = launch("backend=slurm", "topology.nodes=3", *limit, "--", FAULTS, fault, code=1)
    assert run.blame == (kind, [1]) and run.cause["hosts"] == ["node2"]
    assert run.cause["location"]["line"] == line_of(FAULTS, f"# {fault}")


def test_a_typo_is_mended_in_the_same_allocation(launch):
    check_a_rerun(launch, ["backend=slurm", "topology.nodes=2"])


def test_roles_divide_one_allocation(launch):
    check_across_nodes(launch, ["backend=slurm"])
    run = launch("job.yaml", "backend=slurm", "roles.server.backend.setup=[false]", code=2)
    assert "in the role server, backend.setup failed with exit code 1" in run.cause["summary"]


def test_text_stays_text_and_the_plan_is_the_script(launch):
    odd = "a b'c\"$(touch hacked)%j\\#"
    words = [
        "backend=slurm",
        "backend.setup=['export FROM=setup']",
        "backend.wrapper=env WRAPPED=yes",
        "backend.srun.label=true",
    ]
    command = ["--", "sh", "-c", 'printf "%s|" "$SLURM_JOB_NAME" $FROM $WRAPPED "$0"', f"{odd}\n$x"]
    for name in (odd, f"{odd}\nnext"):
        launch.write("job.yaml", f"job: {{name: {json.dumps(name)}}}")
        planned = launch.plan(f"run.dir={name}", "job.yaml", *words, *command)["request"]
        run = launch("job.yaml", *words, *command, run_dir=name)
        assert (
            run.log() == f"{name}|setup|yes|{odd}\n$x|"
            and (run.dir / "job.sbatch").read_text() == planned
        )
    assert not list(Path().rglob("hacked"))


def test_resources_follow_from_the_config(launch):
    launch.write("config/launch/defaults.yaml", "backend: {partition: high, account: lab}")
    words = [
        "+recipe=slurm_2node_8gpu",
        "topology.processes_per_node=2",
        "backend.memory=1G",
        "backend.sbatch.comment=x y",
    ]
    script = launch.plan(*words)["request"]
    for line in (
        "gres=gpu:2",
        "cpus-per-task=8",
        "partition=high",
        "account=lab",
        "time=60",
        "mem=1G",
        'comment="x y"',
    ):
        assert f"#SBATCH --{line}\n" in script
    assert "2 GPUs are needed" in launch(*words, code=2).err  # Slurm's GPUs here are not real


def test_a_rejection_and_an_unseen_run_directory_are_explained(launch):
    assert "nvalid partition" in launch.refuses(
        "backend=slurm", "backend.partition=nope", "--", "true"
    )
    private = f"/dev/shm/{launch.mark}"
    run = launch.spawn(
        ["on-host", "login", LAUNCH, "backend=slurm", f"run.root={private}", "--", "true"]
    ).wait(1)
    assert "cannot see" in run.err and "run.root" in run.err
    assert (
        "command not found"
        in launch("backend=slurm", "backend.setup=modul load", "--", "true", code=1).err
    )


def test_pending_then_ctrl_c(launch):
    run = launch.start(*TWO, "backend.sbatch.begin=now+1hour", "--", "true").until(
        "pending: BeginTime"
    )
    run.send(signal.SIGINT)
    assert run.wait(130).report["state"] == "cancelled"
    running = launch.start(*TWO, *HOLD).until("up", 2)
    running.send(signal.SIGINT)
    assert running.wait(130).report["ranks"][1]["signal"] == "SIGINT"


def test_a_detached_job_keeps_its_config_and_can_be_managed(launch):
    for command in (
        "init -q",
        "add .",
        "-c user.name=t -c user.email=t@t commit -qm x --allow-empty",
    ):
        launch.write("t.py", "import time\nprint('old code')\ntime.sleep(600)")
        subprocess.run(["git", *command.split()], check=True)
    words = [*TWO, "backend.detach=true", "backend.sbatch.hold=true", "--", "t.py"]
    live, copy = launch(*words), launch("job.snapshot=true", *words)
    assert live.out == f"{live.dir.name}\n" and "pending" in launch.cli("status", live.dir).out
    secret = json.loads(next(live.dir.rglob("job.json")).read_text())["secret"]
    assert (
        next(live.dir.rglob("job.json")).stat().st_mode & 0o077 == 0
        and secret not in (live.dir / "job.sbatch").read_text()
    )
    launch.write("t.py", "import time\nprint('new code')\ntime.sleep(600)")
    slurm("scontrol", "release", f"{job_id(live)},{job_id(copy)}")
    follower = launch.spawn([LAUNCH, "logs", "--follow", live.dir]).until("new code", 2)
    wait_until(lambda: copy.log(1) == "old code\n")
    assert (
        "the code has changed" in follower.err
        and "time.sleep(600)" in launch.cli("dump", live.dir).out
    )
    assert "cancelled" in launch.cli("cancel", live.dir).out and follower.wait(0)
    slurm("scancel", job_id(copy))
    wait_until(lambda: not launch.processes(), "scancel to leave no process")
    assert "launch: cancelled" in launch.cli("report", copy.dir, env={"PATH": "/nowhere"}).out


def test_a_dropped_terminal_and_a_controller_restart_leave_the_job_alone(launch, cluster):
    dropped = launch.start(*TWO, *HOLD).until("up", 2)
    dropped.send(signal.SIGHUP)
    dropped.wait(129)
    run = launch.start(*TWO, *HOLD).until("up", 2)
    pid_file = cluster / "pid/slurmctld"
    old = psutil.Process(int(pid_file.read_text().split()[0]))
    old.terminate()
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: old.status() == "zombie")
    new = subprocess.Popen(
        ["on-host", "login", "/usr/sbin/slurmctld", "-D"],
        env={"PATH": os.environ["PATH"]},
        stderr=subprocess.DEVNULL,
    )
    pid_file.write_text(f"{new.pid} {Path(f'/proc/{new.pid}/stat').read_text().split()[21]}\n")
    Path("go").touch()
    run.wait(0)
    wait_until(lambda: "succeeded" in launch.cli("status", dropped.dir).out)


def test_preemption_resumes_from_the_checkpoint(launch):
    run = launch.start(
        "backend=slurm",
        "topology.nodes=3",
        "backend.exclusive=true",
        "--",
        launch.write("t.py", SAVES),
    ).until("attempt 0 resumes", 3)
    slurm("sbatch", "-p", "high", "--wrap=true", "--output=/dev/null")
    run.until("attempt 1 resumes True", 3)
    Path("go").touch()
    assert (
        run.wait(0).report["attempts"] == 2
        and run.events("attempt_ended")[0]["cause"]["kind"] == "preempted"
    )


def test_near_the_time_limit_it_requeues_a_bounded_number_of_times(launch):
    run = launch.start(
        *TWO,
        "backend.time=1h",
        "backend.signal=USR2",
        "backend.max_requeues=1",
        "--",
        launch.write("t.py", SAVES),
    )
    for attempt in (0, 1):
        run.until(f"attempt {attempt} resumes", 2)
        slurm(
            "scontrol", "update", f"JobId={job_id(run)}", "TimeLimit=2"
        ) if attempt == 0 else slurm("scancel", "--batch", "--signal=USR1", job_id(run))
        if attempt == 0:
            run.until("is requeued")
            slurm("scontrol", "update", f"JobId={job_id(run)}", "TimeLimit=60")
    assert run.wait(124).cause["kind"] == "timeout" and "after 1 requeues" in run.cause["summary"]
    assert (run.dir / "saved").read_text().split() == ["SIGUSR2"] * 4


def test_a_killed_node(launch):
    run = launch.start(*TWO, "restart.max=1", *HOLD).until("up", 2)
    agent = psutil.Process(wait_until(lambda: run.pids().get(1))).parent()
    guard = agent.parent()
    guard.suspend()  # so that neither gets to act on the other's death
    agent.kill()
    guard.kill()
    assert run.wait(1).blame == ("node_lost", [1]) and run.cause["hosts"] == ["node2"]


def test_inside_an_allocation(launch):
    show = ["--", "sh", "-c", "echo $SLURM_JOB_ID $(hostname) ${SLURM_LEAK:-clean}"]
    script = "\n".join(
        shlex.join([LAUNCH, "backend=slurm", *words, *show])
        for words in (["run.dir=same", "topology.nodes=2"], ["run.dir=new", "backend.new_job=true"])
    )
    out = (
        launch.spawn(["salloc", "-N2", "-n4", "sh", "-ec", f"export SLURM_LEAK=leaked\n{script}"])
        .wait(0)
        .out
    )
    lines = [line.split()[2:] for line in out.splitlines()]
    job = int(lines[0][0])
    assert sorted(lines[:2]) == [[str(job), "node1", "leaked"], [str(job), "node2", "leaked"]]
    assert lines[2][::2] == [str(job + 1), "clean"]


def test_under_the_users_own_srun(launch):
    run = launch.spawn(
        ["srun", "-N3", LAUNCH, "+recipe=hello", "topology.processes_per_node=2"]
    ).wait(0)
    assert (
        run.out.count("of 6; together we count 21") == 6 and len(list(Path("runs").iterdir())) == 1
    )
    assert (
        "--ntasks-per-node=1"
        in launch.spawn(["srun", "-N1", "-n2", LAUNCH, "--", "true"]).wait(2).err
    )


def test_a_sweep_is_queued_at_once_and_capped(launch):
    script = "mkdir busy && sleep 0.5 && rmdir busy && exit $CODE"
    run = launch.cli(
        "--multirun",
        "backend=slurm",
        "backend.max_parallel=1",
        "job.env.CODE=0,5,00",
        "--",
        "sh",
        "-c",
        script,
        code=5,
    )
    assert len(set(re.findall(r"Slurm job (\d+)_\d", run.err))) == 1
    assert [line.split()[:3] for line in run.out.splitlines()[1:]] == [
        ["job.env.CODE=0", "succeeded", "0"], ["job.env.CODE=5", "failed", "5"], ["job.env.CODE=00", "succeeded", "0"],
    ]  # fmt: skip


def in_front_of(launch, monkeypatch, program, lines):
    """Runs these shell lines, and then the real program."""
    real = shutil.which(program)
    launch.write(f"front/{program}", f'#!/bin/bash\nreal={real}\n{lines}\nexec $real "$@"\n')
    monkeypatch.setenv("PATH", str(launch.folder / "front"), prepend=":")


HELD = ["backend=slurm", "backend.detach=true", "backend.sbatch.hold=true"]


def handle_of(run_dir):
    return json.loads((run_dir / "run.json").read_text())["handle"]


def test_a_job_that_was_given_to_another_cluster_is_unknown_here(launch):
    run = launch(*HELD, "--", "true")
    ours = handle_of(run.dir)
    theirs = ours | {"scripts": {"/elsewhere/job.sh": ""}}
    theirs["clusters"] = [ours["clusters"][0] | {"name": "far"}]
    for job_id in (ours["job_id"], "99999"):
        job = Slurm().attach(theirs | {"job_id": job_id})
        job.cancel()
        assert job.poll(False).state == "unknown"
        assert "asks the cluster test (controller login)" in job.poll(False).reason
    assert Slurm().attach(ours).poll(False).state == "pending"
    assert (
        Slurm().attach(theirs | {"job_id": "99999", "clusters": ours["clusters"]}).poll(False).state
        == "ended"
    )


def test_an_element_of_an_array_is_found_and_cancelled_without_its_id(launch):
    sweep = launch.cli("--multirun", *HELD, "job.env.N=1,2,3", "--", "true")
    stored = handle_of(Path(sweep.out.split()[1]))
    job = Slurm().attach(stored | {"job_id": ""})
    assert job.poll(False).state == "pending" and job.label == f"Slurm job {stored['job_id']}"
    job.cancel()
    wait_until(lambda: job.poll(True).state == "ended")
    assert len(slurm("squeue", "-h", "--array").splitlines()) == 2


def test_an_sbatch_whose_answer_is_lost_gives_one_job(launch, monkeypatch):
    lost = """
        $real "$@" >>queued
        echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1"""
    in_front_of(launch, monkeypatch, "sbatch", lost)
    run = launch("backend=slurm", "--", "true")
    assert Path("queued").read_text().split() == [job_id(run)]


def test_the_users_own_script_and_log_are_left_alone(launch):
    for name in ("job.sbatch", "slurm.log"):
        launch.write(f"mine/{name}", "mine")
    run = launch("backend=slurm", "backend.setup=modul load", "--", "true", run_dir="mine", code=1)
    assert "command not found" in run.cause["summary"]
    assert {(run.dir / name).read_text() for name in ("job.sbatch", "slurm.log")} == {"mine"}


def test_a_preempted_job_goes_on_although_scontrol_is_stuck_on_its_nodes(launch, monkeypatch):
    in_front_of(launch, monkeypatch, "scontrol", "[[ $SLURM_JOB_ID ]] && exec sleep 600")
    words = ["backend=slurm", "topology.nodes=3", "backend.exclusive=true"]
    run = launch.start(*words, "--", launch.write("t.py", SAVES)).until("attempt 0 resumes", 3)
    slurm("sbatch", "-p", "high", "--wrap=true", "--output=/dev/null")
    run.until("attempt 1 resumes True", 3)
    # The log still has the preemption's words, which must not be taken for this stop's.
    launch.write("front/scontrol", '#!/bin/sh\nexec /usr/bin/scontrol "$@"')
    slurm("scancel", job_id(run))
    run.wait(143)
    kinds = [event["cause"]["kind"] for event in run.events("attempt_ended")]
    assert kinds == ["preempted", "cancelled"]


def test_an_allocation_that_is_known_only_by_its_id_is_used_whole(launch):
    """That is all that pam_slurm_adopt sets after ssh to one of its nodes."""
    held = slurm("sbatch", "--parsable", "-N2", "--output=/dev/null", "--wrap=sleep 600")
    wait_until(lambda: slurm("squeue", "-h", "-j", held, "-o", "%T") == "RUNNING")
    run = launch(*TWO, "--", "printenv", "SLURM_JOB_ID", env={"SLURM_JOB_ID": held})
    assert run.log(1) == f"{held}\n"


def test_a_sweep_waits_out_a_submit_limit(launch, monkeypatch):
    """A limit needs Slurm's database, which this cluster lacks. Elements count one by one."""
    limit = """
        if [[ $* == *--array* ]] || (( $(squeue -hr | wc -l) >= 2 )); then
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
        fi"""
    in_front_of(launch, monkeypatch, "sbatch", limit)
    script = "mkdir busy && until [ -e go ]; do sleep .05; done && rmdir busy"
    words = ["--multirun", "backend=slurm", "backend.max_parallel=1", "job.env.N=1,2,3"]
    run = launch.spawn([LAUNCH, *words, "--", "sh", "-c", script]).until("waits for room")
    Path("go").touch()
    assert run.wait(0).out.count("succeeded") == 3


def test_one_element_of_an_array_is_requeued_and_another_cancelled(launch):
    words = ["backend=slurm", "backend.max_parallel=2", "backend.detach=true", "job.env.N=1,2,3,4"]
    assert "--array=0-3%2" in launch.cli("plan", "--multirun", *words, "--", "true").out
    sweep = launch.cli("--multirun", *words, "--", launch.write("t.py", SAVES))
    runs, array = [Path(line) for line in sweep.out.split()], job_id(sweep).partition("_")[0]
    for run in runs[2:]:
        assert "cancelled" in launch.cli("cancel", run).out
    logs = [run / "attempt_0/0/stdout.log" for run in runs[:2]]
    wait_until(lambda: all(log.exists() and log.read_text() for log in logs))
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_1")
    wait_until(lambda: (runs[1] / "attempt_1").exists())
    Path("go").touch()
    wait_until(lambda: all("succeeded" in launch.cli("status", run).out for run in runs[:2]))
    assert not (runs[0] / "attempt_1").exists()


def test_variables_neither_beat_the_config_nor_hide_the_job(launch):
    env = {"SBATCH_PARTITION": "low", "SQUEUE_PARTITION": "low", "SCANCEL_PARTITION": "low"}
    words = ["backend=slurm", "backend.partition=high"]
    assert launch(*words, "--", "printenv", "SLURM_JOB_PARTITION", env=env).log() == "high\n"
    held = launch.start(*words, "backend.sbatch.hold=true", "--", "true", env=env).until("JobHeld")
    held.send(signal.SIGINT)
    assert held.wait(130) and not slurm("squeue", "-h", "--states=pending")
    assert "--multirun" in launch.refuses(*words, "backend.sbatch.array=0-3", "--", "true")


def test_a_job_on_another_cluster_is_followed_there(launch, monkeypatch):
    """--clusters needs Slurm's database too. Without it, these commands see no job."""
    in_front_of(launch, monkeypatch, "sbatch", 'echo "$($real "$@");far"; exit')
    for program in ("squeue", "scancel"):
        in_front_of(launch, monkeypatch, program, "[[ $1 == --clusters=far ]] && shift || exit 0")
    run = launch("backend=slurm", "backend.detach=true", "backend.sbatch.hold=true", "--", "true")
    assert "on far: JobHeld" in launch.cli("status", run.dir).out
    assert "cancelled" in launch.cli("cancel", run.dir).out


def test_the_agent_gets_the_gpus_of_all_the_tasks(launch):
    inner = [LAUNCH, "backend=slurm", "accelerator=cpu", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    run = launch.spawn(["salloc", "-N1", "--ntasks-per-node=3", "--gpus-per-task=1", *inner])
    assert run.wait(0).out == "[rank 0] 0,1,2\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < max(2, os.cpu_count()), reason="needs all CPUs")
def test_ranks_get_all_the_jobs_cores(launch, monkeypatch):
    show = ["--", "sh", "-c", "echo $(env -u OMP_NUM_THREADS nproc) $SLURM_CPUS_PER_TASK"]
    with started(1, SLURM_CLUSTER_BIND="1") as folder, monkeypatch.context() as bound:
        bound.setenv("SLURM_CONF", f"{folder}/etc/slurm.conf")
        bound.setenv("PATH", str(folder / "bin"), prepend=":")
        assert (
            launch("backend=slurm", "backend.exclusive=true", *show).log()
            == f"{os.cpu_count()} 1\n"
        )
        # Since 23.11, srun reads SLURM_CPUS_PER_TASK as it always has this variable.
        tasks = ["salloc", f"-n{os.cpu_count()}", "-c1", "--mem=1G", "env", "SRUN_CPUS_PER_TASK=1"]
        inside = launch.spawn([*tasks, LAUNCH, "backend=slurm", *show])
        assert inside.wait(0).out == f"[rank 0] {os.cpu_count()} 1\n"


def test_a_torchrun_script_has_one_run_directory_across_nodes_and_requeues(launch):
    flags = "--nnodes 2 --rdzv_id 7 --rdzv_backend c10d --rdzv_endpoint node1:29534 --no-python"
    script = f"""
        #!/bin/bash
        srun --ntasks-per-node=1 {LAUNCH} {flags} sh -c 'echo $LAUNCH_ATTEMPT >>$LAUNCH_RUN_DIR/seen'
        [[ $SLURM_RESTART_COUNT ]] || {{ scontrol requeue $SLURM_JOB_ID; sleep 60; }}
    """
    slurm("sbatch", "--wait", "--nodelist=node[1-2]", "--requeue", launch.write("job.sh", script))
    (run,) = Path("runs").iterdir()
    assert (run / "seen").read_text().split() == ["0", "0", "1", "1"]
    four = launch.spawn(["srun", "-N2", "-n4", LAUNCH, *flags.split(), "true"]).wait(2)
    assert four.err.count("--ntasks-per-node=1") == 4


def test_a_container_that_has_only_its_own_python(launch):
    image = f"""
        #!/bin/bash
        exec unshare --mount bash -ec '
            {os.path.realpath(sys.executable)} -m venv --without-pip /dev/shm/image
            mount -t tmpfs none {sys.prefix}; mount -t tmpfs none {ROOT}/launcher
            exec "$@"' - "$@"
    """
    words = [
        f"backend.wrapper=./{launch.write('image', image)}",
        "job.python=/dev/shm/image/bin/python",
    ]
    run = launch(*TWO, *words, "--", launch.write("t.py", "import sys\nint(sys.prefix)"), code=1)
    assert "/dev/shm/image" in run.cause["summary"] and run.cause["location"]["line"] == 2
    bare = launch(*TWO, "backend.wrapper=env -i", "--", "true", code=2)
    assert "must keep the SLURM_* variables" in bare.cause["summary"]


def test_conformance(launch):
    check = "from launcher.testing.conformance import check_job; check_job(['backend=slurm'], '.')"
    launch.spawn([sys.executable, "-c", check]).wait(0)


def test_a_function_from_python(launch):
    code = f"import launcher, os; print(launcher.run(lambda: os.uname().nodename, overrides={TWO}).values)"
    assert launch.spawn([sys.executable, "-c", code]).wait(0).out == "['node1', 'node2']\n"


SICK = "restart.check='test $SLURMD_NODENAME != node1'"


def test_a_spare_takes_the_place_of_a_node_that_fails_its_check(launch):
    run = launch(*TWO, "topology.spares=1", SICK, "--", "true")
    assert {rank["host"] for rank in run.report["ranks"]} == {"node2", "node3"}
    assert [each["host"] for each in run.report["excluded"]] == ["node1"]


def test_without_a_spare_slurm_is_told_to_avoid_the_node(launch):
    run = launch(*TWO, SICK, "--", "true")
    assert {rank["host"] for rank in run.report["ranks"]} == {"node2", "node3"}
    assert "ExcNodeList=node1" in slurm("scontrol", "show", "job", job_id(run))
    none_left = launch("backend=slurm", "topology.nodes=3", SICK, "--", "true", code=1)
    assert "node1 cannot run the job" in none_left.cause["summary"]


def test_a_run_is_resumed_as_a_new_job(launch):
    script = 'echo $LAUNCH_RUN_ID; test "$RANK" = 0 || test "$LAUNCH_ATTEMPT" = 1'
    run = launch(*TWO, "--", "sh", "-c", script, code=1)
    launch.cli("resume", run.dir)
    assert run.report["attempts"] == 2 and run.log(1, attempt=1) == run.log(1)
