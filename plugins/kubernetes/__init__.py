"""backend=kubernetes"""

import dataclasses
import os
import re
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
    shipping,
)

from . import creating, keeper, manifest
from .cluster import KubernetesJob
from .kubectl import Kubectl
from .options import Options
from .patching import Object


class Kubernetes(Backend):
    name = "kubernetes"
    summary = "Run as an Indexed Job in any image that has Python, with no operator."
    options = Options
    remote = True
    node_keys = ("image", "setup", "memory", "cpus_per_process", "shm", "patch")

    def __init__(self) -> None:
        self.foreseen: dict[str, Kubectl] = {}
        """By job name. A job must go to the cluster that its stored handle names."""

    def check(self, config: Config) -> None:
        options = self.settings(config)
        if not options.image:
            raise LaunchError(
                "backend=kubernetes needs backend.image. Name one that has Python 3.10 or later "
                "and your packages; your code and launch are sent to it."
            )
        if not options.folder.startswith("/"):
            raise LaunchError("in a pod, backend.folder must be a whole path, like /data/launch.")
        if not re.fullmatch(r"[1-9]\d*[MGT]i?", options.keeper_size):
            raise LaunchError(f"backend.keeper_size is {options.keeper_size}. Write it like 500Gi.")

    def complete(self, config: Config, given: frozenset[str]) -> Config:
        """A new pod of a job that is watched would have the code as it was first sent."""
        return config.with_backend_keys({"max_replacements": 0}) if config.job.watch else config

    def code_limit(self, config: Config) -> float:
        return float(self.settings(config).max_code_mb)

    def fetch_limit(self, config: Config) -> int | None:
        limit: int | None = self.settings(config).max_fetch
        return limit

    def stage_code(self, job: Job) -> Job:
        first_name = manifest.name_of(dataclasses.replace(job, resumed=0))
        return dataclasses.replace(job, earlier_folders=f"{first_name}.[0-9]*")

    def _keeper(self, job: Job, objects: list[Object], has_own_claim: bool) -> list[Object]:
        """It has the image of the job's first node."""
        options, main = self.settings(job.kinds_of_node()[0][1].config), _jobs_among(objects)[0]
        return keeper.objects(job, options, main, has_own_claim) if options.has_a_keeper else []

    def _kubectl(self, job: Job) -> Kubectl:
        options = self.settings(job.config)
        flags = {"context": options.context, "namespace": options.namespace}
        added = [f"--{key}={value}" for key, value in flags.items() if value]
        return Kubectl((*options.kubectl, *added))

    def _groups(self, jobs: Sequence[Job]) -> list[Sequence[Job]]:
        """The jobs that can share Secrets, in their order."""
        if len({self._kubectl(job) for job in jobs}) == 1:
            return [jobs]
        return [(job,) for job in jobs]

    def render_request(self, jobs: Sequence[Job]) -> Request:
        import yaml

        class Dumper(yaml.SafeDumper):
            def ignore_aliases(self, data: object) -> bool:
                return True

            def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
                return super().represent_scalar(tag, value, "|" if "\n" in value else style)

        shown = []
        for group in self._groups(jobs):
            for job, objects in zip(group, manifest.objects(group, self.settings), strict=True):
                for each in (*self._keeper(job, objects, has_own_claim=False), *objects):
                    if "data" in each:
                        each = each | {"data": dict.fromkeys(each["data"], "not shown")}
                    shown.append(each)
        text = yaml.dump_all(shown, Dumper=Dumper, sort_keys=False)
        command = " ".join(self._kubectl(jobs[0]).command).replace("\n", " ")
        return Request(tuple(jobs), f"# {command} create -f -\n{text}")

    def foresee(self, request: Request) -> Sequence[Mapping[str, Any]]:
        handles = []
        for jobs in self._groups(request.jobs):
            kubectl = self._pinned(jobs[0])
            self.foreseen[manifest.name_of(jobs[0])] = kubectl
            handles += [self._handle(job, kubectl, manifest.sweep_of(jobs)) for job in jobs]
        return handles

    def submit_request(self, request: Request) -> Iterator[Submission]:
        for jobs in self._groups(request.jobs):
            yield from self._submit(jobs, len(request.jobs))

    def _submit(self, jobs: Sequence[Job], company: int) -> Iterator[Submission]:
        kubectl = self.foreseen.pop(manifest.name_of(jobs[0]), None) or self._pinned(jobs[0])
        for job, objects in zip(jobs, manifest.objects(jobs, self.settings), strict=True):
            options = self.settings(job.config)
            has_claim = options.keeper == "auto" and creating.is_granted(
                kubectl, keeper.claim(job, options)
            )
            objects += self._keeper(job, objects, has_claim)
            uids = creating.create(kubectl, objects)
            for each in _jobs_among(objects):
                is_the_keeper = keeper.LABEL in each["metadata"]["labels"]
                uid = uids[each["metadata"]["name"]]
                adoption = creating.adopt(kubectl, each, uid, has_claim and is_the_keeper)
                if not adoption.is_ok:
                    break
            handle = self._handle(job, kubectl, manifest.sweep_of(jobs))
            submission = KubernetesJob(handle, options.detach, company)
            if not adoption.is_ok:
                submission.tell(
                    "Kubernetes will not remove this job's Secrets and Service by itself, though "
                    f"`launch clean` does: {adoption.complaint}"
                )
            yield submission

    def _pinned(self, job: Job) -> Kubectl:
        kubectl = self._kubectl(job)
        if not shutil.which(kubectl.command[0]):
            raise LaunchError("backend=kubernetes needs kubectl on PATH. Install it.")
        return kubectl.pinned()

    def _handle(self, job: Job, kubectl: Kubectl, sweep: str) -> dict[str, Any]:
        topology, options = job.config.topology, self.settings(job.config)
        return {
            "name": manifest.name_of(job),
            "kubectl": list(kubectl.command),
            "server": kubectl.server,
            "run_dirs": manifest.run_dirs(job, options),
            "keeper": keeper.name_of(job, job.resumed) if options.has_a_keeper else "",
            "keeper_dir": keeper.run_dir(job),
            "nodes": topology.all_nodes,
            "min_nodes": topology.min_nodes,
            "spares": topology.spares,
            "start": job.resumed,
            "first_attempt": job.first_attempt,
            "sweep": sweep,
        }

    def attach(self, handle: Mapping[str, Any]) -> Submission | None:
        if not shutil.which(handle["kubectl"][0]):
            return None
        return KubernetesJob(handle)

    def place(self, job: Job, environ: Mapping[str, str]) -> Placement:
        options, index = self.settings(job.config), int(environ["JOB_COMPLETION_INDEX"])
        name = environ["LAUNCH_SERVICE"]
        # Pods that have all been replaced at once cannot know how many attempts came before them.
        most = job.config.restart.max + 1
        most += options.max_replacements if job.config.topology.all_nodes > 1 else 0
        failures = int(environ.get("LAUNCH_FAILURES") or 0)
        # Kubernetes counts no failure when it suspends a Job, so a client's note may know of more.
        noted = int(environ.get("LAUNCH_EARLIER_ATTEMPTS") or 0) - job.first_attempt
        replaces: Literal["node", "job"] = "node" if job.config.topology.all_nodes > 1 else "job"
        return Placement(
            node_rank=index,
            endpoint=f"{name}-0.{name}:{manifest.PORT}",
            serves=index == 0,
            host=environ.get("LAUNCH_MACHINE"),
            replacements=options.max_replacements,
            first_attempt=max(failures * most, noted),
            replaces=replaces if failures < options.max_replacements else "nothing",
            linger=options.linger,
            disk_outlives_it=options.is_folder_on_a_claim,
            keepers=tuple(
                f"{keeper.name_of(job, start)}:{shipping.KEEPER_PORT}"
                for start in (job.resumed, *job.starts_with_files)
                if options.has_a_keeper
            ),
        )

    def interruption(self, job: Job, warning: bool) -> Interruption | None:
        """Deleting, evicting and draining all come as TERM, and the Job then makes another pod."""
        pod = f"pod {os.uname().nodename} on {os.environ.get('LAUNCH_MACHINE')}"
        summary = f"{pod} was deleted, evicted or preempted"
        return Interruption("preempted", summary, requeue=True, only_this_node=True)


def _jobs_among(objects: list[Object]) -> list[Object]:
    return [each for each in objects if each["kind"] == "Job"]


@hookimpl
def launch_providers() -> list[Provider]:
    return [Kubernetes()]
