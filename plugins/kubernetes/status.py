"""Decide what a job is doing from one reply of the cluster. Nothing here runs kubectl."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from launcher.hookspecs import Status

from . import manifest
from .patching import Object
from .pods import Pod

_FAILED_PULLS = 3
"""So many prove that an image cannot be pulled. The kubelet makes them in about 40 s."""
_THROTTLED = re.compile(r"QPS exceeded|too ?many ?requests", re.IGNORECASE)
_GONE = (
    "Its pods are gone, and with them any logs that had not been fetched, as happens when a "
    "cluster removes idle machines"
)


class Details(Protocol):
    """What takes another call, and is asked for only of a job that is pending."""

    def warnings(self) -> list[Object]:
        """The namespace's Warning events."""

    def workloads(self, job_uid: str) -> list[Object]:
        """Kueue's Workloads for a Job."""


@dataclass(frozen=True)
class Snapshot:
    """A job's objects at one moment."""

    jobs: tuple[Object, ...]
    """There are several if the pods of its roles differ."""
    pods: tuple[Pod, ...]
    """The oldest first."""

    @classmethod
    def of(cls, items: Sequence[Object]) -> "Snapshot":
        jobs = tuple(each for each in items if each["kind"] == "Job")
        pods = (Pod(each) for each in items if each["kind"] != "Job")
        return cls(jobs, tuple(sorted(pods, key=lambda pod: pod.age_order)))

    @property
    def pods_wanted(self) -> int:
        return sum(job["spec"]["completions"] for job in self.jobs)

    @property
    def newest(self) -> dict[int, Pod]:
        """The latest pod of each index."""
        return {pod.index: pod for pod in self.pods}

    @property
    def answering(self) -> list[Pod]:
        """The pods that run on a machine which still reports to the cluster."""
        return [pod for pod in self.pods if pod.is_running and not pod.is_out_of_reach]

    @property
    def out_of_reach(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_out_of_reach]

    @property
    def is_suspended(self) -> bool:
        return any(job["spec"].get("suspend") for job in self.jobs)

    @property
    def shows_an_earlier_run(self) -> bool:
        """Whether some pod may have run the job and ended."""
        for index, newest in self.newest.items():
            pods = [pod for pod in self.pods if pod.index == index]
            if newest.earlier_failures >= len(pods):  # one has been deleted
                return True
            if any(pod.has_ended and not pod.start_failure() for pod in pods):
                return True
        return False


@dataclass(frozen=True)
class Past:
    """What the client knows from before this reply."""

    fates: Sequence[tuple[Pod, str]]
    """The latest last. Some of these pods no longer exist."""
    has_started: bool
    """A pod has been seen running."""
    has_run: bool
    """The job has begun an attempt, so its image and its setup lines have worked."""
    is_known_to_have_existed: bool
    nodes: int


def judge(label: str, now: Snapshot, past: Past, details: Details) -> Status:
    """`label` names the job in the reasons."""
    if not now.jobs:
        return _without_a_job(label, now, past)
    complete = [job for job in now.jobs if "Complete" in _conditions(job, "True")]
    failed = [job for job in now.jobs if "Failed" in _conditions(job, "True")]
    if len(complete) == len(now.jobs):
        if now.pods_wanted < past.nodes:
            return Status("ended", f"one of the Jobs of {label} was deleted", "cancelled")
        return _complete(label, now)
    if len(complete) + len(failed) == len(now.jobs):
        return _failed(label, failed[0], now, past)
    if not past.has_run and not now.shows_an_earlier_run:
        if proof := _why_a_role_is_hopeless(now, details):
            return Status("pending", proof, "start_failed", is_hopeless=True)
    if now.answering:
        return Status("running")
    if lost := now.out_of_reach:
        return Status("unknown", f"{lost[0]} is on a machine that has stopped answering")
    if any(pod.has_ended_the_run for pod in now.pods):
        return Status("running")  # Kubernetes has yet to close the Job
    if now.is_suspended:
        return Status("pending", _why_suspended(now.jobs[0], past, details))
    if not past.has_run and not now.shows_an_earlier_run:
        if proof := _why_hopeless(now, details):
            return Status("pending", proof, "start_failed", is_hopeless=True)
    return Status("pending", _why_pending(now, past, details))


def _conditions(each: Object, status: str) -> dict[str, Object]:
    conditions = each.get("status", {}).get("conditions", ())
    return {one["type"]: one for one in conditions if one["status"] == status}


# A job that has ended.


def _without_a_job(label: str, now: Snapshot, past: Past) -> Status:
    if now.answering:
        return Status("running")  # its pods have their grace to save their work
    if past.is_known_to_have_existed:
        return Status("ended", f"{label} was deleted", "cancelled")
    reason = (
        f"{label} is not in the cluster. It was never created, or someone has deleted it, or "
        "Kubernetes has, a week after it ended"
    )
    return Status("ended", reason, "cancelled")


def _complete(label: str, now: Snapshot) -> Status:
    reason = ""
    if not now.pods:
        reason = f"{label} is complete. {_GONE}"
    return Status("ended", reason, "succeeded")


def _failed(label: str, job: Object, now: Snapshot, past: Past) -> Status:
    for pod in now.pods:
        if pod.has_ended_the_run:
            # The report is in its log. What befell other pods earlier is not why the run ended.
            return Status("ended")
    for pod, fate in reversed(past.fates):
        if pod.earlier_failures < job["spec"]["backoffLimitPerIndex"]:
            continue  # it was replaced, so the Job did not fail with it
        kind = "node_lost"
        if pod.is_out_of_memory:
            kind = "out_of_memory"
        elif pod.start_failure() and not past.has_run:
            kind = "start_failed"
        return Status("ended", f"{pod} {fate}", kind)
    reason = f"{label} failed: {_conditions(job, 'True')['Failed'].get('message', '')}"
    if indexes := job["status"].get("failedIndexes"):
        reason += f" ({indexes} of {job['metadata']['name']})" if now.jobs[1:] else f" ({indexes})"
    if past.fates:
        pod, fate = past.fates[-1]
        reason += f". Before that, {pod} {fate}"
    if not now.pods:
        reason += f". Either its program failed or its pods were lost too often. {_GONE}"
    return Status("ended", reason)


# A job of which no pod runs.


def _why_suspended(job: Object, past: Past, details: Details) -> str:
    has_started = past.has_started or past.has_run or "startTime" in job.get("status", {})
    queue = job["metadata"]["labels"].get(manifest.QUEUE)
    if not queue:
        if has_started:
            return "it was preempted or suspended, and goes on when the Job is resumed"
        return "it is suspended"
    reason = f"it waits in the Kueue queue {queue}"
    for workload in details.workloads(job["metadata"]["uid"]):
        has_started = has_started or "Evicted" in _conditions(workload, "True")
        unmet = _conditions(workload, "False")
        if condition := unmet.get("QuotaReserved") or unmet.get("Admitted"):
            reason += f": {condition.get('message') or condition.get('reason')}"
    if has_started:
        return f"it was preempted or suspended, and {reason}"
    return reason


def _why_hopeless(now: Snapshot, details: Details) -> str | None:
    """Proof that no pod will ever run the job, if there is any."""
    if proof := _why_none_can_start(list(now.newest.values()), details):
        return proof
    failed = {pod.index: pod for pod in now.pods if pod.script_failure()}
    if len(failed) == now.pods_wanted:
        pod = failed[min(failed)]
        return f"{pod} cannot start: {pod.script_failure()}"
    return None


def _why_a_role_is_hopeless(now: Snapshot, details: Details) -> str | None:
    """The same for a job with several kinds of node, which needs every one of them."""
    for kind in sorted({pod.kind for pod in now.pods} - {""}):
        own = [pod for pod in now.newest.values() if pod.kind == kind]
        if proof := _why_none_can_start(own, details):
            return proof
        for pod in own:
            if pod.earlier_failures and pod.script_failure():
                return f"{pod} cannot start: {pod.script_failure()}"
    return None


def _why_none_can_start(pods: list[Pod], details: Details) -> str | None:
    advice = "Check backend.image, and any imagePullSecrets."
    placed = [pod for pod in pods if pod.machine]
    for pod in placed:
        if pod.has_no_such_image:
            return f"{pod} cannot start: {pod.why_pending()}. {advice}"
    # What follows could be the fault of one machine, so it has to hold on all.
    if placed and all(pod.is_stuck_for_good for pod in placed):
        return f"{placed[0]} cannot start: {placed[0].why_pending()}"
    if placed and all(pod.cannot_pull for pod in placed):
        if all(_failed_pulls(pod, details) >= _FAILED_PULLS for pod in placed):
            return f"{placed[0]} cannot start: {placed[0].why_pending()}. {advice}"
    return None


def _failed_pulls(pod: Pod, details: Details) -> int:
    """Only events count them. A pod keeps its reason for all of the next try, which can be long."""
    count = 0
    for event in details.warnings():
        message = event.get("message", "")
        if event["involvedObject"].get("uid") != pod.uid or _THROTTLED.search(message):
            continue
        if "Failed to pull image" in message:
            count += event.get("count") or 1
    return count


def _why_pending(now: Snapshot, past: Past, details: Details) -> str:
    newest = list(now.newest.values())
    for pod in newest:
        if why := pod.why_pending():
            return why
    # Only events say why a pod was not made, as for a quota, or why a volume is missing.
    uids = {pod.uid for pod in newest if not pod.has_ended}
    if len(uids) < now.pods_wanted:
        uids.update(job["metadata"]["uid"] for job in now.jobs)
    events = [each for each in details.warnings() if each["involvedObject"].get("uid") in uids]
    if events:
        last = max(events, key=lambda each: each.get("lastTimestamp") or "")
        return f"{last.get('reason')}: {last.get('message')}"
    if past.fates and all(pod.has_ended for pod in newest):
        return "it waits for Kubernetes to make new pods"
    return "its pods are starting"
