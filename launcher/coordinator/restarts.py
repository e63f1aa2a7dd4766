"""Whether a failed attempt is tried again. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.model.evidence import Cause
from launcher.model.schema import Restart

EARLY = 60


@dataclass(frozen=True)
class Failure:
    cause: Cause
    early: bool
    """It came within a minute of the start, and before the ranks had found each other."""

    def same_as(self, other: "Failure") -> bool:
        def identity(failure: Failure) -> object:
            cause = failure.cause  # whichever rank happened to get there first
            return cause.kind, cause.location, cause.summary.partition(" raised ")[2]

        starting = self.early and other.early and self.cause.kind in ("exception", "start_failed")
        return starting and identity(self) == identity(other)


def refusal(policy: Restart, failures: Sequence[Failure]) -> str | None:
    """None to restart after the last of these; else why not, or "" if that goes without saying."""
    last = failures[-1]
    if len(failures) > policy.max:
        return f"all {policy.max} restarts (restart.max) were used" if policy.max else ""
    if policy.kinds and last.cause.kind not in policy.kinds:
        return f"not restarted: {last.cause.kind} is not in restart.kinds"
    if policy.exit_codes and last.cause.exit_code not in policy.exit_codes:
        return f"not restarted: {last.cause.exit_code} is not in restart.exit_codes"
    if policy.repeats and len(failures) >= policy.repeats:
        if all(last.same_as(each) for each in failures[-policy.repeats :]):
            return (
                f"not restarted: {policy.repeats} attempts in a row failed in the same way while "
                "starting, so another would too (restart.repeats)"
            )
    return None
