"""Clear the pods of lost machines, so that Kubernetes replaces them.

A Job that has a podFailurePolicy replaces a pod only when its machine confirms that it has ended,
which a lost machine never does. The pod has to be removed by force, and it may still be running.
"""

import json
import time

from .kubectl import Kubectl
from .pods import Pod
from .status import Snapshot

_BETWEEN_TRIES = 5
_RELEASE = json.dumps(
    {"metadata": {"$deleteFromPrimitiveList/finalizers": ["batch.kubernetes.io/job-tracking"]}}
)


class LostPods:
    def __init__(self, kubectl: Kubectl, min_nodes: int, spares: int) -> None:
        self.kubectl, self.min_nodes, self.spares = kubectl, min_nodes, spares
        self.due_at: dict[str, float] = {}

    def may_be_running_the_job(self, now: Snapshot) -> bool:
        """Whether the pods that are out of reach could be going on by themselves, so that their
        replacements would make a second live attempt.

        They cannot if they are too few for an attempt, or are a minority. They have then stopped
        their ranks, and the others wait until that must have happened.
        """
        lost = len(now.out_of_reach)
        return lost >= self.min_nodes and lost >= len(now.answering) - self.spares

    def advice(self, pod: Pod) -> str:
        """For a pod that `clear` leaves alone."""
        commands = " && ".join(self.kubectl.spelt(*words) for words in _removal(pod))
        return (
            f"{pod} is not replaced, because it may still be running the job. That changes when "
            "the machine comes back or its Node is deleted. If you know that the machine is off, "
            f"run `{commands}`"
        )

    def clear(self, now: Snapshot) -> list[str]:
        """Remove each pod that Kubernetes has given up, once its grace has passed and if that is
        safe. It may be called often. Returns lines for the user."""
        said = []
        for pod in now.pods:
            if not pod.is_given_up:
                continue
            # The grace is counted from our first sight, as our clock may differ from the cluster's.
            due_at = self.due_at.setdefault(pod.uid, time.monotonic() + pod.grace)
            if time.monotonic() < due_at or self.may_be_running_the_job(now):
                continue
            said.append(self._remove(pod))
            self.due_at[pod.uid] = time.monotonic() + _BETWEEN_TRIES
        return said

    def _remove(self, pod: Pod) -> str:
        for words in _removal(pod):
            reply = self.kubectl.call(*words)
            if not reply.is_ok and "(NotFound)" not in reply.err:
                return f"{pod} could not be cleared, and we keep trying: {reply.complaint}"
        return f"{pod} has been cleared, so that Kubernetes replaces it"


def _removal(pod: Pod) -> list[tuple[str, ...]]:
    """It takes both: the Job's finalizer holds even a pod that was deleted by force."""
    return [
        ("delete", "pod", pod.name, "--force", "--wait=false"),
        ("patch", "pod", pod.name, "--patch", _RELEASE),
    ]
