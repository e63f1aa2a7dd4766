"""A backend whose nodes share no disk with the client. A shell stands in for ssh.

Each node hides the client's run directories from itself, and keeps its own under `nodes/`.
"""

import dataclasses
import os
import shutil

from launcher.hookspecs import Backend, Placement, Request, Route, Status, Submission, hookimpl

SHELL = """
echo "Welcome to node $NODE"
[ ! -e "$0/unreachable$NODE" ] || { echo "no route to host" >&2; exit 255; }
exec unshare --mount sh -c 'mount -t tmpfs none "$0/client" && exec "$@"' "$0" "$@"
"""


class Far(Submission):
    label = "the far job"

    def __init__(self, handle):
        self.handle, self.detached = handle, "FAR_DETACH" in os.environ

    def poll(self, soon):
        return Status("running")

    def cancel(self):
        pass

    def routes(self):
        root, name = self.handle["root"], self.handle["name"]
        return [
            Route(
                f"node{number}",
                ["env", f"NODE={number}", "sh", "-c", SHELL, root, *self.handle["relay"]],
                f"{root}/nodes/{number}/{name}",
            )
            for number in range(self.handle["nodes"])
        ]


class FarBackend(Backend):
    name, remote = "far", True

    def stage_code(self, job):
        staged = os.path.abspath(f"staged/{job.run_id}")
        shutil.copytree(job.config.job.cwd, staged, ignore=shutil.ignore_patterns("[!t]*"))
        program = dataclasses.replace(job.config.job, cwd=staged)
        return dataclasses.replace(job, config=dataclasses.replace(job.config, job=program))

    def render_request(self, jobs):
        return Request(tuple(jobs), f"{len(jobs)} far jobs")

    def submit_request(self, request):
        with open("requests", "a") as file:
            print(request.text, file=file)
        for job in request.jobs:
            nodes = job.config.topology.max_nodes
            yield Far(
                {
                    "root": os.getcwd(),
                    "name": job.run_id,
                    "nodes": nodes,
                    "relay": job.relay_command,
                }
            )

    def attach(self, handle):
        return Far(handle)

    def place(self, job, environ):
        return Placement(node_rank=int(environ["NODE"]), endpoint=environ["FAR_ENDPOINT"])


@hookimpl
def launch_providers():
    return [FarBackend()]
