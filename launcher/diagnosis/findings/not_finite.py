"""A NaN or an infinity has reached the weights."""

from launcher.diagnosis.findings.history import Seen
from launcher.model.findings import JobFinding
from launcher.model.samples import Damage, Trouble
from launcher.worker.ranges import named

KIND = "not_finite"
_FOR_THE_OTHER_RANKS, _RANKS_A_SECOND = 2, 200
_MOST_NAMES = 2
_GO_BACK = "Then go back to a checkpoint from before that step."
_BEGAN = {
    "input": ("in the input data", "Find that sample, and mend or skip it."),
    "loss": (
        "in the loss",
        "Look for an overflow, a division by 0, a logarithm of 0 or a bad label.",
    ),
    "gradient": (
        "in a gradient, from a finite loss",
        "Look for a square root, norm or power of 0. torch.autograd.detect_anomaly() names it.",
    ),
}


def find(seen: Seen) -> JobFinding | None:
    damaged = {rank: own.damage for rank, own in sorted(seen.tensors.items()) if own.damage}
    if not damaged:
        return None
    damage = min(damaged.values(), key=lambda each: each.step)
    patience = _FOR_THE_OTHER_RANKS + len(seen.hosts) / _RANKS_A_SECOND
    if not (seen.is_over or len(damaged) == len(seen.hosts) or seen.now > damage.time + patience):
        return None
    # An overflow that a loss scaler has caught leaves the weights finite, so it is not among these.
    troubles = [
        (rank, trouble)
        for rank, own in sorted(seen.tensors.items())
        for trouble in own.troubles
        if damage.was_finite_at < trouble.step <= damage.step + 1
    ]
    if not troubles:
        summary = (
            f"{_reached(damage)} on {named(damaged)}, between steps {damage.was_finite_at + 1:,} "
            f"and {damage.step:,}, though every loss was finite."
        )
        advice = f"Look at the optimizer, such as its eps in half precision. {_GO_BACK}"
        return JobFinding(KIND, tuple(damaged), summary, advice=advice)
    earliest = min(trouble.number for _, trouble in troubles)
    first = {rank: trouble for rank, trouble in troubles if trouble.number == earliest}
    from_the_input = {rank: each for rank, each in first.items() if each.where == "input"}
    return _describe(from_the_input or first, damage)


def _reached(damage: Damage) -> str:
    names = ", ".join(damage.names[:_MOST_NAMES])
    if damage.names[_MOST_NAMES:]:
        names += " and others"
    return f"a NaN or an infinity has reached the weights ({names})"


def _describe(first: dict[int, Trouble], damage: Damage) -> JobFinding:
    trouble = first[min(first)]
    where, advice = _BEGAN.get(trouble.where, _BEGAN["loss"])
    summary = f"{_reached(damage)}. It began on {named(first)} in step {trouble.step:,}, {where}."
    if trouble.where != "input":
        summary += " The input was finite." if trouble.saw_inputs else " The input was not seen."
    return JobFinding(KIND, tuple(first), summary, trouble.location, f"{advice} {_GO_BACK}")
