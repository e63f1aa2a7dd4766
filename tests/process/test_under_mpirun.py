"""`mpirun launch`, with the real Open MPI and MPICH, on hosts that are network namespaces."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import LAUNCH, wait_until

PROGRAMS = {"openmpi": "mpirun.openmpi", "mpich": "mpiexec.mpich"}
WAITS = "echo ready; until [ -e go ]; do sleep .05; done"
each_mpi = pytest.mark.parametrize("mpi", PROGRAMS, indirect=True)
only_open_mpi = pytest.mark.parametrize("mpi", ["openmpi"], indirect=True)
only_mpich = pytest.mark.parametrize("mpi", ["mpich"], indirect=True)


class Mpi:
    """mpirun runs on h1, and reaches h2 with a script in the place of ssh."""

    def __init__(self, kind, launch, network):
        self.kind, self.launch, self.network = kind, launch, network
        enter = shlex.join(network.on(2))
        script = f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\nshift\ncd {launch.folder}\nexec {enter} sh -c "$*"\n'
        self.shell = launch.folder / launch.write("remote-shell", script)

    def start(self, *command, hosts=(1, 2), bind="none", env=None):
        addresses = ",".join(f"10.88.0.{number}" for number in hosts)
        flags = {
            "openmpi": f"--allow-run-as-root --mca plm_rsh_agent {self.shell} --mca rtc ^hwloc --host",
            "mpich": f"-launcher rsh -launcher-exec {self.shell} -iface eth0 -hosts",
        }[self.kind]
        if bind != "none":
            flags = flags.replace("--mca rtc ^hwloc", "")
        words = [PROGRAMS[self.kind], *flags.split(), addresses, "--bind-to", bind]
        words += ["-n", len(hosts), *command]
        return self.launch.spawn([*self.network.on(1), *words], env=env)

    def __call__(self, *words, code=0, **options):
        return with_its_directory(self.start(LAUNCH, *words, **options).wait(code))


def with_its_directory(run):
    (run.dir,) = run_directories()
    return run


def run_directories():
    return sorted(path for path in Path("runs").glob("*") if path.is_dir())


@pytest.fixture
def mpi(request, launch):
    if not shutil.which(PROGRAMS[request.param]):
        pytest.skip(f"{PROGRAMS[request.param]} is not installed")
    return Mpi(request.param, launch, request.getfixturevalue("network"))


@each_mpi
def test_tasks_become_the_nodes_of_one_job_and_ranks_see_no_mpi(mpi, launch):
    launch.write("env.py", "import json, os; print(json.dumps(dict(os.environ)))")
    run = mpi(
        "topology.processes_per_node=2", "job.env.PMI_MINE=1", "job.warm_start=true", "--", "env.py"
    )
    assert run.report["state"] == "succeeded" and "--bind-to" not in run.err
    for rank in range(4):
        env = json.loads(run.log(rank))
        assert (env["WORLD_SIZE"], env["GROUP_RANK"]) == ("4", str(rank // 2))
        prefixes = "PMI_", "PMIX_RANK", "OMPI_COMM", "OMPI_MCA_ess", "MPI_LOCAL"
        assert [name for name in env if name.startswith(prefixes)] == ["PMI_MINE"]
    assert not list(Path().glob(".launch-mpi-*"))


@pytest.mark.quick_cases("mpich")
@each_mpi
def test_two_jobs_at_once_from_one_folder_stay_apart(mpi):
    runs = [mpi.start(LAUNCH, "--", "sh", "-c", f"echo $LAUNCH_RUN_ID; {WAITS}") for _ in range(2)]
    for run in runs:
        run.until("ready", 2)
    Path("go").touch()
    seen = [[run.wait(0).out.count(each.name) for each in run_directories()] for run in runs]
    assert sorted(seen) == [[0, 2], [2, 0]]


@pytest.mark.quick_cases("mpich")
@each_mpi
def test_a_rank_that_fails_is_named_and_fails_mpirun(mpi):
    run = mpi("--", "sh", "-c", f"[ $RANK = 1 ] && exit 7; {WAITS}", code=7)
    assert run.cause["ranks"] == [1] and "rank 1" in run.err


@pytest.mark.quick_cases("openmpi")
@each_mpi
def test_interrupting_mpirun_ends_the_job_and_leaves_a_report(mpi, launch):
    run = mpi.start(LAUNCH, "--", "sh", "-c", WAITS).until("ready", 2)
    run.send(signal.SIGINT)
    with_its_directory(run.wait())
    wait_until(lambda: not launch.processes(), "every process to end")
    assert run.report["state"] == "cancelled"


@each_mpi
def test_two_tasks_on_one_machine_are_refused(mpi):
    run = mpi.start(LAUNCH, "--", "true", hosts=(1, 1)).wait(2)
    assert "must start it once on each node" in run.err and not run_directories()


@only_open_mpi
def test_a_task_that_is_bound_to_one_core_says_so(mpi):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    assert "Give mpirun --bind-to none" in mpi("--", "true", hosts=(1,), bind="hwthread").err


@only_mpich
def test_a_launch_inside_a_rank_is_a_job_of_its_own(mpi):
    inner = f"{LAUNCH} run.dir=inner$RANK -- sh -c 'echo size $WORLD_SIZE'"
    run = mpi("--", "sh", "-c", inner)
    assert "size 1" in run.log(0) and "size 1" in run.log(1)


@pytest.mark.slow
@each_mpi
def test_a_script_can_run_one_job_after_another(mpi):
    job = f"{LAUNCH} run.dir=runs/$name -- sh -c 'echo size $WORLD_SIZE'"
    run = mpi.start("sh", "-ec", f"for name in a b c; do {job}; done").wait(0)
    assert run.out.count("size 2") == 6 and len(run_directories()) == 3


@pytest.mark.slow
@each_mpi
def test_torch_reduces_across_the_tasks(mpi, launch):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print("total", int(total))
    """
    assert "total 2" in mpi("--", launch.write("reduce.py", script)).log(1)


@pytest.mark.slow
@each_mpi
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_that_ignore_signals_do_not_outlive_mpirun(mpi, launch, number):
    words = "timeouts.shutdown=3", "--", "sh", "-c", f"trap '' TERM INT; {WAITS}"
    run = mpi.start(LAUNCH, *words).until("ready", 2)
    run.send(number)
    wait_until(lambda: not launch.processes(), "every process to end", timeout=25)


@pytest.mark.slow
@only_mpich
def test_a_run_is_continued_in_its_directory(mpi):
    first = mpi("--", "false", code=1)
    again = mpi(f"run.dir={first.dir}", "run.reopen=true", "--", "true")
    assert again.report["state"] == "succeeded"


def task(rank):
    return {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "7"}


def test_a_job_with_the_identity_of_an_earlier_one_gets_past_what_that_has_left(launch, network):
    def job(script):
        command = [LAUNCH, "--", "sh", "-c", script]
        return [launch.spawn([*network.on(n + 1), *command], env=task(n)) for n in (1, 0)]

    first = [run.until("ready") for run in job(WAITS)]
    (meeting,) = Path().glob(".launch-mpi-*")
    stale = meeting.read_bytes()
    Path("go").touch()
    for run in first:
        run.wait(0)
    meeting.with_name(meeting.name.replace(".nodes", ".2.nodes")).write_bytes(stale)
    for run in job("true"):
        run.wait(0)
    assert len(run_directories()) == 2 and not list(Path().glob(".launch-mpi-*"))


def test_a_launch_that_is_not_under_mpi_loads_only_the_hooks(launch):
    script = (
        "import sys; from launcher.registry import installed; installed().surroundings({}); "
        "installed().cautions(); print([name for name in sys.modules if 'plugins.mpi.' in name])"
    )
    assert launch.spawn([sys.executable, "-c", script]).wait(0).out == "[]\n"
