"""backend=local"""

from launcher.hookspecs import Backend, Job, Provider, Submission, hookimpl


class Local(Backend):
    name = "local"
    summary = "Run on this machine; for several nodes, run the same command on each."

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        return job.start_here()


@hookimpl
def launch_providers() -> list[Provider]:
    return [Local()]
