"""backend=kubernetes"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from launcher.hookspecs import (
    Backend,
    Config,
    Interruption,
    Job,
    LaunchError,
    Placement,
    Provider,
    Request,
    Submission,
    hookimpl,
)

from . import cluster, manifest
from .options import Options
from .patching import Object


class Kubernetes(Backend):
    name = "kubernetes"
    summary = "Run as an Indexed Job in any image that has Python, with no operator."
    options = Options
    remote = True

    def check(self, config: Config) -> None:
        options = self.settings(config)
        if not options.image:
            raise LaunchError(
                "backend=kubernetes needs backend.image. Name one that has Python 3.10 or later "
                "and your packages; your code and launch are sent to it."
            )
        if not options.folder.startswith("/"):
            raise LaunchError("in a pod, backend.folder must be a whole path, like /data/launch.")

    def cautions(self, config: Config) -> Iterator[str]:
        if config.run.reopen and self.settings(config).folder == Options().folder:
            yield (
                "LAUNCH_RUN_DIR is empty, because the earlier pods' files ended with them. To keep "
                "checkpoints there, put backend.folder on one of backend.volumes"
            )

    def code_limit(self, config: Config) -> float:
        return float(self.settings(config).max_code_mb)

    def _objects(self, jobs: Sequence[Job]) -> list[Object]:
        return manifest.objects(jobs, [self.settings(job.config) for job in jobs])

    def _kubectl(self, job: Job) -> list[str]:
        options = self.settings(job.config)
        flags = {"context": options.context, "namespace": options.namespace}
        return [*options.kubectl, *(f"--{key}={value}" for key, value in flags.items() if value)]

    def render_request(self, jobs: Sequence[Job]) -> Request:
        import yaml

        class Dumper(yaml.SafeDumper):
            def ignore_aliases(self, data: object) -> bool:
                return True

            def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
                return super().represent_scalar(tag, value, "|" if "\n" in value else style)

        def shown(each: Object) -> Object:
            return (
                each | {"data": dict.fromkeys(each["data"], "not shown")}
                if "data" in each
                else each
            )

        text = yaml.dump_all(map(shown, self._objects(jobs)), Dumper=Dumper, sort_keys=False)
        command = " ".join(self._kubectl(jobs[0])).replace("\n", " ")
        return Request(tuple(jobs), f"# {command} create -f -\n{text}")

    def submit_request(self, request: Request) -> Iterator[Submission]:
        places = {tuple(self._kubectl(job)) for job in request.jobs}
        together = [request.jobs] if len(places) == 1 else [(job,) for job in request.jobs]
        for jobs in together:
            yield from self._submit(jobs, len(request.jobs))

    def _submit(self, jobs: Sequence[Job], company: int) -> Iterator[Submission]:
        kubectl = self._pinned(self._kubectl(jobs[0]))
        waiting, owners = self._objects(jobs), dict[str, list[Object]]()
        for job in jobs:
            end = next(index for index, each in enumerate(waiting) if each["kind"] == "Job") + 1
            batch, waiting = waiting[:end], waiting[end:]
            _own(kubectl, batch[-1], _create(kubectl, batch), owners)
            options = self.settings(job.config)
            handle = {"name": manifest.name_of(job), "kubectl": kubectl, "folder": options.folder}
            handle["nodes"] = job.config.topology.all_nodes
            yield cluster.KubernetesJob(handle, options.detach, company)

    def _pinned(self, kubectl: list[str]) -> list[str]:
        """With the context and the namespace spelt out, as the current ones may change later."""
        if not shutil.which(kubectl[0]):
            raise LaunchError("backend=kubernetes needs kubectl on PATH. Install it.")
        done = cluster.call(kubectl, "config", "view", "--minify", "-o", "json")
        for each in json.loads(done.stdout).get("contexts") or () if done.returncode == 0 else ():
            pinned = {
                "context": each["name"],
                "namespace": each["context"].get("namespace", "default"),
            }
            given = {"--namespace" if word == "-n" else word.partition("=")[0] for word in kubectl}
            return [*kubectl, *(f"--{k}={v}" for k, v in pinned.items() if f"--{k}" not in given)]
        return kubectl

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        return cluster.KubernetesJob(handle) if shutil.which(handle["kubectl"][0]) else None

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        options, index = self.settings(job.config), int(environ["JOB_COMPLETION_INDEX"])
        name = environ["LAUNCH_SERVICE"]
        # Pods that have all been replaced at once cannot know how many attempts came before them.
        most = job.config.restart.max + 1
        most += options.max_replacements if job.config.topology.all_nodes > 1 else 0
        failures = int(environ.get("LAUNCH_FAILURES") or 0)
        replaces: Literal["node", "job"] = "node" if job.config.topology.all_nodes > 1 else "job"
        return Placement(
            node_rank=index,
            endpoint=f"{name}-0.{name}:{manifest.PORT}",
            serves=index == 0,
            host=environ.get("LAUNCH_MACHINE"),
            replacements=options.max_replacements,
            first_attempt=failures * most,
            replaces=replaces if failures < options.max_replacements else "nothing",
            linger=options.linger,
        )

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        """Deleting, evicting and draining all come as TERM, and the Job then makes another pod."""
        pod = f"pod {os.uname().nodename} on {os.environ.get('LAUNCH_MACHINE')}"
        summary = f"{pod} was deleted or evicted"
        return Interruption("preempted", summary, requeue=True, only_this_node=True)


def _create(kubectl: list[str], objects: list[Object]) -> str:
    """Returns the uid of the last one, which is the Job. Nothing is left if any is refused."""

    def listed(items: list[Object]) -> str:
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})

    template = '-o=go-template={{.kind}}/{{.metadata.name}} {{.metadata.uid}}{{"\\n"}}'
    done = cluster.call(kubectl, "create", "-f", "-", template, text=listed(objects), timeout=600)
    made = dict(line.split() for line in done.stdout.splitlines() if line.count(" ") == 1)
    if done.returncode == 0:
        return made[f"Job/{objects[-1]['metadata']['name']}"]
    if made:
        cluster.call(kubectl, "delete", *made, "--wait=false")
    raise LaunchError(
        f"Kubernetes rejected the job: {cluster.complaint(done)}. `launch plan` with the same "
        "arguments shows what was asked for."
    )


def _own(kubectl: list[str], job: Object, uid: str, owners: dict[str, list[Object]]) -> None:
    """Have the cluster remove a job's Service and Secrets when no Job that uses them is left."""
    name = job["metadata"]["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    patches: dict[str, list[str]] = {}
    for each in (f"service/{name}", *(f"secret/{s}" for s in manifest.secrets_of(job))):
        owners.setdefault(each, []).append(owner)
        patch = json.dumps({"metadata": {"ownerReferences": owners[each]}})
        patches.setdefault(patch, []).append(each)
    for patch, names in patches.items():
        cluster.call(kubectl, "patch", *names, "--type=merge", "--patch", patch)


@hookimpl
def launch_providers() -> list[Provider]:
    return [Kubernetes()]
