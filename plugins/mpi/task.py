"""What each MPI launcher tells a task about itself."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from launcher.hookspecs import LaunchError

_OF_A_TASK = re.compile(
    r"OMPI_(COMM_WORLD_\w+|UNIVERSE_SIZE|APP_CTX_NUM_PROCS|NUM_APP_CTX|FIRST_RANKS|ARGV|COMMAND)|"
    r"OMPI_(FILE_LOCATION|WORLD_\w+|MCA_(ess\w*|orte_\w+|pmix|initial_wdir|num_procs))|"
    r"PMI_\w+|PMIX_(?!MCA_)\w+|PRTE_LAUNCHED|MPI_LOCAL(NRANKS|RANKID)|HYDI_\w+|"
    r"MV2_COMM_WORLD_\w+|PALS_\w+|FLUX_(TASK_\w+|JOB_SIZE|PMI_\w+)"
)
"""Not the settings of the MPI library, such as OMPI_MCA_btl, which a rank may have use for."""
_SCHEDULERS_JOB_IDS = ("PBS_JOBID", "LSB_JOBID", "SLURM_JOB_ID", "JOB_ID")


@dataclass(frozen=True)
class Task:
    rank: int
    size: int
    shares_a_machine: bool
    """Some machine is known to have more than one task."""
    one_on_each_node: str
    """The flags that ask this launcher for one task on each node."""
    identity: str
    """The same for all tasks, and for no other job that is running. Empty if it is unknown."""


def find(environ: Mapping[str, str]) -> Task | None:
    """The task that this process belongs to, if any."""
    if "OMPI_COMM_WORLD_RANK" in environ:
        return _of_open_mpi(environ)
    if "MPI_LOCALNRANKS" in environ:
        return _of_mpich(environ)
    if "PALS_RANKID" in environ:
        return _of_pals(environ)
    if "FLUX_TASK_RANK" in environ:
        return _of_flux(environ)
    return None


def variables(environ: Mapping[str, str]) -> list[str]:
    """Those by which a library would take a rank for the task that has started its node."""
    return sorted(filter(_OF_A_TASK.fullmatch, environ))


def _of_open_mpi(environ: Mapping[str, str]) -> Task:
    size = _number(environ, "OMPI_COMM_WORLD_SIZE")
    here = _number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", default=1)
    machines = _number(environ, "OMPI_MCA_orte_num_nodes", default=size)
    # Before release 5 the namespace has only 16 bits of its own, but the second is random.
    names = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    return Task(
        rank=_number(environ, "OMPI_COMM_WORLD_RANK"),
        size=size,
        shares_a_machine=here > 1 or machines < size,
        one_on_each_node="--map-by ppr:1:node --bind-to none",
        identity="".join(environ.get(name, "") for name in names),
    )


def _of_mpich(environ: Mapping[str, str]) -> Task:
    identity = _address_of_mpiexec()
    if identity:
        identity += "".join(environ.get(name, "") for name in _SCHEDULERS_JOB_IDS)
    return Task(
        rank=_number(environ, "PMI_RANK"),
        size=_number(environ, "PMI_SIZE"),
        shares_a_machine=_number(environ, "MPI_LOCALNRANKS") > 1,
        one_on_each_node="-ppn 1",
        identity=identity,
    )


def _address_of_mpiexec() -> str:
    """MPICH puts no name for the job in the environment, but tells each node's proxy where mpiexec
    listens. Asking through PMI_FD would use up the task's only connection to that proxy."""
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            words = ancestor.cmdline()
            if "--control-port" in words[:-1] and "--proxy-id" in words:
                return words[words.index("--control-port") + 1]
    return ""


def _of_pals(environ: Mapping[str, str]) -> Task:
    return Task(
        rank=_number(environ, "PALS_RANKID"),
        size=_number(environ, "PMI_SIZE"),
        shares_a_machine=_number(environ, "PALS_LOCAL_SIZE", default=1) > 1,
        one_on_each_node="--ppn 1 --cpu-bind none",
        identity=environ.get("PALS_APID", ""),
    )


def _of_flux(environ: Mapping[str, str]) -> Task:
    size = _number(environ, "FLUX_JOB_SIZE")
    return Task(
        rank=_number(environ, "FLUX_TASK_RANK"),
        size=size,
        shares_a_machine=_number(environ, "FLUX_JOB_NNODES") < size,
        one_on_each_node="--tasks-per-node=1",
        identity=environ.get("FLUX_JOB_ID", ""),
    )


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    value = environ.get(name)
    if value is None and default is not None:
        return default
    if value is None or not value.isdecimal():
        problem = "is not set" if value is None else f"is {value!r}"
        raise LaunchError(
            f"this looks like a task of mpirun, but {name} {problem}, so its place in the job is "
            "unknown. Pass on all of MPI's variables, or give topology.nodes and store.endpoint. "
            "For a job of its own, give topology.nodes=1."
        )
    return int(value)
