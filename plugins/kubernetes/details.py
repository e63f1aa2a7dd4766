"""Ask the cluster why a job is pending, no more often than is useful."""

import contextlib
import time

from .kubectl import Kubectl, NoAnswer
from .patching import Object

_FRESH_FOR = 4


class CachedDetails:
    """See `status.Details`. These only explain, and the user may not be allowed to read them. So
    when a call fails, the last answer stands."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.kubectl = kubectl
        self.answers: dict[str, list[Object]] = {}
        self.asked_at: dict[str, float] = {}

    def warnings(self) -> list[Object]:
        return self._get("events", "--field-selector=type=Warning")

    def workloads(self, job_uid: str) -> list[Object]:
        return self._get("workloads.kueue.x-k8s.io", f"--selector=kueue.x-k8s.io/job-uid={job_uid}")

    def _get(self, kind: str, selector: str) -> list[Object]:
        if kind not in self.asked_at or time.monotonic() - self.asked_at[kind] >= _FRESH_FOR:
            with contextlib.suppress(NoAnswer):
                self.answers[kind] = self.kubectl.get(kind, selector)
            self.asked_at[kind] = time.monotonic()
        return self.answers.get(kind, [])
