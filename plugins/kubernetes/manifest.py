"""The objects for a job, as a pure function of it: an Indexed Job, a headless Service, Secrets.

Roles whose pods differ, as in their image, have a Job each.
"""

import base64
import hashlib
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence

from launcher.hookspecs import Config, Job, LaunchError, shipping

from .options import Options
from .patching import MAIN, RESULTS, Object, container, patched

LABEL, MARKER, SWEEP = "launch/run", "launch/avoided-by", "launch/sweep"
NODES = "launch/nodes"
"""An annotation of the pods of a job that has several Jobs: the node rank for each index."""
QUEUE = "kueue.x-k8s.io/queue-name"
PORT = 29400
_SCRATCH, _SOURCE = "/launch", "/launch-job"
_PIPE = f"{_SCRATCH}/results"
_PIECE = 900_000  # a Secret holds at most 1 MiB
_KEPT_UNCOLLECTED = 7 * 24 * 3600
_FAILURES = "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_Settings = Callable[[Config], Options]


def name_of(job: Job) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", (job.config.job.name or "").lower())[:30].strip("-")
    mark = hashlib.sha256(os.fsencode(f"{job.run_dir} {job.run_id}")).hexdigest()[:8]
    name = f"launch-{stem}-{mark}" if stem else f"launch-{mark}"
    return f"{name}-r{job.resumed}" if job.resumed else name


def run_dirs(job: Job, options: Options) -> str:
    """A pod's run directory is this and its index."""
    return shipping.node_dir(job, options.folder, "pod-")


def sweep_of(jobs: Sequence[Job]) -> str:
    """The value of the label `SWEEP` for jobs that are submitted together. Empty for one job."""
    if len(jobs) == 1:
        return ""
    return name_of(jobs[0])


def objects(jobs: Sequence[Job], settings: _Settings) -> list[list[Object]]:
    """For each job, the objects to create, with its Jobs last. Jobs that send the same files share
    their Secrets, which come with the first of them."""
    found: list[list[Object]] = []
    stored: dict[bytes, list[str]] = {}
    sweep = sweep_of(jobs)
    for job in jobs:
        name, sources, batch = name_of(job), [], []
        for part, data in shipping.parcels(job).items():
            if data not in stored:
                # Only a Secret that no other job can need is deleted by this job's label.
                labels = {LABEL: name}
                if sweep and part != "order":
                    labels = {SWEEP: sweep}
                pieces = secrets(f"{name}-{part}", part, data, labels)
                stored[data] = [each["metadata"]["name"] for each in pieces]
                batch += pieces
            sources += stored[data]
        script = bare("v1", "Secret", f"{name}-start", {LABEL: name})
        script |= {"immutable": True, "stringData": {"start.sh": _script(job, settings, name)}}
        note_name, note = attempts_note(name, job.first_attempt)
        attempts = bare("v1", "Secret", note_name, {LABEL: name}) | note
        mounted = [f"{name}-start", note_name, *sources]
        batch += [script, attempts, service(name, {LABEL: name})]
        batch += _jobs(job, settings, mounted, sweep)
        found.append(batch)
    return found


def attempts_note(name: str, count: int) -> tuple[str, Object]:
    """The name and the content of the Secret that tells new pods how many attempts there were."""
    return f"{name}-attempts", {"stringData": {"attempts": str(count)}}


def secrets_of(job: Object) -> list[str]:
    volumes = job["spec"]["template"]["spec"]["volumes"]
    sources = next(each for each in volumes if each["name"] == "launch-job")["projected"]["sources"]
    return [each["secret"]["name"] for each in sources]


def bare(version: str, kind: str, name: str, labels: dict[str, str]) -> Object:
    labels = {"app.kubernetes.io/managed-by": "launch", **labels}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def secrets(name: str, part: str, data: bytes, labels: dict[str, str]) -> list[Object]:
    found = []
    for number, at in enumerate(range(0, len(data), _PIECE)):
        piece = {f"{part}.{number:03}": encoded(data[at : at + _PIECE])}
        secret = bare("v1", "Secret", f"{name}-{number}", labels)
        found.append(secret | {"immutable": True, "data": piece})
    return found


def _script(job: Job, settings: _Settings, name: str) -> str:
    folder = shlex.quote(run_dirs(job, settings(job.config)))
    lines = [
        f"# It {job.shipment}.".replace("\n", " "),
        f"mkfifo {_PIPE} 2>/dev/null; exec 9>{_PIPE}",
        f"export LAUNCH_SERVICE={name}",
        # It is read once, because the file changes while the pod runs.
        f"export LAUNCH_EARLIER_ATTEMPTS=$(cat {_SOURCE}/attempts)",
    ]
    starts = {}
    for nodes, own in job.kinds_of_node():
        options = settings(own.config)
        starts[nodes] = f"run_dir={folder}$JOB_COMPLETION_INDEX\n"
        starts[nodes] += shipping.resident_script(own, options.setup, options.folder, _SOURCE)
    if len(starts) == 1:
        return "\n".join([*lines, *starts.values()])
    lines += [
        "# Each Job counts its own pods. From here on, this is the node rank.",
        'set -- $LAUNCH_NODES; shift "$JOB_COMPLETION_INDEX"; JOB_COMPLETION_INDEX=$1; set --',
        'case "$JOB_COMPLETION_INDEX" in',
        *(f"{'|'.join(map(str, nodes))})\n{start};;" for nodes, start in starts.items()),
        "esac\n",
    ]
    return "\n".join(lines)


def service(name: str, labels: dict[str, str]) -> Object:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    return bare("v1", "Service", name, labels) | {"spec": spec}


def _jobs(job: Job, settings: _Settings, mounted: list[str], sweep: str) -> list[Object]:
    """One for each shape of pod. The first has the job's name, and node 0."""
    kinds, options = job.kinds_of_node(), settings(job.config)
    if options.queue and all(
        each.node_keys.keys() <= {"setup"} for each in job.config.roles.values()
    ):
        kinds = [(nodes, job) for nodes, _ in kinds]  # so that all pods are alike
    pods: list[Object] = []
    nodes_of: dict[int, list[int]] = {}
    for nodes, own in kinds:
        pods.append(_patched_pod(own, settings(own.config), options.patch, mounted))
        nodes_of.setdefault(pods.index(pods[-1]), []).extend(nodes)
    if options.queue and len(nodes_of) > 1:
        raise LaunchError(
            "Kueue would admit roles whose pods differ one by one, so that some could hold devices "
            "while others wait. Leave out backend.queue, or let roles differ only in backend.setup."
        )
    found = []
    for number, ranks in nodes_of.items():
        if len(kinds) > 1:
            _give_node_ranks(pods[number], sorted(ranks))
        found.append(_job(job, options, pods[number], len(ranks), sweep))
        if number:
            found[-1]["metadata"]["name"] += f"-k{number}"
    return found


def _patched_pod(job: Job, options: Options, jobs_patch: Object, mounted: list[str]) -> Object:
    """A role's patch is applied after the job's."""
    patches = [jobs_patch] if options.patch == jobs_patch else [jobs_patch, options.patch]
    if job.resource.not_on_kubernetes:
        raise LaunchError(job.resource.not_on_kubernetes)
    has_a_selector = any("nodeSelector" in each.get("spec", each) for each in patches)
    if job.resource.lacking and not has_a_selector:
        raise LaunchError(job.resource.lacking)
    return patched(_pod(job, options, name_of(job), mounted), *patches)


def _give_node_ranks(pod: Object, ranks: list[int]) -> None:
    text, main = " ".join(map(str, ranks)), container(pod, MAIN)
    pod["metadata"]["annotations"] = pod["metadata"].get("annotations", {}) | {NODES: text}
    main["env"] = [*main.get("env", ()), {"name": "LAUNCH_NODES", "value": text}]


def _job(job: Job, options: Options, pod: Object, nodes: int, sweep: str) -> Object:
    name = name_of(job)
    labels = {LABEL: name}
    if options.queue:
        labels[QUEUE] = options.queue
    if sweep:
        labels[SWEEP] = sweep
    # A pod whose run has failed is not replaced. FailJob would also delete the other pods, with
    # the logs that they have yet to hand in.
    run_failed = {"containerName": MAIN, "operator": "In", "values": [shipping.RUN_FAILED]}
    spec = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimitPerIndex": options.max_replacements + job.config.restart.max,
        "podFailurePolicy": {"rules": [{"action": "FailIndex", "onExitCodes": run_failed}]},
        "podReplacementPolicy": "Failed",
        "ttlSecondsAfterFinished": _KEPT_UNCOLLECTED,
        **({"suspend": True} if options.queue else {}),
        "template": pod,
    }
    return bare("batch/v1", "Job", name, labels) | {"spec": spec}


def _pod(job: Job, options: Options, name: str, mounted: list[str]) -> Object:
    volumes: dict[str, tuple[Object, Object]] = {
        "launch": ({"emptyDir": {}}, {"mountPath": _SCRATCH}),
        "launch-job": (
            {"projected": {"sources": [{"secret": {"name": each}} for each in mounted]}},
            {"mountPath": _SOURCE, "readOnly": True},
        ),
        "shm": (
            {
                "emptyDir": {
                    "medium": "Memory",
                    **({"sizeLimit": options.shm} if options.shm else {}),
                }
            },
            {"mountPath": "/dev/shm"},
        ),
        **{f"volume-{number}": _volume(text) for number, text in enumerate(options.volumes)},
    }
    mounts = [{"name": key, **mount} for key, (_, mount) in volumes.items()]
    start = f"{_SOURCE}/start.sh"
    main = {
        "name": MAIN,
        "image": options.image,
        "command": ["sh", "-c", f"command -v bash >/dev/null && exec bash {start}; . {start}"],
        "env": [
            {"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for key, path in (("LAUNCH_MACHINE", "spec.nodeName"), ("LAUNCH_FAILURES", _FAILURES))
        ],
        "resources": _resources(job, options),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # Its log outlasts the pod's files, and holds the run for a client that was not attached.
    results = {
        "name": RESULTS,
        "image": options.image,
        "command": ["sh", "-c", f"mkfifo {_PIPE} 2>/dev/null; exec cat {_PIPE}"],
        "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "200m", "memory": "64Mi"}},
        "volumeMounts": mounts[:1],
    }
    spec = {
        "restartPolicy": "Never",
        "subdomain": name,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(job.config.time_to_stop) + 15,
        **({"nodeSelector": job.resource.node_labels} if job.resource.node_labels else {}),
        "containers": [main, results],
        "volumes": [{"name": key, **source} for key, (source, _) in volumes.items()],
    }
    if job.resource.pool_label and job.config.topology.all_nodes > 1:
        spec["affinity"] = _in_one_pool(name, job.resource.pool_label)
    annotations = {"kubectl.kubernetes.io/default-container": MAIN}
    return {"metadata": {"labels": {LABEL: name}, "annotations": annotations}, "spec": spec}


def _in_one_pool(name: str, pool_label: str) -> Object:
    """The affinity that puts all the job's pods in the pool of the first to be scheduled. Other
    jobs are kept out of it, because two that each held half a pool would both wait for ever."""
    ours = {"matchLabels": {LABEL: name}}
    others = {
        "matchExpressions": [
            {"key": LABEL, "operator": "Exists"},
            {"key": LABEL, "operator": "NotIn", "values": [name]},
        ]
    }
    return {
        "podAffinity": {_REQUIRED: [{"labelSelector": ours, "topologyKey": pool_label}]},
        "podAntiAffinity": {_REQUIRED: [{"labelSelector": others, "topologyKey": pool_label}]},
    }


def marker(name: str, pod: Object) -> Object:
    """An idle pod that keeps the job's new pods off the machine of `pod`. A Job's template cannot
    be changed, but the scheduler heeds the anti-affinity of pods that are there already."""
    spec, mark = pod["spec"], hashlib.sha256(pod["spec"]["nodeName"].encode()).hexdigest()[:6]
    idle = {"name": "idle", "command": ["sleep", "2000000000"]}
    for key, value in container(pod, RESULTS).items():
        if key in ("image", "imagePullPolicy", "env", "resources", "securityContext"):
            idle[key] = value
    apart = {
        "labelSelector": {"matchLabels": {LABEL: name}},
        "topologyKey": "kubernetes.io/hostname",
    }
    found = bare("v1", "Pod", f"{name}-avoid-{mark}", {MARKER: name})
    owners = pod["metadata"]["ownerReferences"]
    found["metadata"]["ownerReferences"] = [
        {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")} for owner in owners
    ]
    found["spec"] = {
        **{
            key: spec[key]
            for key in ("nodeName", "imagePullSecrets", "securityContext")
            if key in spec
        },
        "affinity": {"podAntiAffinity": {_REQUIRED: [apart]}},
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
        "containers": [idle],
    }
    return found


def _volume(text: str) -> tuple[Object, Object]:
    parts = re.fullmatch(r"([^:]+):(/[^:]*)(:ro)?", text)
    if not parts:
        raise LaunchError(
            f"backend.volumes has {text!r}. Write CLAIM:/mount or /host/path:/mount, with :ro if "
            "you like. Other kinds of volume go in backend.patch."
        )
    source: Object = {"persistentVolumeClaim": {"claimName": parts[1]}}
    if parts[1].startswith("/"):
        source = {"hostPath": {"path": parts[1]}}
    return source, {"mountPath": parts[2], **({"readOnly": True} if parts[3] else {})}


def _resources(job: Job, options: Options) -> Object:
    topology, limits, requests = job.config.topology, {}, {}
    processes = (
        topology.processes_per_node if isinstance(topology.processes_per_node, int) else None
    )
    devices = job.config.accelerator.count or (processes and job.config.devices_for(processes))
    if job.resource.kubernetes:
        if not devices:
            raise LaunchError(
                "with processes_per_node=auto, Kubernetes must be told how many devices to give "
                "each pod. Set accelerator.count."
            )
        limits[job.resource.kubernetes] = str(devices)
    if options.memory:
        limits["memory"] = options.memory
    if options.cpus_per_process:
        requests["cpu"] = f"{options.cpus_per_process * (processes or devices or 1):g}"
    return {key: each for key, each in (("limits", limits), ("requests", requests)) if each}
