"""Whether a failed attempt is tried again, and how soon."""

import dataclasses
from dataclasses import dataclass

from launcher.control.rules import Rules
from launcher.model.evidence import Cause
from launcher.model.ledger import History
from launcher.model.schema import Restart

EARLY = 60
_LONGEST_DELAY = 30


@dataclass(frozen=True)
class TryAgain:
    history: History
    delay: float
    words: str
    """For the console."""


@dataclass(frozen=True)
class GiveUp:
    note: str | None
    """For the report. None if no restart was asked for."""


Decision = TryAgain | GiveUp


def decide(
    rules: Rules, history: History, cause: Cause, lasted: float, nodes: int, is_left_out: bool
) -> Decision:
    """An attempt has failed after `lasted` seconds, and `nodes` are left. `is_left_out`: the cause
    is the hardware of a node, which is therefore as good as lost."""
    decision: Decision = TryAgain(history, 0, "going on with the nodes that are left")
    is_lost = cause.kind == "node_lost" or is_left_out
    if is_lost and not rules.elastic and history.replaced < rules.losses_allowed:
        history = dataclasses.replace(history, replaced=history.replaced + 1)
        decision = TryAgain(history, 0, "going on when another node has taken its place")
    elif not is_lost or not rules.elastic:
        decision = by_policy(rules.config.restart, history, cause, lasted)
    if isinstance(decision, TryAgain) and rules.granted and nodes < rules.min_nodes:
        return GiveUp("not restarted: the scheduler gives a running job no other node")
    return decision


def allows_for_a_lost_node(rules: Rules, history: History) -> bool:
    lost = Cause("node_lost", (), "")
    decision = by_policy(rules.config.restart, history, lost, EARLY)
    return history.replaced < rules.losses_allowed or isinstance(decision, TryAgain)


def _record(history: History, cause: Cause, lasted: float) -> History:
    if lasted >= EARLY:
        return History(history.failures + 1, replaced=history.replaced)
    error = f"{cause.error} at {cause.location}" if cause.error else ""
    repeats = history.repeats + 1 if error == history.error else 1
    return History(
        history.failures + 1, history.early_failures + 1, error, repeats, history.replaced
    )


def by_policy(policy: Restart, history: History, cause: Cause, lasted: float) -> Decision:
    """`history` is that from before this failure."""
    history = _record(history, cause, lasted)
    if not policy.max:
        return GiveUp(None)
    if history.failures > policy.max:
        return GiveUp(f"all {policy.max} restarts (restart.max) were used")
    if policy.kinds and cause.kind not in policy.kinds:
        return GiveUp(f"not restarted: {cause.kind} is not in restart.kinds")
    if policy.exit_codes and cause.exit_code not in policy.exit_codes:
        return GiveUp(f"not restarted: {cause.exit_code} is not in restart.exit_codes")
    if policy.repeats and history.error and history.repeats >= policy.repeats:
        return GiveUp(
            f"not restarted: {policy.repeats} attempts in a row failed in the same way within "
            "their first minute, so another would too (restart.repeats)"
        )
    delay = min(_LONGEST_DELAY, policy.backoff * max(0, history.early_failures - 1))
    words = f"restart {history.failures} of {policy.max}"
    return TryAgain(history, delay, f"{words}, in {delay:g} s" if delay >= 1 else words)
