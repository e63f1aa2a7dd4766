"""Several ranks train, and none has joined a group."""

from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding
from launcher.worker.ranges import named

KIND = "never_joined"
_STEPS_BY_THE_END = 2
_ADVICE = (
    "Call init_process_group and wrap the model in DDP, and check any condition around those, such "
    "as one on having a GPU. If the ranks are meant to train apart, ignore this kind."
)


def find(seen: Seen) -> JobFinding | None:
    if not all(each.is_alone for each in seen.samples.values()):
        return None
    if seen.has_succeeded:
        training = [rank for rank, own in seen.samples.items() if own.steps >= _STEPS_BY_THE_END]
    else:  # a program may try a few steps before it joins
        training = [rank for rank in seen.samples if any(seen.windows(rank))]
        if len(training) < len(seen.samples):
            return None
    if len(training) < 2:
        return None
    steps = min(seen.samples[rank].steps for rank in training)
    summary = (
        f"{named(training)} have each made {steps:,} optimizer steps, and none has joined a "
        f"process group. So {len(training)} models are being trained apart."
    )
    return JobFinding(KIND, tuple(sorted(training)), summary, advice=_ADVICE)


def disproof(seen: Seen, finding: JobFinding) -> str | None:
    has_joined = not all(each.is_alone for each in seen.samples.values())
    return "the ranks have now joined a group" if has_joined else None
