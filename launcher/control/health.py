"""Leave out nodes that are bad, and no node for an error that is the program's.

A node that alone is blamed for two crashes is first left out on trial. If the error comes back on
another node, it follows the rank, and the first node is cleared. If it does not, that is excluded.
"""

import dataclasses
from collections.abc import Sequence

from launcher.control.cluster.members import Member, Members
from launcher.control.journal import Journal
from launcher.control.rules import Rules
from launcher.control.stages import JobsAttempt
from launcher.model import events
from launcher.model.evidence import Cause
from launcher.model.ledger import BadNode, Health
from launcher.model.messages import Checked
from launcher.model.report import Exclusion

_CRASHES = ("exception", "exit", "signal")
_TRIAL = 60
"""A trial takes twice as long as the node had lasted, and these seconds more."""
_LONGEST_REASON = 300


def _signature(cause: Cause) -> str:
    """The same on any node, so without the error's message."""
    place = cause.location and f"{cause.location.file}:{cause.location.line}"
    return f"{cause.kind} {cause.exit_code} {cause.error.partition(':')[0]} at {place}"


class BadNodes:
    def __init__(self, rules: Rules, members: Members, journal: Journal) -> None:
        self.rules, self.members, self.journal = rules, members, journal
        self.latest: BadNode | None = None
        """The last that we have left out."""

    @property
    def health(self) -> Health:
        return self.members.health

    @property
    def excluded(self) -> tuple[Exclusion, ...]:
        """The nodes that are known to be bad, without those that are only on trial."""
        left_out = self.health.left_out
        return tuple(Exclusion(bad.host, bad.reason) for bad in left_out if not bad.error)

    def _change(self, **changes: object) -> None:
        self.members.health = dataclasses.replace(self.health, **changes)  # type: ignore[arg-type]

    # What would take a node's place.

    def _others(self, node: str) -> int:
        return sum(member.id != node for member in self.members.fit())

    def _can_be_replaced(self, node: str) -> bool:
        return self._others(node) >= self.rules.min_nodes or self.rules.replaces in ("node", "job")

    @property
    def is_short_for_good(self) -> bool:
        """Whether too few nodes are left, and no other can come to this allocation."""
        rules = self.rules
        if self.latest is None or len(self.members.chosen()) >= rules.min_nodes:
            return False
        gone = sum(bool(bad.node) and not bad.stands_by for bad in self.health.left_out)
        is_used_up = (rules.granted or rules.all_nodes) - gone < rules.min_nodes
        return not rules.survives_nodes or (is_used_up and rules.replaces in ("job", "nothing"))

    def shortfall(self) -> Cause:
        assert self.latest
        summary = f"{self.latest.host} cannot run the job, because {self.latest.reason}"
        advice = "Repair that node or use another. topology.spares=1 lets a job do without one."
        return Cause("start_failed", (), summary, hosts=(self.latest.host,), advice=advice)

    # Checks.

    def weigh_checks(self, answers: Sequence[tuple[Member, Checked]]) -> Cause | None:
        """Returns a cause if the fault is with the check itself."""
        failed = [(member, each) for member, each in answers if each.verdict == "unfit"]
        for member, answer in answers:
            if answer.verdict == "cannot check":
                summary = f"on {member.host}, {answer.problem}"
                advice = "Correct restart.check."
                return Cause("start_failed", (), summary, advice=advice, exit_code=2)
        if len(failed) == len(self.members) > 1:
            summary = f"every node failed its checks; {failed[0][0].host} did because "
            advice = "Nodes seldom all go bad at once, so look at the check itself."
            return Cause("start_failed", (), summary + failed[0][1].problem, advice=advice)
        for member, answer in failed:
            self._leave_out(BadNode(member.id, member.host, answer.problem))
        for member, answer in (each for each in answers if each[1].verdict == "doubtful"):
            if self._others(member.id) >= self.rules.max_nodes:
                self._leave_out(BadNode(member.id, member.host, answer.problem))
            else:
                self.journal.notice(f"on {member.host}, {answer.problem}; going on", member)
        return None

    # Crashes.

    def hardware_failed(self, attempt: JobsAttempt, cause: Cause) -> bool:
        """Returns whether a node is left out for that."""
        node = attempt.only_node_of(cause.ranks)
        culprits = (rank for rank in attempt.evidence if rank.rank in cause.ranks)
        reports = (each for rank in culprits for each in (rank.abort, rank.error) if each)
        if not (node and any(each.is_hardware for each in reports)):
            return False
        if self._can_be_replaced(node.id):
            reason = f"of a hardware error: {cause.summary}"
            self._leave_out(BadNode(node.id, node.host, reason[:_LONGEST_REASON]))
        return self._can_be_replaced(node.id)

    def crashed(self, attempt: JobsAttempt, cause: Cause, lasted: float) -> None:
        """Another attempt follows."""
        node, error = attempt.only_node_of(cause.ranks), _signature(cause)
        if cause.kind not in _CRASHES or error in self.health.errors_of_the_program:
            return
        earlier = self.health.suspect
        if node is None or any(bad.node == node.id for bad in self.health.left_out):
            return self._change(suspect=None)
        reason = f"it alone was blamed for two crashes: {cause.summary}"[:_LONGEST_REASON]
        suspect = BadNode(node.id, node.host, reason, error, lasted)
        self._change(suspect=suspect)
        if not (earlier and earlier.node == node.id):
            return
        suspect = dataclasses.replace(suspect, lasted=max(lasted, earlier.lasted))
        if self._others(node.id) >= self.rules.min_nodes:
            self._leave_out(dataclasses.replace(suspect, stands_by=True))
        elif self._can_be_replaced(node.id) and cause.kind == "signal" and attempt.layout.nodes[1:]:
            # A scheduler may take hours over another node, which an exception is not worth.
            self._leave_out(suspect)

    def attempt_ended(self, attempt: JobsAttempt, cause: Cause | None, has_succeeded: bool) -> None:
        for bad in self._on_trial(attempt):
            if cause and _signature(cause) == bad.error:
                self._clear(bad)
            elif has_succeeded:
                self._exclude(bad)

    def attempt_goes_on(self, attempt: JobsAttempt, lasted: float) -> None:
        for bad in self._on_trial(attempt):
            if lasted > 2 * bad.lasted + _TRIAL:
                self._exclude(bad)

    def forget_suspicions(self) -> None:
        """The program has been changed, so the next attempts say nothing about earlier crashes."""
        known = tuple(bad for bad in self.health.left_out if not bad.error)
        self.members.health = Health(left_out=known)

    def _on_trial(self, attempt: JobsAttempt) -> list[BadNode]:
        suspects = (bad for bad in self.health.left_out if bad.error)
        return [b for b in suspects if all(node.id != b.node for node in attempt.layout.nodes)]

    # Telling.

    def _leave_out(self, bad: BadNode) -> None:
        self.latest = bad
        self._change(suspect=None, left_out=(*self.health.left_out, bad))
        if not bad.error:
            return self._tell(
                events.NodeExcluded, bad, f"{bad.host} is left out, because {bad.reason}"
            )
        text = (
            f"{bad.host} alone was blamed for two crashes. Another node takes its place, to show "
            "whether the fault is that node's or the program's"
        )
        self._tell(events.NodeBenched, bad, text)

    def _exclude(self, bad: BadNode) -> None:
        self._drop(bad)
        reason = f"{bad.reason}. That did not happen on the node that took its place"
        suspect, latest = self.health.suspect, self.latest
        self._leave_out(BadNode(bad.node, bad.host, reason))
        self._change(suspect=suspect)
        self.latest = latest

    def _clear(self, bad: BadNode) -> None:
        self._drop(bad)
        self._change(errors_of_the_program=(*self.health.errors_of_the_program, bad.error))
        text = f"the error has followed the rank to another node, so {bad.host} is not at fault"
        self._tell(events.NodeCleared, bad, text)

    def _drop(self, bad: BadNode) -> None:
        self._change(left_out=tuple(each for each in self.health.left_out if each != bad))

    def _tell(self, kind: type[events.AboutHealth], bad: BadNode, text: str) -> None:
        self.journal.tell(kind(**vars(bad), message=text))
