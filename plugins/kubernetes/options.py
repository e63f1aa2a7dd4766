"""The keys of backend=kubernetes."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from launcher.hookspecs import Duration, Size, Words, option


@dataclass(frozen=True)
class Options:
    image: str | None = option(None, "Kubernetes: an image that has Python and your packages.")
    namespace: str | None = option(None, "Kubernetes: the namespace; by default the context's.")
    context: str | None = option(None, "Kubernetes: kubectl's context; by default the current one.")
    kubectl: Words = option(["kubectl"], "Kubernetes: the command, with any options.")
    cpus_per_process: float | None = option(None, "CPUs for each rank.")
    memory: str | None = option(None, "Memory on each node, like `64G`.")
    shm: str | None = option(None, "Kubernetes: a limit for /dev/shm; by default the pod's memory.")
    volumes: list[str] = option(
        [], "Kubernetes: `CLAIM:/mount` or `/host/path:/mount`, or with `:ro`."
    )
    queue: str | None = option(None, "Kubernetes: a Kueue LocalQueue.")
    patch: dict[str, Any] = option({}, "Kubernetes: merged into the pod's `metadata` and `spec`.")
    max_replacements: int = option(3, "Kubernetes: how many lost pods the job outlives.")
    linger: Duration = option(3600, "Kubernetes: how long a finished pod keeps large logs for you.")
    keeper: str = option("auto", "Kubernetes: a claim for the job's files, `auto` or `none`.")
    keeper_size: str = option("100Gi", "Kubernetes: the size of the claim that `auto` makes.")
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.")
    folder: str = option("/launch", "Where a node keeps the code, logs and the job's files.")
    max_code_mb: float = option(20, "The most code to send; 0 runs in job.cwd.")
    max_fetch: Size = option(
        5 * 10**9, "The most of the job's files to fetch unasked, like `20GB`."
    )
    detach: bool = option(False, "Return as soon as the job has been handed over.")

    @property
    def has_a_keeper(self) -> bool:
        return self.keeper != "none"

    @property
    def is_folder_on_a_claim(self) -> bool:
        parts = (each.split(":") for each in self.volumes if not each.startswith("/"))
        return any(PurePosixPath(self.folder).is_relative_to(each[1]) for each in parts if each[1:])
