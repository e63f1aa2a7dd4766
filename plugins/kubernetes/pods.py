"""What the status of one pod means."""

import re
from dataclasses import dataclass

from launcher.hookspecs import shipping

from .manifest import NODES
from .patching import MAIN, RESULTS, Object

_ENDS_THE_RUN = (0, shipping.RUN_FAILED)
_OUR_EXIT_CODES = (*_ENDS_THE_RUN, shipping.REPLACE_ME)
_FIRST_SIGNAL_CODE = 129
_BEING_SET_UP = ("", "ContainerCreating", "PodInitializing")
_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff")
_NO_SUCH_IMAGE = re.compile(
    r"code = NotFound|: not found\b|manifest unknown|name unknown|repository does not exist"
    r"|no match for platform"
)
"""A registry's definite answers, as containerd and CRI-O pass them on."""
_LOST = "was lost with its machine"
_DISRUPTIONS = {
    "DeletionByTaintManager": _LOST,
    "DeletionByPodGC": _LOST,
    "EvictionByEvictionAPI": "was evicted",
    "TerminationByKubelet": "was evicted",
    "PreemptionByScheduler": "was preempted",
}


@dataclass(frozen=True)
class Pod:
    raw: Object

    # What it is.

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.raw["metadata"]["uid"])

    @property
    def index(self) -> int:
        """Its node rank."""
        index = int(self._annotations.get("batch.kubernetes.io/job-completion-index", -1))
        return int(self.kind.split()[index]) if self.kind else index

    @property
    def kind(self) -> str:
        """In a job whose roles have nodes of several kinds, it is the same for a Job's pods."""
        return str(self._annotations.get(NODES, ""))

    @property
    def earlier_failures(self) -> int:
        """How many pods of its index have failed before it."""
        return int(self._annotations.get("batch.kubernetes.io/job-index-failure-count", 0))

    @property
    def age_order(self) -> tuple[str, bool]:
        return self.raw["metadata"]["creationTimestamp"], not self.is_being_deleted

    @property
    def machine(self) -> str:
        return str(self.raw["spec"].get("nodeName", ""))

    def __str__(self) -> str:
        if self.machine:
            return f"pod {self.name} on {self.machine}"
        return f"pod {self.name}"

    # How far it has come.

    @property
    def has_started(self) -> bool:
        """Whether its script has begun. That first waits for `results` to open their pipe."""
        return self._has_started(MAIN) and self._has_started(RESULTS)

    @property
    def is_running(self) -> bool:
        """As its machine last said."""
        return self.has_started and not self.has_ended

    @property
    def has_ended(self) -> bool:
        """Its script has, or will never begin."""
        return self.is_over or bool(self._state(MAIN, "terminated"))

    @property
    def is_over(self) -> bool:
        """All its containers have ended, and Kubernetes may replace it."""
        return self._status.get("phase") in ("Succeeded", "Failed")

    @property
    def has_ended_the_run(self) -> bool:
        return self._exit_code in _ENDS_THE_RUN

    @property
    def has_results(self) -> bool:
        """Whether the log of `results` is complete."""
        return self.has_ended and bool(self._state(RESULTS, "terminated"))

    @property
    def may_hold_logs(self) -> bool:
        """False if nothing can be fetched from it: it has not come to run the job, or its
        machine has lost what it had."""
        if not self.has_started or self.script_failure():
            return False
        if self.is_being_deleted and self.is_out_of_reach:
            return False
        if self.is_over:
            results = self._state(RESULTS, "terminated")
            return bool(results) and results.get("reason") != "ContainerStatusUnknown"
        return True

    # Why it does not start.

    def why_pending(self) -> str | None:
        """None if it is not, or is only being set up."""
        if self.is_running or self.has_ended or self.is_being_deleted:
            return None
        scheduled = self._condition("PodScheduled")
        if scheduled.get("status") == "False":
            message = scheduled.get("message", "").partition(" preemption:")[0]
            return f"{scheduled.get('reason')}: {message}"
        if waiting := self._waiting:
            return f"{waiting['reason']}: {waiting.get('message', '')}"
        return self._start_error(RESULTS)

    @property
    def cannot_pull(self) -> bool:
        return self._waiting.get("reason") in _CANNOT_PULL

    @property
    def has_no_such_image(self) -> bool:
        """Whether the name is invalid, or the registry has said that it has no such image."""
        if self.cannot_pull:
            return _NO_SUCH_IMAGE.search(self._waiting.get("message", "")) is not None
        return self._waiting.get("reason") == "InvalidImageName"

    @property
    def is_stuck_for_good(self) -> bool:
        """Whether it will neither start nor fail, and so will not be replaced either."""
        reason, message = self._waiting.get("reason"), self._waiting.get("message", "")
        if reason == "CreateContainerConfigError":
            # The kubelet tries again, and most causes pass, such as a Secret that is missing.
            return "runAsNonRoot" in message
        if reason == "ErrImageNeverPull":
            return True
        return not self.has_ended and self._start_error(RESULTS) is not None

    def script_failure(self) -> str | None:
        """What the script said, if it failed by itself before it came to run the job."""
        if error := self._start_error(MAIN):
            # Other such errors can be the machine's, as when the hook for a sick GPU fails.
            if '"sh": executable file not found' in error:
                return f"the image has no sh: {error}"
            return None
        code = self._exit_code
        if code is None or code in _OUR_EXIT_CODES or code >= _FIRST_SIGNAL_CODE:
            return None
        if self.is_out_of_memory or self.is_being_deleted or self._disruption:
            return None
        last_lines = self._state(MAIN, "terminated").get("message", "").strip().splitlines()[-3:]
        return " / ".join(last_lines) or f"its script exited with code {code}"

    def start_failure(self) -> str | None:
        """Why it has ended without running the job, whoever's fault that was."""
        if self.has_ended and not self.has_started and (said := self._kubelets_reason):
            return said
        return self.script_failure() or self._start_error(MAIN)

    # What has been done to it.

    @property
    def is_being_deleted(self) -> bool:
        return "deletionTimestamp" in self.raw["metadata"]

    @property
    def grace(self) -> float:
        """The seconds that it has been given to end, if it is being deleted."""
        return float(self.raw["metadata"].get("deletionGracePeriodSeconds", 0))

    @property
    def is_given_up(self) -> bool:
        """Whether Kubernetes has decided to delete it because its machine is lost, and the machine
        has not confirmed that it has ended."""
        if not self.is_being_deleted or self._disruption != _LOST:
            return False
        # A taint can also drive a pod off a machine that is well. There it stays ready to the end.
        return not self.has_ended and not self._holds("Ready")

    @property
    def is_out_of_reach(self) -> bool:
        """Whether its machine has stopped answering. It may be running there all the same."""
        # The control plane then takes back `Ready`. Only a kubelet changes `ContainersReady`.
        is_silent = self.is_running and self._holds("ContainersReady") and not self._holds("Ready")
        has_gates = bool(self.raw["spec"].get("readinessGates"))  # which take back `Ready` too
        return self.is_given_up or (is_silent and not has_gates)

    @property
    def is_out_of_memory(self) -> bool:
        # Where the kernel kills only a rank, the container has this reason however it ends later.
        reason = self._state(MAIN, "terminated").get("reason")
        return reason == "OOMKilled" and not self.has_ended_the_run

    def fate(self) -> str | None:
        """What has happened to it, if that is not the job's own doing."""
        if self.is_out_of_memory:
            return "was OOMKilled: it went over its memory limit"
        if failure := self.start_failure():
            return f"cannot start: {failure}"
        if said := self._kubelets_reason:
            return f"{self._disruption or 'was stopped by its machine'}: {said}"
        if self._disruption:
            return self._disruption
        if self.is_out_of_reach:
            return "is on a machine that has stopped answering"
        if self.is_being_deleted and not self.has_ended_the_run:
            return "was deleted"
        return None

    # Reading the status.

    @property
    def _annotations(self) -> Object:
        return self.raw["metadata"].get("annotations") or {}

    @property
    def _status(self) -> Object:
        return self.raw.get("status") or {}

    def _state(self, container: str, kind: str) -> Object:
        """The details of a container's state, which are empty unless it is of that kind."""
        for each in self._status.get("containerStatuses", ()):
            if each["name"] == container:
                return each["state"].get(kind) or {}
        return {}

    def _has_started(self, container: str) -> bool:
        if ended := self._state(container, "terminated"):
            return not self._start_error(container) and bool(ended.get("startedAt"))
        return bool(self._state(container, "running"))

    def _start_error(self, container: str) -> str | None:
        """The runtime's message, if it could not start the container."""
        ended = self._state(container, "terminated")
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            return f"{ended['reason']}: {ended.get('message', '')}"
        return None

    @property
    def _exit_code(self) -> int | None:
        return self._state(MAIN, "terminated").get("exitCode")

    @property
    def _waiting(self) -> Object:
        """The state of the first container that holds the script up by more than being set up."""
        first = self._status.get("initContainerStatuses", ())
        states = [each["state"].get("waiting") for each in first]
        for waiting in (*states, self._state(MAIN, "waiting"), self._state(RESULTS, "waiting")):
            if waiting and waiting.get("reason", "") not in _BEING_SET_UP:
                return dict(waiting)
        return {}

    def _condition(self, kind: str) -> Object:
        conditions: list[Object] = self._status.get("conditions", [])
        for each in conditions:
            if each["type"] == kind:
                return each
        return {}

    def _holds(self, condition: str) -> bool:
        return self._condition(condition).get("status") == "True"

    @property
    def _disruption(self) -> str | None:
        if not self._holds("DisruptionTarget"):
            return None
        return _DISRUPTIONS.get(self._condition("DisruptionTarget").get("reason", ""))

    @property
    def _kubelets_reason(self) -> str | None:
        """Why the kubelet has refused or evicted it, as for unhealthy GPUs or a full disk."""
        if not self.is_over or "reason" not in self._status:
            return None
        return f"{self._status['reason']}: {self._status.get('message', '')}".strip(" :")
