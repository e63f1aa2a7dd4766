"""The keys of backend=kubernetes."""

from dataclasses import dataclass
from typing import Any

from launcher.hookspecs import Duration, Words, option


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
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.")
    folder: str = option("/launch", "Where a node keeps the code and its logs.")
    max_code_mb: float = option(20, "The most code to send; 0 runs in job.cwd.")
    detach: bool = option(False, "Return as soon as the job has been handed over.")
