"""What the status of a pod means to the user."""

from dataclasses import dataclass
from typing import Any

from launcher.hookspecs import shipping

from .patching import MAIN, RESULTS

_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff")
_CANNOT_START = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_DISRUPTIONS = {
    "DeletionByTaintManager": "was lost with its machine",
    "DeletionByPodGC": "was lost with its machine",
    "EvictionByEvictionAPI": "was evicted",
    "TerminationByKubelet": "was evicted",
    "PreemptionByScheduler": "was preempted",
}


@dataclass(frozen=True)
class Pod:
    raw: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def index(self) -> int:
        annotations = self.raw["metadata"].get("annotations", {})
        return int(annotations.get("batch.kubernetes.io/job-completion-index", -1))

    @property
    def age_order(self) -> tuple[str, bool]:
        return self.raw["metadata"]["creationTimestamp"], not self.is_being_deleted

    @property
    def machine(self) -> str:
        return str(self.raw["spec"].get("nodeName", ""))

    @property
    def is_being_deleted(self) -> bool:
        return "deletionTimestamp" in self.raw["metadata"]

    def __str__(self) -> str:
        return f"pod {self.name} on {self.machine}" if self.machine else f"pod {self.name}"

    def _state(self, container: str, kind: str) -> dict[str, Any] | None:
        statuses = self.raw.get("status", {}).get("containerStatuses", ())
        return next(
            (each["state"].get(kind) for each in statuses if each["name"] == container), None
        )

    def _condition(self, kind: str) -> dict[str, Any]:
        conditions = self.raw.get("status", {}).get("conditions", ())
        return next((each for each in conditions if each["type"] == kind), {})

    @property
    def is_running(self) -> bool:
        return self._state(MAIN, "running") is not None

    @property
    def has_ended(self) -> bool:
        return (
            self._state(MAIN, "terminated") is not None
            or self.raw["status"].get("phase") == "Failed"
        )

    @property
    def has_results(self) -> bool:
        return self.has_ended and self._state(RESULTS, "terminated") is not None

    @property
    def is_out_of_memory(self) -> bool:
        ended = self._state(MAIN, "terminated") or {}
        return ended.get("reason") == "OOMKilled" and bool(ended.get("exitCode"))

    @property
    def waiting_reason(self) -> str:
        return str((self._state(MAIN, "waiting") or {}).get("reason", ""))

    @property
    def cannot_pull(self) -> bool:
        return self.waiting_reason in _CANNOT_PULL

    def why_pending(self) -> str | None:
        """None if it is not, or is only being set up."""
        if self.is_running or self.has_ended or self.is_being_deleted:
            return None
        if (scheduled := self._condition("PodScheduled")).get("status") == "False":
            return f"{scheduled.get('reason')}: {scheduled.get('message', '')}".partition(
                " preemption:"
            )[0]
        if self.waiting_reason not in ("", "ContainerCreating", "PodInitializing"):
            message = (self._state(MAIN, "waiting") or {}).get("message", "")
            return f"{self.waiting_reason}: {message}"
        return None

    def why_hopeless(self) -> str | None:
        """Why no pod like it will ever run the job."""
        if self.waiting_reason in _CANNOT_START:
            return self.why_pending()
        ended = self._state(MAIN, "terminated") or {}
        said = " / ".join(str(ended.get("message", "")).strip().splitlines()[-3:])
        code = ended.get("exitCode", 0)
        is_from_the_script = code in range(1, 129) and code != shipping.REPLACE_ME
        if is_from_the_script and not (
            self.is_out_of_memory or self.is_being_deleted or self._disruption
        ):
            return said or f"{ended.get('reason')}, exit code {ended['exitCode']}"
        return None

    @property
    def _disruption(self) -> str | None:
        return _DISRUPTIONS.get(self._condition("DisruptionTarget").get("reason", ""))

    def fate(self) -> str | None:
        """What has happened to it, if that is not the job's own doing."""
        if self.is_out_of_memory:
            return "was OOMKilled: it went over its memory limit"
        is_ready = self._condition("Ready").get("status") == "True"
        containers_are_ready = self._condition("ContainersReady").get("status") == "True"
        if self.is_running and containers_are_ready and not is_ready and not self._disruption:
            return "is on a machine that has stopped answering"
        return self._disruption or ("was deleted" if self.is_being_deleted else None)
