"""What the Slurm backend makes of each reply, from stand-ins for Slurm's commands."""

import dataclasses
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import wait_until

from launcher.config.compose import compose
from launcher.config.overrides import Override
from launcher.errors import LaunchError
from launcher.planning.prepare import prepare
from launcher.plugins.slurm import Slurm, commands, files, handle, interruption
from launcher.registry import installed

AWAY = (
    "echo 'slurm_load_jobs error: Unable to contact slurm controller (connect failure)' >&2; exit 1"
)
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
QUEUE_IT = """
    id=$(($(cat next) + 1)); echo $id >next; script=${!#}
    if [[ $* =~ --array=0-([0-9]+) ]]; then ids=$(seq -f "${id}_%g" 0 ${BASH_REMATCH[1]}); else ids=$id; fi
    for each in $ids; do printf '%s|PENDING|Priority|%s|end\\n' $each "$script" >>queue; done
"""
SCONTROL = """
    [[ $2 == config ]] && exec cat cluster
    grep -q "^$3|" queue || { echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1; }
    echo "JobId=$3 JobName=x"; cat fields
"""


class FakeSlurm:
    """Its queue is a file, which holds what squeue prints."""

    def __init__(self):
        Path("bin").mkdir()
        for name in ("queue", "calls", "fields"):
            Path(name).touch()
        Path("next").write_text("11")
        self.become("alpha", "head1")
        self.program("sbatch", f"{QUEUE_IT}\necho $id")
        self.program("squeue", "cat queue")
        self.program("scontrol", SCONTROL)
        self.program("scancel", "")
        self.program("srun", "")

    def program(self, name, text):
        path = Path("bin", name)
        path.write_text(f'#!/bin/bash\necho {name} "$@" >>calls\n{text}\n')
        path.chmod(0o755)

    def become(self, name, controller):
        Path("cluster").write_text(f"ClusterName   = {name}\nSlurmctldHost[0]  = {controller}\n")

    def change(self, old, new):
        Path("queue").write_text(Path("queue").read_text().replace(old, new))

    def forget(self):
        Path("queue").write_text("")

    def calls(self, name):
        return [line for line in Path("calls").read_text().splitlines() if line.startswith(name)]


@pytest.fixture(autouse=True)
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setattr(commands, "RETRY_PAUSES", (0, 0, 0))
    return FakeSlurm()


def make_job(name="run", resumed=0, token="0123456789", command=("true",), **keys):
    values = {"backend": "slurm", "run.dir": name}
    values |= {key.replace("__", "."): value for key, value in keys.items()}
    config = compose(installed(), [Override(*each) for each in values.items()], None, command)
    job = dataclasses.replace(prepare(config, installed()), token=token, resumed=resumed)
    os.makedirs(job.own_dir, exist_ok=True)
    os.makedirs(os.path.dirname(job.warning_file), exist_ok=True)
    return job


def submit(*jobs):
    backend = Slurm()
    return list(backend.submit_request(backend.render_request(jobs)))


def foresee(*jobs):
    return Slurm().foresee(Slurm().render_request(jobs))


def attach(stored, backend=None):
    """As a later command does."""
    return (backend or Slurm()).attach(json.loads(json.dumps(stored)))


def status(stored):
    return attach(stored).poll(False)


def run_script(job, job_id="12"):
    env = os.environ | {"SLURM_JOB_ID": job_id}
    return subprocess.run(["bash", files.script_file(job)], env=env).returncode


# Asking, and cancelling.


@pytest.mark.parametrize(
    ("state", "expected"),
    [("PENDING", "pending"), ("RUNNING", "running"), ("COMPLETING", "running"), ("NEW_IN_2030", "running"), ("TIMEOUT", "ended")],
)  # fmt: skip
@pytest.mark.parametrize("soon", [False, True])
def test_a_state_means_the_same_however_soon_it_is_wanted(slurm, state, expected, soon):
    (job,) = submit(make_job("a|b\nc"))
    slurm.change("PENDING", state)
    found = job.poll(soon)
    assert found.state == expected and (found.kind == "timeout") == (state == "TIMEOUT")


def test_a_completing_job_has_ended_only_if_its_script_has_finished_for_good(slurm):
    job = make_job()
    stored = submit(job)[0].handle
    slurm.change("PENDING", "COMPLETING")
    slurm.program("srun", f"touch {job.requeue_file}")
    run_script(job)
    assert status(stored).state == "running"
    slurm.program("srun", "kill -TERM $PPID")
    run_script(job)
    assert status(stored).state == "running"
    slurm.program("srun", "echo no luck; exit 3")
    run_script(job)
    assert status(stored).state == "ended"
    assert status(stored).reason.endswith("exited with code 3 and left no report: no luck")


@pytest.mark.parametrize(("name", "controller"), [("beta", "head1"), ("alpha", "head2")])
def test_a_job_that_another_cluster_does_not_know_has_not_ended(slurm, name, controller):
    stored = submit(make_job())[0].handle
    slurm.forget()
    slurm.become(name, controller)
    found = status(stored)
    assert found.state == "unknown" and "cluster alpha (controller head1)" in found.reason
    slurm.become("alpha", "head1")
    assert status(stored).state == "ended"


@pytest.mark.parametrize("state", ["RUNNING", "COMPLETED"])
def test_another_job_with_our_id_is_neither_believed_nor_cancelled(slurm, state):
    stored = submit(make_job())[0].handle
    Path("queue").write_text(f"12|{state}|None|/home/me/other.sh|end\n")
    attach(stored).cancel()
    assert status(stored).state == "unknown" and not slurm.calls("scancel")


@pytest.mark.parametrize("program", ["squeue", "scontrol"])
def test_nothing_is_concluded_or_cancelled_while_the_controller_is_away(slurm, program):
    (job,) = submit(make_job())
    assert job.poll(False).state == "pending"
    slurm.forget()
    slurm.program(program, AWAY)
    wait_until(lambda: job.poll(True).state != "pending")
    job.cancel()
    assert job.poll(True).state == "unknown" and "alpha" in job.poll(True).reason
    assert not slurm.calls("scancel")


def test_a_job_whose_cluster_gave_no_name_ends_only_for_one_who_saw_it_there(slurm):
    Path("cluster").write_text("")
    (job,) = submit(make_job())
    assert job.poll(False).state == "pending"
    slurm.forget()
    assert status(job.handle).state == "unknown"
    wait_until(lambda: job.poll(True).state == "ended")


def test_a_job_that_is_opened_just_after_another_is_asked_about(slurm):
    backend = Slurm()
    assert attach(submit(make_job("a"))[0].handle, backend).poll(False).state == "pending"
    second = submit(make_job("b"))[0].handle
    slurm.change("PENDING", "RUNNING")
    assert attach(second, backend).poll(False).state == "running"


def test_one_squeue_call_serves_a_sweep_and_a_cancel_takes_one_element(slurm, monkeypatch):
    monkeypatch.setattr("launcher.plugins.slurm.queue._SHORTEST_INTERVAL", 1000)
    monkeypatch.setattr("launcher.plugins.slurm.queue._LONGEST_INTERVAL", 1000)
    jobs = submit(*map(make_job, "abc"))
    assert {job.poll(False).state for job in jobs} == {"pending"}
    jobs[1].cancel()
    assert len(slurm.calls("squeue")) == 1 and slurm.calls("scancel") == ["scancel 12_1"]


def test_without_squeue_a_job_cannot_be_attached(monkeypatch):
    stored = submit(make_job())[0].handle
    monkeypatch.setenv("PATH", "/nowhere")
    assert attach(stored) is None


# Submitting.


@pytest.mark.parametrize(("names", "job_id"), [("a", "12"), ("abc", "12_2")])
def test_a_foreseen_handle_finds_the_job_whose_id_was_never_stored(slurm, names, job_id):
    jobs = [*map(make_job, names)]
    stored = foresee(*jobs)[-1]
    assert status(stored).state == "ended" and "not submitted" in status(stored).reason
    submit(*jobs)
    job = attach(stored)
    assert job.poll(False).state == "pending" and job.label == f"Slurm job {job_id}"
    job.cancel()
    assert slurm.calls("scancel") == [f"scancel {job_id}"]
    slurm.forget()
    slurm.become("beta", "head2")
    assert status(stored).state == "unknown"


def test_a_foreseen_job_is_pending_while_its_client_lives():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as client:
        job = attach(foresee(make_job())[0] | {"client": handle.name_of_process(client.pid)})
        assert job.poll(False).state == "pending"
    assert job.poll(False).state == "ended"


def test_a_foreseen_handle_ignores_an_earlier_run_in_a_directory_of_the_same_name():
    submit(make_job(token="earlier"))
    assert status(foresee(make_job(token="later"))[0]).state == "ended"


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("first_call", [TIMED_OUT, QUEUE_IT + TIMED_OUT], ids=["lost", "queued"])
def test_an_sbatch_that_times_out_once_gives_exactly_one_job(slurm, names, first_call):
    slurm.program("sbatch", f"if mkdir once; then\n{first_call}\nfi\n{QUEUE_IT}\necho $id")
    slurm.program("squeue", f"if mkdir twice; then\n{AWAY}\nfi\ncat queue")
    jobs = submit(*map(make_job, names))
    assert len(Path("queue").read_text().splitlines()) == len(names)
    assert {job.poll(False).state for job in jobs} == {"pending"}


def test_sbatch_is_not_repeated_if_slurm_cannot_say_whether_it_took_effect(slurm):
    slurm.program("sbatch", TIMED_OUT)
    slurm.program("squeue", AWAY)
    with pytest.raises(LaunchError, match="cannot tell whether the job was queued"):
        submit(make_job())
    assert len(slurm.calls("sbatch")) == 1


def test_of_two_jobs_with_one_script_only_the_first_runs_and_both_are_followed(slurm):
    job = make_job()
    stored = submit(job)[0].handle
    assert run_script(job, "11") == 0 and run_script(job, "12") == 1
    assert len(slurm.calls("srun")) == 1
    slurm.change("PENDING", "FAILED")
    with Path("queue").open("a") as queue:
        queue.write(f"11|RUNNING|None|{files.script_file(job)}|end\n")
    attach(stored).cancel()
    assert status(stored).state == "running" and slurm.calls("scancel") == ["scancel 11"]


# Files.


def test_the_users_own_files_are_neither_changed_nor_read(slurm):
    jobs = [*map(make_job, "ab")]
    theirs = [Path("a", name) for name in ("job.sbatch", "array.sbatch", "slurm.log")]
    for path in theirs:
        path.write_text("mine: oom-kill")
    Path("b/slurm.log").symlink_to("../elsewhere")
    stored = submit(*jobs)[0].handle
    slurm.change("PENDING", "FAILED")
    assert status(stored).kind == "start_failed" and "mine" not in status(stored).reason
    assert {path.read_text() for path in theirs} == {"mine: oom-kill"}
    assert os.readlink("b/slurm.log") == "../elsewhere"


def test_the_links_lead_to_the_private_files_of_the_latest_submission():
    for resumed in (0, 1):
        job = make_job(resumed=resumed)
        submit(job)
    for name in ("job.sbatch", "slurm.log"):
        assert os.readlink(f"run/{name}") == os.path.relpath(f"{job.own_dir}/{name}", "run")
    assert {path.stat().st_mode & 0o777 for path in Path(job.own_dir).iterdir()} == {0o600}
    Path("run/job.sbatch").write_text("exit 9")
    assert run_script(job) == 0


def test_a_job_that_is_refused_leaves_no_link(slurm):
    slurm.program("sbatch", "echo 'sbatch: error: invalid partition specified' >&2; exit 1")
    with pytest.raises(LaunchError, match="invalid partition"):
        submit(make_job())
    assert not list(Path("run").glob("[js]*")) and len(slurm.calls("sbatch")) == 1


# Why a job is being stopped.

HANGS = "exec sleep 1000"


@pytest.fixture
def stopped(monkeypatch):
    """Asks why a job that has been requeued once is being stopped, after Slurm has logged this."""
    job = make_job()
    submit(job)
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    # Longer than a test may take, so one that waits for a stuck scontrol fails.
    monkeypatch.setattr(interruption, "PATIENCE", 1000)
    monkeypatch.setattr(interruption, "FOR_THE_LOG", 0)
    line = "slurmstepd: error: *** STEP 12.0 ON a CANCELLED AT 2030-01-01T00:00:00{} ***\n"

    def ask(cause="", warning=False):
        earlier = f"{files.START_LINE}0\n{line.format(' DUE TO PREEMPTION')}"
        Path(files.log_file(job)).write_text(f"{earlier}{files.START_LINE}1\n{line.format(cause)}")
        why = Slurm().interruption(job, warning)
        return why and (why.kind, why.requeue)

    return ask


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (" DUE TO PREEMPTION", ("preempted", True)),
        (" DUE TO JOB REQUEUE", ("preempted", True)),
        (" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", ("node_lost", True)),
        (" DUE TO TIME LIMIT", ("timeout", False)),
    ],
)
def test_a_cause_in_the_log_needs_no_controller(slurm, stopped, cause, expected):
    slurm.program("scontrol", HANGS)
    assert stopped(cause) == expected


def test_a_cause_that_is_logged_late_ends_the_wait_for_the_controller(slurm, stopped):
    line = "*** JOB 12 ON a CANCELLED AT 2030-01-01T00:00:00 DUE TO PREEMPTION ***"
    slurm.program("scontrol", f"echo '{line}' >>run/slurm.log; {HANGS}")
    assert stopped() == ("preempted", True)


def test_a_warning_needs_no_controller(slurm, stopped):
    slurm.program("scontrol", HANGS)
    assert stopped(warning=True) == ("timeout", True)


def test_a_slow_controller_is_waited_for(slurm, stopped):
    slurm.program("scontrol", f"mkdir once && kill $$; sleep 2.5\n{SCONTROL}")
    Path("fields").write_text("JobState=TIMEOUT Restarts=1")
    assert stopped() == ("timeout", False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("JobState=COMPLETING Restarts=1 PreemptTime=None", None),
        ("JobState=COMPLETING Restarts=2 PreemptTime=None", ("preempted", True)),
        ("JobState=RUNNING Restarts=1 PreemptTime=2030-01-01T00:00:00", ("preempted", True)),
        ("JobState=PREEMPTED Restarts=1", ("preempted", False)),
    ],
)
def test_the_controller_tells_a_cancel_from_a_preemption(stopped, fields, expected):
    Path("fields").write_text(fields)
    assert stopped() == expected


@pytest.mark.parametrize("scontrol", [HANGS, AWAY, "exit 127"], ids=["stuck", "away", "missing"])
def test_a_stop_that_nobody_explains_keeps_the_requeue(slurm, stopped, monkeypatch, scontrol):
    monkeypatch.setattr(interruption, "PATIENCE", 0.5)
    slurm.program("scontrol", scontrol)
    assert stopped() == ("preempted", True)


# Allocations and containers.


def test_after_ssh_to_a_compute_node_slurm_is_asked_for_the_allocations_size(slurm, monkeypatch):
    submit(make_job())
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    Path("fields").write_text("NumNodes=4 NumCPUs=32")
    assert "--nodes=3 " in Slurm().describe(make_job(topology__nodes=3))
    slurm.forget()
    with pytest.raises(LaunchError, match="Invalid job id"):
        Slurm().describe(make_job())


def mounts(job):
    (srun,) = (line for line in Slurm().describe(job).splitlines() if line.startswith("srun"))
    (flag,) = (word for word in shlex.split(srun) if word.startswith("--container-mounts="))
    return flag.partition("=")[2].replace(os.getcwd(), "/here").split(",")


def test_pyxis_is_told_to_mount_what_the_job_needs_after_what_lies_above_it():
    for name in ("project/data", "tools"):
        os.makedirs(name)
    Path("tools/t.py").touch()
    srun = {"container-image": "x", "container-mounts": f"/sets:{os.getcwd()}/project/data:ro"}
    job = make_job(backend__srun=srun, job__cwd="project", command=["../tools/t.py"])
    assert mounts(job) == [
        "/here/project:/here/project",
        "/here/run:/here/run",
        "/here/tools:/here/tools",
        "/sets:/here/project/data:ro",
    ]


def test_a_folder_that_pyxis_cannot_be_told_of_needs_a_mount_above_it(monkeypatch):
    os.mkdir("project")
    job = make_job("a,b", backend__srun={"container-image": "x"}, job__cwd="project")
    with pytest.raises(LaunchError, match="mount a folder above it"):
        mounts(job)
    monkeypatch.setenv("PYXIS_CONTAINER_MOUNTS", os.getcwd())
    assert mounts(job) == ["/here"]
