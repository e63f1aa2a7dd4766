"""backend=ssh"""

import dataclasses
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.hookspecs import (
    Backend,
    Config,
    Job,
    LaunchError,
    Placement,
    Provider,
    Route,
    Size,
    Status,
    Submission,
    Words,
    hookimpl,
    option,
    shipping,
)

from . import gcloud, hosts, logind, problems

# No prompt is ever answered, so a host key that is not known is refused.
_SETTINGS = (
    "BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=3",
    "ClearAllForwardings=yes", "RemoteCommand=none",
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    hosts: list[str] = option([], "ssh: hosts, ranges like `node[1-8]`, or the path of a hostfile.")
    hostfile: str | None = option(None, "ssh: a DeepSpeed or MPI hostfile.")
    tpu: str | None = option(None, "ssh: a Cloud TPU, whose workers are the hosts.")
    zone: str | None = option(None, "ssh: that TPU's zone; by default gcloud's.")
    project: str | None = option(None, "ssh: that TPU's project; by default gcloud's.")
    internal_ip: bool = option(False, "ssh: reach that TPU by its internal addresses.")
    ssh: Words = option(["ssh"], "ssh: the command, with any options, like `ssh -p 2222`.")
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.")
    folder: str = option("~/.launch", "Where a node keeps the code, logs and the job's files.")
    max_code_mb: float = option(200, "The most code to send; 0 runs in job.cwd.")
    max_fetch: Size = option(
        5 * 10**9, "The most of the job's files to fetch unasked, like `20GB`."
    )
    detach: bool = option(False, "Return as soon as the job has been handed over.")

    def cloud_tpu(self) -> gcloud.Tpu | None:
        if not self.tpu:
            return None
        return gcloud.Tpu(self.tpu, self.zone, self.project, self.internal_ip)


class SshJob(Submission):
    """The hosts have no scheduler, so all that is known of the job comes by its routes."""

    def __init__(
        self, handle: Mapping[str, Any], scripts: Sequence[str], detached: bool = False
    ) -> None:
        """Each host's bash is given one of `scripts`. They are kept out of the handle, because
        setup lines can hold secrets, and a later command must not run them."""
        self.handle, self.detached = handle, detached
        names = [node["host"] for node in handle["nodes"]]
        self.label = f"the job on {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
        self._routes = [
            Route(
                node["host"],
                [*handle["ssh"], *node["options"], node["host"], "exec bash"],
                node["run_dir"],
                script,
                Placement(processes=node["slots"], replaces="nothing"),
            )
            for node, script in zip(handle["nodes"], scripts, strict=True)
        ]

    def poll(self, soon: bool) -> Status:
        return Status("unknown")

    def cancel(self) -> None:
        pass

    def routes(self) -> Sequence[Route]:
        return self._routes

    def explain(self, route: Route, complaint: str) -> str | None:
        known = problems.explain(complaint, self.handle["tpu_login"])
        return known or super().explain(route, complaint)

    def is_lasting(self, route: Route, complaint: str) -> bool:
        return problems.is_lasting(complaint)


class Ssh(Backend):
    name = "ssh"
    summary = "Send the code to hosts that you can log in to, and run it there."
    options = Options
    remote = True
    node_keys = ("setup",)

    def complete(self, config: Config, given: frozenset[str]) -> Config:
        options, topology = self.settings(config), config.topology
        entries = options.hosts or []
        if options.hostfile and not entries:
            entries = [os.path.abspath(os.path.expanduser(options.hostfile))]
        if not entries and (tpu := options.cloud_tpu()):
            entries = gcloud.workers(tpu)
        if not (found := hosts.read(entries)):
            raise LaunchError(
                "backend=ssh needs hosts. Set backend.hosts=[node1,node2], backend.hostfile or "
                "backend.tpu."
            )
        if "topology.nodes" not in given:
            topology = dataclasses.replace(
                topology, nodes=str(max(1, len(found) - topology.spares))
            )
        if len(found) < topology.min_nodes + topology.spares:
            spares = f" with topology.spares={topology.spares}" if topology.spares else ""
            raise LaunchError(
                f"topology.nodes is {topology.nodes}{spares}, and there are {len(found)} hosts. "
                "Add hosts, or ask for fewer."
            )
        if "topology.spares" not in given:
            topology = dataclasses.replace(topology, spares=max(0, len(found) - topology.max_nodes))
        found = found[: topology.all_nodes]
        # A stored config has both the hosts' own slots, and the first host's as the topology's.
        is_stored = (
            list(map(str, found)) == entries and found[0].slots == topology.processes_per_node
        )
        if "topology.processes_per_node" in given and not is_stored:
            found = [hosts.Host(each.name) for each in found]
        elif found[0].slots:
            topology = dataclasses.replace(topology, processes_per_node=found[0].slots)
        extra = config.backend.extra | {"hosts": list(map(str, found))}
        backend = dataclasses.replace(config.backend, extra=extra)
        return dataclasses.replace(config, topology=topology, backend=backend)

    def cautions(self, config: Config) -> Iterator[str]:
        if line := logind.caution():
            yield line

    def code_limit(self, config: Config) -> float:
        return float(self.settings(config).max_code_mb)

    def fetch_limit(self, config: Config) -> int | None:
        limit: int | None = self.settings(config).max_fetch
        return limit

    def stage_code(self, job: Job) -> Job:
        return dataclasses.replace(job, earlier_folders=f"*-{job.token[:8]}.[0-9]*")

    def queues(self, job: Job) -> bool:
        return False  # the jobs of a sweep would all want the same devices

    def _handle(self, job: Job, logins: Mapping[str, gcloud.Login]) -> dict[str, Any]:
        options = self.settings(job.config)
        ssh = [*options.ssh, "-T", *(f"-o{setting}" for setting in _SETTINGS)]
        nodes, times_listed = [], Counter[str]()
        for entry in options.hosts:
            (host,) = hosts.in_line(entry)
            run_dir = shipping.node_dir(job, options.folder, host.name)
            times_listed[run_dir] += 1
            if times_listed[run_dir] > 1:
                run_dir += f"+{times_listed[run_dir]}"
            login = _login_options(host.name, logins)
            nodes.append(
                {"host": host.name, "options": login, "slots": host.slots, "run_dir": run_dir}
            )
        tpu_login = ""
        if tpu := options.cloud_tpu():
            tpu_login = shlex.join(tpu.login_command())
        return {"ssh": ssh, "nodes": nodes, "start": job.resumed, "tpu_login": tpu_login}

    def _first_scripts(self, job: Job) -> list[str]:
        """What gives each host the job."""
        scripts: dict[int, str] = {}
        for nodes, own in job.kinds_of_node():
            options = self.settings(own.config)
            script = shipping.route_script(own, options.setup, options.folder)
            scripts |= dict.fromkeys(nodes, logind.LEAVE_THE_LOGIN + script)
        return [scripts[node] for node in range(len(self.settings(job.config).hosts))]

    def describe(self, job: Job) -> str:
        routes = SshJob(self._handle(job, {}), self._first_scripts(job)).routes()
        lines = [f"# It {job.shipment}."]
        if self.settings(job.config).tpu:
            lines.append("# gcloud adds each worker's user, key and host key when the job starts.")
        for number, route in enumerate(routes):
            spare = ", a spare" if number >= job.config.topology.max_nodes else ""
            lines.append(f"{shlex.join(route.command)}  # in {route.run_dir}{spare}")
        for nodes, own in job.kinds_of_node():
            roles = ", ".join(own.config.roles_here)
            which = f"Each host of {roles}" if roles else "Each"
            lines.append(f"# {which} is given this on stdin, with its own run_dir:")
            lines.append(routes[nodes[0]].input)
        return "\n".join(lines)

    def submit(self, job: Job, earlier: list[Submission]) -> Submission:
        options = self.settings(job.config)
        if not options.ssh or not shutil.which(options.ssh[0]):
            raise LaunchError("backend=ssh needs ssh on PATH. Install it, or set backend.ssh.")
        logins = {}
        if tpu := options.cloud_tpu():
            logins = gcloud.logins(tpu)
        return SshJob(self._handle(job, logins), self._first_scripts(job), options.detach)

    def attach(self, handle: Mapping[str, Any]) -> Submission:
        # In braces, so that bash reads it all first, and leaves none of it on the relay's stdin.
        script = "{\n" + shipping.way_in_script(handle["start"]) + "}\n"
        return SshJob(handle, [script] * len(handle["nodes"]))


def _login_options(host: str, logins: Mapping[str, gcloud.Login]) -> list[str]:
    """What ssh needs for a host that is a TPU's worker. A user that the host names is kept."""
    user, _, address = host.rpartition("@")
    if not (login := logins.get(address)):
        return []
    return [*login.options, "-l", user or login.user]


@hookimpl
def launch_providers() -> list[Provider]:
    return [Ssh()]
