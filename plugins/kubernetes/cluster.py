"""Talk to Kubernetes about a job that was submitted, through kubectl."""

import dataclasses
import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.hookspecs import Report, Route, Status, Submission

from . import manifest
from .patching import MAIN, RESULTS
from .pods import Pod

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_FOR_AN_IMAGE = 20
"""For how long a pull may keep failing."""
_BEFORE_LOOKING_AT_EVENTS = 5


def call(
    kubectl: Sequence[str], *words: str, text: str = "", timeout: float | None = 30
) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            [*kubectl, *words],
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # Ctrl-C must not leave it unknown what was created
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(words, 127, "", str(error))


def complaint(done: "subprocess.CompletedProcess[str]") -> str:
    return done.stderr.strip().rpartition("\n")[2][:600]


class KubernetesJob(Submission):
    def __init__(self, handle: Mapping[str, Any], detached: bool = False, company: int = 1) -> None:
        """`company` is how many jobs this client follows."""
        self.handle, self.detached = handle, detached
        self.name, self.kubectl = handle["name"], handle["kubectl"]
        self.label = f"Kubernetes job {self.name}"
        self.least_pause = _SHORTEST_PAUSE * company
        self.began, self.asked_at, self.changed_at = time.monotonic(), -float("inf"), 0.0
        self.status = Status("pending")
        self.pods: dict[int, Pod] = {}
        self.fates: dict[str, tuple[Pod, str]] = {}
        self.pull_failed_at: float | None = None
        self.told: set[str] = set()
        self.avoided: set[str] = set()
        self.said: list[str] = []
        self.is_unreachable = self.is_deleted = False

    # What it is doing.

    def poll(self, soon: bool) -> Status:
        now = time.monotonic()
        pause = min((now - self.changed_at) / 4, _LONGEST_PAUSE / 5 if soon else _LONGEST_PAUSE)
        if self.status.state != "ended" and now - self.asked_at >= max(pause, self.least_pause):
            self._look()
        return self.status

    def _look(self) -> None:
        selector = f"--selector={manifest.LABEL}={self.name}"
        done = call(
            self.kubectl, "get", "jobs,pods", selector, "-o", "json", "--request-timeout=10s"
        )
        self.asked_at = time.monotonic()
        if done.returncode:
            if not self.is_unreachable:
                self.said.append(
                    f"cannot reach the cluster: {complaint(done)}. The job does not depend on "
                    "that, and we keep trying."
                )
            self.is_unreachable = True
            return
        items, before = json.loads(done.stdout)["items"], (self.status, self.routes())
        pods = sorted(
            (Pod(each) for each in items if each["kind"] == "Pod"), key=lambda p: p.age_order
        )
        self.is_unreachable, self.pods = False, {pod.index: pod for pod in pods}
        for pod in pods if not self.is_deleted else ():
            if fate := pod.fate():
                self.fates[pod.name] = pod, fate
                self._tell(f"{pod} {fate}")
        self.status = self._judge(next((each for each in items if each["kind"] == "Job"), None))
        if (self.status, self.routes()) != before or not self.changed_at:
            self.changed_at = self.asked_at

    def _tell(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            self.said.append(message)

    def _judge(self, job: dict[str, Any] | None) -> Status:
        if job is None:
            return Status("ended", f"{self.label} was deleted", "cancelled")
        conditions = {
            c["type"]: c for c in job["status"].get("conditions", ()) if c["status"] == "True"
        }
        pods = list(self.pods.values())
        if hopeless := self._why_hopeless(pods):
            return Status("ended", hopeless, "start_failed")
        if "Complete" in conditions:
            return Status("ended")
        if "Failed" in conditions:
            return self._failure(conditions["Failed"].get("message", ""))
        pending = next(((pod, why) for pod in pods if (why := pod.why_pending())), None)
        if any(pod.is_running or pod.has_ended for pod in pods):
            if pending:
                self._tell(f"{pending[0]} is pending: {pending[1]}")
            return Status("running")
        if job["spec"].get("suspend"):
            queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
            return Status(
                "pending", f"it waits in the Kueue queue {queue}" if queue else "suspended"
            )
        return Status(
            "pending", pending[1] if pending else self._warning() or "its pods are starting"
        )

    def _why_hopeless(self, pods: list[Pod]) -> str | None:
        for pod in pods:
            if why := pod.why_hopeless():
                return f"{pod} cannot start: {why}"
        if not (unpulled := [pod for pod in pods if pod.cannot_pull]):
            return None
        self.pull_failed_at = self.pull_failed_at or self.asked_at
        if self.asked_at - self.pull_failed_at < _FOR_AN_IMAGE or any(p.is_running for p in pods):
            return None
        why = unpulled[0].why_pending()
        return f"{unpulled[0]} cannot start: {why}. Check backend.image, and any imagePullSecrets."

    def _failure(self, message: str) -> Status:
        for pod, fate in reversed(self.fates.values()):
            return Status(
                "ended", f"{pod} {fate}", "out_of_memory" if pod.is_out_of_memory else "node_lost"
            )
        return Status("ended", f"{self.label} failed: {message}")

    def _warning(self) -> str | None:
        """Only events say why a pod was not made, as for a quota, or why a volume is missing."""
        if self.asked_at - self.began < _BEFORE_LOOKING_AT_EVENTS and self.pods:
            return None
        done = call(self.kubectl, "get", "events", "--field-selector=type=Warning", "-o", "json")
        events = [] if done.returncode else json.loads(done.stdout)["items"]
        ours = [
            each for each in events if each["involvedObject"].get("name", "").startswith(self.name)
        ]
        last = max(ours, key=lambda each: each.get("lastTimestamp") or "", default=None)
        return last and f"{last['reason']}: {last['message']}"

    def messages(self) -> list[str]:
        said, self.said = self.said, []
        return said

    # Reaching its pods.

    def routes(self) -> Sequence[Route]:
        return [self._route(index, self.pods.get(index)) for index in range(self.handle["nodes"])]

    def _route(self, index: int, pod: Pod | None) -> Route:
        run_dir = manifest.run_dir(self.name, self.handle["folder"], index)
        command: list[str] = []
        if pod and pod.is_running:
            # The file appears when the setup lines have run.
            relay = 'until [ -e "$0" ]; do sleep 0.1; done; exec sh "$0"'
            command = [*self.kubectl, "exec", "-i", pod.name, "-c", MAIN, "--"]
            command += ["sh", "-c", relay, f"{run_dir}/.relay"]
        elif pod and pod.has_results:
            command = [*self.kubectl, "logs", pod.name, "-c", RESULTS]
        return Route(f"pod {pod.name if pod else index}", command, run_dir, starts_itself=True)

    def explain(self, route: Route, complaint: str) -> str | None:
        """Pods come and go, and `poll` says why."""
        return complaint.rpartition("\n")[2] if "Forbidden" in complaint else None

    def avoid(self, host: str) -> None:
        pod = next((pod for pod in self.pods.values() if pod.machine == host), None)
        if pod and host not in self.avoided:
            self.avoided.add(host)
            marker = json.dumps(manifest.marker(self.name, pod.raw))
            done = call(self.kubectl, "create", "-f", "-", text=marker)
            if done.returncode and "AlreadyExists" not in done.stderr:
                self.said.append(f"new pods cannot be kept off {host}: {complaint(done)}")

    # Its end.

    def revise(self, report: Report) -> Report:
        cause = report.cause
        if cause is None or cause.kind != "node_lost":
            return report
        self._look()
        for pod, fate in reversed(self.fates.values()):
            if pod.machine in cause.hosts:
                cause = dataclasses.replace(cause, summary=f"{cause.summary}; {pod} {fate}")
                if pod.is_out_of_memory:
                    advice = "Raise backend.memory, or use less. /dev/shm counts too."
                    cause = dataclasses.replace(cause, kind="out_of_memory", advice=advice)
                return dataclasses.replace(report, cause=cause)
        return report

    def cancel(self) -> None:
        self.clean_up()
        self.asked_at = -float("inf")

    def clean_up(self) -> None:
        if self.is_deleted:
            return
        selector = f"--selector={manifest.LABEL}={self.name}"
        done = call(self.kubectl, "delete", "jobs,services,secrets", selector, "--wait=false")
        self.is_deleted = done.returncode == 0
        if not self.is_deleted:
            self.said.append(f"{self.label} could not be deleted: {complaint(done)}")
            return
        markers = f"--selector={manifest.MARKER}={self.name}"
        call(self.kubectl, "delete", "pods", markers, "--wait=false")
        # A pod on a machine that is lost stays until that has been dealt with.
        call(self.kubectl, "delete", "pods", selector, "--grace-period=1", "--timeout=10s")
