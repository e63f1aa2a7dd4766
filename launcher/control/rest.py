"""Under job.watch: between one run of the program and the next, while the nodes are kept."""

from dataclasses import dataclass

from launcher.control.rules import Rules
from launcher.diagnosis import render
from launcher.model import events
from launcher.model.evidence import Cause


@dataclass
class Resting:
    cause: Cause | None
    """How the last run has ended, which is how the job ends if no other follows."""
    since: float
    """On the job's own clock."""
    is_woken: bool = False


def announcement(
    rules: Rules, cause: Cause | None, attempts: int, sources: set[str]
) -> events.Resting:
    lines = [f"attempt {attempts - 1} succeeded"]
    if cause:
        lines = [f"attempt {attempts - 1} failed ({cause.kind}), exit code {cause.exit_code}"]
        lines += render.explain(cause, rules.cwd)
    return events.Resting(
        attempts=attempts, cause=cause, sources=tuple(sorted(sources)), message="\n".join(lines)
    )
