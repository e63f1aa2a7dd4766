"""The keys of backend=slurm."""

from dataclasses import dataclass
from typing import Annotated, Any

from launcher.hookspecs import Duration, Positive, SignalName, Words, option


def _time(value: Any) -> float | None:
    """A bare number is minutes to sbatch and seconds everywhere else here, so it is refused."""
    if isinstance(value, float) or value is None:  # already read
        return value
    if str(value).isdecimal():
        raise ValueError(f"Give it a unit: {value}m, {value}h or 1:30:00.")
    return float(Duration.__metadata__[0](value))  # type: ignore[attr-defined]


def _flag(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ValueError("Each option takes one value, or true for a bare flag.")
    return value if value is None or isinstance(value, bool) else str(value)


Flags = dict[str, Annotated[Any, _flag]]


@dataclass(frozen=True)
class Options:
    partition: str | None = option(None, "Slurm: the partition.")
    account: str | None = option(None, "Slurm: the account.")
    qos: str | None = option(None, "Slurm: the quality of service.")
    time: Annotated[float | None, _time] = option(None, "Slurm: the time limit, like `90m`.")
    memory: str | None = option(None, "Memory on each node, like `64G`.")
    cpus_per_process: Positive = option(1, "CPUs for each rank.")
    gpus: str | None = option(
        None, "Slurm: GPUs on each node, like `h100:8`; for `cuda` or `rocm`, from the topology."
    )
    constraint: str | None = option(None, "Slurm: node features.")
    exclusive: bool = option(False, "Slurm: share no node with another job.")
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.")
    wrapper: Words = option([], "Slurm: a command around each agent, such as `apptainer exec X`.")
    sbatch: Flags = option({}, "Slurm: any other sbatch options, by long name.")
    srun: Flags = option({}, "Slurm: any other srun options, such as pyxis's `container-image`.")
    detach: bool = option(False, "Return as soon as the job has been handed over.")
    new_job: bool = option(False, "Slurm: inside an allocation, submit a job instead of using it.")
    signal: SignalName = option("TERM", "Slurm: what ranks get on preemption or near the limit.")
    warning: Duration = option(120, "Slurm: how long before the time limit that is; 0 for never.")
    max_requeues: int = option(3, "Slurm: how often the job may go back into the queue.")
    max_parallel: Positive = option(8, "How many trials of a sweep may run at once.")
