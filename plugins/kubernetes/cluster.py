"""A job that has been submitted: follow it, reach its pods, and remove it."""

import dataclasses
import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from launcher.hookspecs import LaunchError, Report, Route, Status, Submission, shipping

from . import keeper, manifest
from .details import CachedDetails
from .kubectl import Kubectl, NoAnswer, tries
from .lost import LostPods
from .patching import MAIN, RESULTS
from .pods import Pod
from .status import Past, Snapshot, judge

T = TypeVar("T")
_SHORTEST_PAUSE, _LONGEST_PAUSE_IF_SOON, _LONGEST_PAUSE = 0.5, 2, 10
_BEFORE_NOTING_AGAIN = 5
_ENTER = f'[ -e "$0" ] || {shipping.PREPARING}; until [ -e "$0" ]; do sleep 0.1; done; exec sh "$0"'
"""Shell that is given the way in, which appears when the setup lines have run."""
_LOG_IS_GONE = re.compile(r'in pod "[^"]*" is terminated|unable to retrieve container logs')
_POD_HAS_ENDED = re.compile(
    r'pods "[^"]*" not found|container not found|in a completed pod|with exit code 137'
)


class KubernetesJob(Submission):
    def __init__(self, handle: Mapping[str, Any], detached: bool = False, company: int = 1) -> None:
        """`company` is how many jobs this client follows."""
        self.handle, self.detached = handle, detached
        self.name: str = handle["name"]
        self.label = f"Kubernetes job {self.name}"
        self.selector = f"--selector={manifest.LABEL}={self.name}"
        self.kubectl = Kubectl(tuple(handle["kubectl"]), handle["server"])
        self.details = CachedDetails(self.kubectl)
        self.lost = LostPods(self.kubectl, handle["min_nodes"], handle["spares"])

        self.least_pause = _SHORTEST_PAUSE * company
        self.asked_at, self.changed_at = -math.inf, time.monotonic()
        self.status = Status("pending")
        self.snapshot = Snapshot((), ())
        """The last reply that could be read."""
        self.is_snapshot_current = False
        self.fates: dict[str, tuple[Pod, str]] = {}
        self.has_existed = self.has_started = False
        self.is_cancelled = self.is_removed = False

        self.first_attempt: int = handle["first_attempt"]
        self.attempts = self.attempts_noted = self.first_attempt
        self.note_again_at = -math.inf
        self.avoided: set[str] = set()
        self.told: set[str] = set()
        self.said: list[str] = []

    def tell(self, message: str) -> None:
        """Put a line on the user's console, unless it has been there."""
        if message not in self.told:
            self.told.add(message)
            self.said.append(message)

    def messages(self) -> list[str]:
        said, self.said = self.said, []
        return said

    # What it is doing.

    def poll(self, soon: bool) -> Status:
        now = time.monotonic()
        # The longer nothing has changed, the less often we ask.
        pause = min((now - self.changed_at) / 4, _LONGEST_PAUSE)
        if soon:
            pause = min(pause, _LONGEST_PAUSE_IF_SOON)
        if now - self.asked_at >= max(pause, self.least_pause):
            self._look()
        return self.status

    def _look(self) -> None:
        """Even a job that has ended is asked about, because its pods can go at any time."""
        before = (self.status, self.routes())
        try:
            self._read(Snapshot.of(self.kubectl.get("jobs,pods", self.selector)))
        except NoAnswer as error:
            self._without_an_answer(str(error))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._without_an_answer(f"kubectl printed an object that cannot be read ({error!r})")
        self.asked_at = time.monotonic()
        if (self.status, self.routes()) != before:
            self.changed_at = self.asked_at

    def _has_surely_ended(self) -> bool:
        """A Job that we have never seen may be one that is still being created."""
        return self.status.state == "ended" and self.has_existed

    def _without_an_answer(self, problem: str) -> None:
        self.is_snapshot_current = False
        if not self._has_surely_ended():
            self.status = Status("unknown", f"cannot ask the cluster: {problem}")

    def _read(self, now: Snapshot) -> None:
        """Raises if the reply proves nothing, and then leaves the status and the pods alone."""
        if now.jobs:
            if not self.has_existed:
                self.status = Status("pending")
            self.has_existed = True
            self._tell_about_pods(now)
        elif not self.has_existed:
            self._check_it_is_the_same_cluster()
        self.has_started = self.has_started or bool(now.answering)
        if not self._has_surely_ended():
            has_run = self.attempts > self.first_attempt
            fates, nodes = list(self.fates.values()), self.handle["nodes"]
            past = Past(fates, self.has_started, has_run, self.has_existed, nodes)
            self.status = judge(self.label, now, past, self.details)
        self.snapshot, self.is_snapshot_current = now, True

    def _check_it_is_the_same_cluster(self) -> None:
        """Different kubeconfigs often give their contexts the same name, such as `default`."""
        if not self.kubectl.server:
            return
        server = self.kubectl.current_server()
        if server != self.kubectl.server:
            raise NoAnswer(
                f"the job was submitted to {self.kubectl.server}, and kubectl now talks to "
                f"{server or 'another cluster'}. Check KUBECONFIG"
            )

    def _tell_about_pods(self, now: Snapshot) -> None:
        if self.is_cancelled:
            return  # what befalls them now is our own doing
        for pod in now.pods:
            fate = pod.fate()
            if now.is_suspended and pod.is_being_deleted:
                self.tell(f"{pod} is stopped, because the job was preempted or suspended")
            elif fate:
                self.fates[pod.name] = pod, fate
                self.tell(f"{pod} {fate}")
            if pod.is_given_up and self.lost.may_be_running_the_job(now):
                self.tell(self.lost.advice(pod))
        if not now.answering:
            return  # the status says why it is pending
        for pod in now.pods:
            if why := pod.why_pending():
                self.tell(f"{pod} is pending: {why}")
                break

    # Reaching its pods.

    @property
    def has_routes(self) -> bool:
        return True

    def routes(self) -> Sequence[Route]:
        return [self._route(pod) for pod in self.snapshot.pods if pod.may_hold_logs]

    def _route(self, pod: Pod) -> Route:
        run_dir = f"{self.handle['run_dirs']}{pod.index}"
        # Between the ends of its two containers, it cannot be asked.
        command: list[str] = []
        if pod.is_running:
            command = self._entering(pod.name, run_dir)
        elif pod.has_results:
            command = [*self.kubectl.command, "logs", pod.name, "-c", RESULTS]
        return Route(
            f"pod {pod.name}", command, run_dir, starts_itself=True, is_a_recording=pod.has_results
        )

    def _entering(self, pod: str, run_dir: str) -> list[str]:
        way_in = shipping.way_in(run_dir, self.handle["start"])
        return [
            *self.kubectl.command,
            "exec",
            "-i",
            pod,
            "-c",
            MAIN,
            "--",
            "sh",
            "-c",
            _ENTER,
            way_in,
        ]

    def file_routes(self) -> Sequence[Route]:
        """A pod ends only when it has handed its files in, so the pods are listed first."""
        pods = Snapshot.of(self._insist(lambda: self.kubectl.get("jobs,pods", self.selector))).pods
        routes = [
            dataclasses.replace(route, command=[]) if pod.is_out_of_reach else route
            for pod in pods
            if pod.is_running and not pod.is_given_up and (route := self._route(pod))
        ]
        if not (name := self.handle["keeper"]):
            return routes
        items = self._insist(
            lambda: self.kubectl.get("jobs,pods", f"--selector={keeper.LABEL}={name}")
        )
        if not items:
            self._insist(self._check_it_is_the_same_cluster)
        if keeper.may_have_run(items):
            pod, run_dir = keeper.running_pod(items), self.handle["keeper_dir"]
            command = self._entering(pod, run_dir) if pod else []
            routes.insert(0, Route(name, command, run_dir, starts_itself=True, keeps_files=True))
        return routes

    def _insist(self, ask: Callable[[], T]) -> T:
        for _ in tries():
            try:
                return ask()
            except NoAnswer as error:
                problem = error
        raise LaunchError(f"cannot ask the cluster: {problem}.")

    def remove_files(self) -> None:
        if name := self.handle["keeper"]:
            selector = f"--selector={keeper.LABEL}={name}"
            # Its claim, if it has one, goes with its Job.
            words = ("delete", "jobs,services,secrets", selector)
            if not (reply := self.kubectl.insist(*words, "--wait=false")).is_ok:
                command = self.kubectl.spelt(*words)
                self.tell(f"{name} could not be deleted: {reply.complaint}. Run `{command}`.")

    def explain(self, route: Route, complaint: str) -> str:
        last_line = complaint.strip().rpartition("\n")[2]
        if _LOG_IS_GONE.search(last_line):
            return "its machine no longer has its log"
        if _POD_HAS_ENDED.search(last_line):
            return "it has ended"
        return last_line[:300] or "kubectl ended, and did not say why"

    def is_lasting(self, route: Route, complaint: str) -> bool:
        return _LOG_IS_GONE.search(complaint) is not None

    # Helping it to go on.

    def avoid(self, host: str) -> None:
        there = [pod for pod in self.snapshot.pods if pod.machine == host]
        if not there or host in self.avoided:
            return
        self.avoided.add(host)
        marker = json.dumps(manifest.marker(self.name, there[0].raw))
        reply = self.kubectl.insist("create", "-f", "-", text=marker)
        if not reply.is_ok and "(AlreadyExists)" not in reply.err:
            self.tell(f"new pods cannot be kept off {host}: {reply.complaint}")

    def note_attempts(self, count: int) -> None:
        self.attempts = max(self.attempts, count)
        if self.attempts == self.attempts_noted or self.status.state == "ended":
            return
        if time.monotonic() < self.note_again_at:
            return
        secret, patch = manifest.attempts_note(self.name, self.attempts)
        reply = self.kubectl.call("patch", "secret", secret, "--patch", json.dumps(patch))
        if reply.is_ok or reply.is_refusal:
            self.attempts_noted = self.attempts
        else:
            self.note_again_at = time.monotonic() + _BEFORE_NOTING_AGAIN

    def tend(self) -> None:
        if not self.is_snapshot_current or self.status.state == "ended":
            return
        for line in self.lost.clear(self.snapshot):
            self.tell(line)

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
        self.is_cancelled = True
        for words in self._deletions():
            reply = self.kubectl.call(*words)
            if reply.is_refusal:
                self.tell(f"{self.label} could not be deleted: {reply.complaint}")
        self.asked_at, self.changed_at = -math.inf, time.monotonic()

    def clean_up(self) -> None:
        if self.is_removed:
            return
        for words in self._deletions():
            reply = self.kubectl.insist(*words)
            if not reply.is_ok:
                self._tell_how_to_remove(reply.complaint)
                return
        try:
            self._delete_shared_secrets()
        except NoAnswer as error:
            self.tell(f"the Secrets of the sweep could not be deleted: {error}")
            return
        self.is_removed = True

    def _deletions(self) -> list[tuple[str, ...]]:
        """They go by label, so they also find objects that were never given an owner."""
        markers = f"--selector={manifest.MARKER}={self.name}"
        # The pods go first. Deleting the Job gives them their full grace, and a kubelet does not
        # shorten one that has begun.
        return [
            ("delete", "pods", self.selector, "--grace-period=1", "--wait=false"),
            ("delete", "jobs,services,secrets", self.selector, "--wait=false"),
            ("delete", "pods", markers, "--wait=false"),
        ]

    def _tell_how_to_remove(self, problem: str) -> None:
        command = self.kubectl.spelt("delete", "jobs,services,secrets", self.selector)
        self.tell(f"{self.label} could not be deleted: {problem}. To do that, run `{command}`.")

    def _delete_shared_secrets(self) -> None:
        """Remove the Secrets of a sweep if none of its Jobs is left. Kubernetes does so too, but
        only for those that were given an owner. It raises NoAnswer."""
        if not (sweep := self.handle["sweep"]):
            return
        selector = f"--selector={manifest.SWEEP}={sweep}"
        reply = self.kubectl.insist("get", "jobs", selector, "-o", "name")
        if reply.is_ok and not reply.out.strip():
            reply = self.kubectl.insist("delete", "secrets", selector, "--wait=false")
        if not reply.is_ok:
            raise NoAnswer(reply.complaint)
