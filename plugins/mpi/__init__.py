"""`mpirun launch ...`: each task of an MPI launcher is one node of a job."""

from collections.abc import Mapping
from typing import Any

from launcher.hookspecs import hookimpl

# Every `launch` loads this file, so the rest is imported only if one of these is set. PMI_RANK and
# PMIX_RANK are not among them, because `srun --mpi` sets those too.
_SIGNS = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "PALS_RANKID", "FLUX_TASK_RANK")


def _may_be_a_task(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in _SIGNS)


# It goes first because mpirun starts its daemons with a scheduler's own launcher. The variables
# that the scheduler leaves then describe those daemons, and not the tasks.
@hookimpl(tryfirst=True)
def launch_surroundings(
    environ: Mapping[str, str], values: Mapping[str, Any], typed: frozenset[str]
) -> dict[str, Any] | None:
    if not _may_be_a_task(environ):
        return None
    if typed & {"backend", "backend.name"} and values["backend.name"] != "local":
        return {}  # the task submits a job, and is no node of it
    from . import surroundings

    return surroundings.config_values(environ, values)


@hookimpl
def launch_hidden_variables(environ: Mapping[str, str]) -> list[str]:
    if not _may_be_a_task(environ):
        return []
    from . import task

    return task.variables(environ)


@hookimpl
def launch_cautions(environ: Mapping[str, str]) -> list[str]:
    if not _may_be_a_task(environ):
        return []
    from . import binding

    return binding.cautions(environ)
