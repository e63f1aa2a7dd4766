"""The objects of a job's keeper: a small pod with no ranks, which holds the job's files.

It is a Job of its own, with its own Secrets, because it has to outlive the one that runs the ranks.
"""

import shlex
from collections.abc import Sequence

from launcher.hookspecs import Job, shipping

from . import manifest
from .options import Options
from .patching import MAIN, Object, container

LABEL = "launch/keeper"
_SOURCE = "/launch-job"
_FOR_EVER = 2**31 - 1
_KEPT_WHEN_DONE = 60
_FROM_THE_POD = ("imagePullSecrets", "securityContext", "serviceAccountName", "tolerations")
_FROM_THE_CONTAINER = ("image", "imagePullPolicy", "securityContext")
_PLATFORM = ("kubernetes.io/arch", "kubernetes.io/os")
_ON_MACHINES_WITH_DEVICES = (
    "nvidia.com/gpu.present", "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator", "k8s.amazonaws.com/accelerator",
)  # fmt: skip
_NOT_TO_BE_SCALED_AWAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def name_of(job: Job, start: int) -> str:
    return f"launch-keeper-{job.token[:12] or 'token'}-{start}"


def run_dir(job: Job) -> str:
    return shipping.node_dir(job, Options().folder, f"keeper-{job.resumed}", is_apart=True)


def claim(job: Job, options: Options) -> Object:
    """One of the cluster's default storage class."""
    name = name_of(job, job.resumed)
    size = {"requests": {"storage": options.keeper_size}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": size}
    return manifest.bare("v1", "PersistentVolumeClaim", name, {LABEL: name}) | {"spec": spec}


def objects(job: Job, options: Options, main: Object, has_own_claim: bool) -> list[Object]:
    """With its Job last. `main` is the Job that runs the ranks."""
    name = name_of(job, job.resumed)
    labels = {LABEL: name}
    found = manifest.secrets(f"{name}-agent", "agent", shipping.keeper_parcel(), labels)
    script = f"run_dir={shlex.quote(run_dir(job))}\n"
    script += shipping.keeper_script(job, options.setup, Options().folder, _SOURCE)
    files = {"immutable": True, "stringData": {"start.sh": script}}
    found.append(manifest.bare("v1", "Secret", f"{name}-start", labels) | files)
    found[-1]["data"] = {"secret": manifest.encoded(job.secret.encode())}
    pod = _pod(main, name, [each["metadata"]["name"] for each in found])
    disk: Object = {"emptyDir": {}}
    if has_own_claim or options.keeper != "auto":
        disk = {"persistentVolumeClaim": {"claimName": name if has_own_claim else options.keeper}}
    else:
        pod["metadata"]["annotations"] |= _NOT_TO_BE_SCALED_AWAY
    pod["spec"]["volumes"].append({"name": "launch", **disk})
    if has_own_claim:
        found.append(claim(job, options))
    spec = {"backoffLimit": _FOR_EVER, "ttlSecondsAfterFinished": _KEPT_WHEN_DONE, "template": pod}
    keeper = manifest.bare("batch/v1", "Job", name, labels) | {"spec": spec}
    return [*found, manifest.service(name, labels), keeper]


def _pod(main: Object, name: str, secrets: Sequence[str]) -> Object:
    """It takes from the job's own pod only what lets it run at all. A claim of the user's could be
    one that a single machine may mount, and the job would then wait for it."""
    theirs = main["spec"]["template"]
    start = f"{_SOURCE}/start.sh"
    # One that has never got as far as making its folder keeps nothing, and need not be tried again.
    shell = f'"$(command -v bash || echo sh)" {start} || [ ! -d {Options().folder}/runs ]'
    own = {
        "name": MAIN,
        **{k: v for k, v in container(theirs, MAIN).items() if k in _FROM_THE_CONTAINER},
        "command": ["sh", "-c", shell],
        "env": [
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
            {"name": "LAUNCH_MACHINE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "resources": {
            "requests": {"cpu": "10m", "memory": "64Mi"},
            "limits": {"cpu": "2", "memory": "1Gi"},
        },
        "volumeMounts": [
            {"name": "launch", "mountPath": Options().folder},
            {"name": "launch-job", "mountPath": _SOURCE, "readOnly": True},
        ],
    }
    spec = {key: value for key, value in theirs["spec"].items() if key in _FROM_THE_POD}
    user = own.get("securityContext", {}).get("runAsUser")
    if user := user or spec.get("securityContext", {}).get("runAsUser"):
        spec["securityContext"] = {"fsGroup": user, **spec.get("securityContext", {})}
    selector = theirs["spec"].get("nodeSelector", {})
    if platform := {key: selector[key] for key in _PLATFORM if key in selector}:
        spec["nodeSelector"] = platform
    sources = [{"secret": {"name": each}} for each in secrets]
    spec |= {
        "restartPolicy": "OnFailure",
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "affinity": _away_from_the_ranks(main["metadata"]["name"]),
        "containers": [own],
        "volumes": [{"name": "launch-job", "projected": {"sources": sources}}],
    }
    annotations = dict(theirs["metadata"].get("annotations", {}))
    return {"metadata": {"labels": {LABEL: name}, "annotations": annotations}, "spec": spec}


def _away_from_the_ranks(job: str) -> Object:
    """If it can be: on a machine that is not lost with them, and that has no costly devices."""
    apart = {
        "labelSelector": {"matchLabels": {manifest.LABEL: job}},
        "topologyKey": "kubernetes.io/hostname",
    }
    plain = [{"key": key, "operator": "DoesNotExist"} for key in _ON_MACHINES_WITH_DEVICES]
    return {
        "podAntiAffinity": {_PREFERRED: [{"weight": 100, "podAffinityTerm": apart}]},
        "nodeAffinity": {_PREFERRED: [{"weight": 100, "preference": {"matchExpressions": plain}}]},
    }


def may_have_run(items: Sequence[Object]) -> bool:
    """Given its Job and its pods: whether it can be keeping anything."""
    job = next((each for each in items if each["kind"] == "Job"), None)
    if job is None or job.get("status", {}).get("succeeded"):
        return False
    phases = {each.get("status", {}).get("phase") for each in items if each["kind"] == "Pod"}
    return bool(job.get("status", {}).get("failed") or phases - {"Pending", "Succeeded"})


def running_pod(items: Sequence[Object]) -> str | None:
    for each in items:
        if each["kind"] == "Pod" and "deletionTimestamp" not in each["metadata"]:
            if each.get("status", {}).get("phase") == "Running":
                return str(each["metadata"]["name"])
    return None
