"""What can be wrong with a job that does not fail, and where its steps' time goes."""

from typing import Literal

from launcher.model.evidence import Location
from launcher.model.light import dataclass

FindingKind = Literal[
    "never_joined", "waits_for_data", "garbage_collection", "uneven_work", "too_many_threads",
    "memory_grows", "replicas_differ", "same_data", "not_finite",
]  # fmt: skip
_OF_WRONG_TRAINING = ("never_joined", "replicas_differ", "same_data", "not_finite")


@dataclass(frozen=True)
class JobFinding:
    """An entry of `findings` in report.json."""

    kind: str
    ranks: tuple[int, ...]
    summary: str
    """The evidence, and what it costs if that is known."""
    location: Location | None = None
    advice: str = ""
    gang: str = ""

    @property
    def is_wrong(self) -> bool:
        """Whether the job's result is wrong, and not only slow to come."""
        return self.kind in _OF_WRONG_TRAINING


@dataclass(frozen=True)
class StepTime:
    """The mean of a gang's ranks. The four shares add up to 1."""

    steps: int
    seconds: float = 0
    """That one step takes. It is 0 if the steps were over before they could be sampled."""
    computing: float = 1
    data: float = 0
    waiting: float = 0
    """For other ranks."""
    collecting: float = 0
    """Garbage."""
    was_stopped: bool = False
    """By job.stop_after_steps."""
    not_checked: tuple[str, ...] = ()
    """With that key: why some findings could not have been made."""
    gang: str = ""
