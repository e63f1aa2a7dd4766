"""backend=local"""

from dataclasses import dataclass

from launcher.hookspecs import Backend, Job, Positive, Provider, Submission, hookimpl, option


@dataclass(frozen=True)
class Options:
    detach: bool = option(False, "Return as soon as the job has been handed over.")
    max_parallel: Positive | None = option(
        None, "How many trials of a sweep may run at once; by default, as many as have devices."
    )


class Local(Backend):
    name = "local"
    summary = "Run on this machine; for several nodes, run the same command on each."
    options = Options

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        return job.start_here(detach=self.settings(job.config).detach)


@hookimpl
def launch_providers() -> list[Provider]:
    return [Local()]
