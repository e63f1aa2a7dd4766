"""The place in a job that follows from an MPI launcher's variables."""

import pytest

from launcher.errors import LaunchError
from launcher.registry import installed

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "PMIX_NAMESPACE": "a"}
PALS = {"PALS_RANKID": "2", "PMI_SIZE": "3", "PALS_APID": "a"}
FLUX = {"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "3", "FLUX_JOB_NNODES": "3", "FLUX_JOB_ID": "a"}
SRUN = {
    "SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1",
    "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[1-2]",
}  # fmt: skip


def values(environ, given=None, typed=()):
    given = given or {}
    hook = installed().manager.hook.launch_surroundings
    return hook(environ=environ, given=frozenset(given), values=given, typed=frozenset(typed))


def place(environ, given=None):
    found = values(environ, given)
    return found.get("topology.node_rank"), found.get("topology.nodes")


@pytest.mark.parametrize("environ", [OPEN_MPI, PALS, FLUX, OPEN_MPI | SRUN])
def test_the_place_comes_from_mpi_even_if_srun_has_started_its_daemons(environ):
    assert place(environ) == (2, 3)


def test_the_pmi_variables_of_srun_are_left_to_slurm():
    environ = SRUN | {"PMI_RANK": "1", "PMI_SIZE": "2", "PMI_FD": "9", "PMIX_RANK": "1"}
    assert values(environ) == values(SRUN)
    assert not installed().hidden_variables(environ)


def test_one_task_is_an_ordinary_job():
    assert values(SRUN | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1"}) == {}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"topology.spares": 1}, (2, 2)),
        ({"topology.nodes": "2:3"}, (2, None)),
        ({"topology.nodes": 1}, (None, None)),
        ({"store.endpoint": "head:29400"}, (2, 3)),
        ({"store.endpoint": "head:29400", "topology.nodes": 8}, (None, None)),
        (
            {"store.endpoint": "/p/.launch-mpi-1", "topology.nodes": 2, "topology.node_rank": 0},
            (2, 3),
        ),
    ],
)
def test_keys_that_the_user_gives_are_kept_but_an_earlier_runs_place_is_not(given, expected):
    assert place(OPEN_MPI, given) == expected


def test_stand_ins_for_mpis_variables_in_a_rank_do_not_make_it_a_task():
    assert values({"LAUNCH_RUN_ID": "outer", "OMPI_COMM_WORLD_RANK": "1"}) == {}


@pytest.mark.parametrize(
    ("environ", "given", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "x"}, {}, "OMPI_COMM_WORLD_SIZE is 'x'"),
        ({"OMPI_MCA_orte_num_nodes": "2"}, {}, "--map-by ppr:1:node"),
        ({"PMIX_NAMESPACE": ""}, {}, "Name a new one with run.dir"),
        ({}, {"topology.nodes": 4}, "mpirun has started 3 tasks"),
        ({}, {"topology.spares": 3}, "leaves none"),
    ],
)
def test_tasks_that_cannot_be_one_job_are_refused(environ, given, message):
    with pytest.raises(LaunchError, match=message):
        values(OPEN_MPI | environ, given)


def test_a_task_that_names_a_backend_itself_submits_a_job_of_its_own():
    assert values(OPEN_MPI, {"backend.name": "slurm"})["backend"] == "local"
    assert values(OPEN_MPI | SRUN, {"backend.name": "slurm"}, typed=["backend"]) == {}


def test_a_task_of_pals_that_is_not_told_the_size_does_not_guess_it():
    with pytest.raises(LaunchError, match="PMI_SIZE is not set"):
        values({"PALS_RANKID": "0"})
    assert values({"PALS_RANKID": "0"}, {"topology.nodes": 1}) == {}
