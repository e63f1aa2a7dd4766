"""Wait until there are enough nodes for an attempt."""

from dataclasses import dataclass, field

from launcher.control.cluster.members import Member, Members
from launcher.control.effects import OWN
from launcher.control.journal import Journal
from launcher.control.rules import WAIT_TO_BE_FOUND, Rules
from launcher.diagnosis.quiet import circumstance
from launcher.model import events
from launcher.model.evidence import Cause
from launcher.model.files import FilePeer
from launcher.model.messages import Check, Checked, Restore, Restored

_BETWEEN_ROLL_CALLS, _BETWEEN_EQUAL_ONES = 0.9, 60
_BEFORE_A_SPARE_STEPS_IN = 15


@dataclass
class Gathering:
    """Times are `Moment.awake`."""

    rules: Rules
    members: Members
    journal: Journal
    since: float
    is_first: bool
    delay: float = 0
    enough_since: float | None = None
    roll_call: str = ""
    roll_called_at: float = 0
    checks: dict[str, Checked | None] = field(default_factory=dict)
    """By node. None until it has answered."""
    restore: Restore | None = None
    restore_is_for: list[str] = field(default_factory=list)
    restored: Restored | None = None

    def may_start(self, count: int, now: float) -> bool:
        """`count` nodes are ready. If that is too few, this says who is missing."""
        rules = self.rules
        if count < rules.min_nodes:
            self.enough_since = None
            self._call_the_roll(now)
            return False
        if not self.is_first:
            return now - self.since >= self.delay
        if self.enough_since is None:
            self.enough_since = now
        may_be_a_replacement = rules.survives_nodes and rules.granted is None
        if may_be_a_replacement and now - self.since < WAIT_TO_BE_FOUND:
            return False
        has_settled = now - self.enough_since >= rules.config.timeouts.settle
        # A spare that came after a short job had ended would wait for it in vain.
        has_spares_to_come = rules.config.topology.spares and (
            len(self.members) < (rules.granted or 0) - self.members.unfit
        )
        if self._would_use_a_spare() and now - self.enough_since < _BEFORE_A_SPARE_STEPS_IN:
            return False
        return (count >= self.members.expected and not has_spares_to_come) or has_settled

    def _would_use_a_spare(self) -> bool:
        """In place of a node that was given its rank, and that may be only a little slower."""
        if not self.rules.config.topology.spares or len(self.members) >= self.rules.all_nodes:
            return False
        if self.members.health.left_out or self.members.unfit:  # it has come, and cannot be used
            return False
        return {each.hello.node_rank is None for each in self.members.chosen()} == {True, False}

    def checked(self, chosen: list[Member], attempt: int) -> list[tuple[Member, Checked]] | None:
        """Have the nodes check their health. Returns their answers, once all have come."""
        able = [member for member in chosen if member.hello.has_checks]
        if new := [member for member in able if member.id not in self.checks]:
            self.checks |= dict.fromkeys(member.id for member in new)
            self.journal.effects.send_all((member.connection for member in new), Check(attempt))
        answers = [(member, answer) for member in able if (answer := self.checks[member.id])]
        return answers if len(answers) == len(able) else None

    def files_restored(self, chosen: list[Member], attempt: int, epoch: int) -> Restored | None:
        """Have nodes that share no disk given the job's files. None until that has been done."""
        if not self.members.own.hello.files_port:
            return Restored(())
        nodes = [node.id for node in self.members.nodes(chosen)]
        if self.restore is None or nodes != self.restore_is_for:
            members, ranks = list(self.members), {id: rank for rank, id in enumerate(nodes)}
            peers = tuple(
                FilePeer(each.host, address, each.hello.files_port, ranks.get(each.id))
                for each, address in zip(members, self.members.addresses(members), strict=True)
            )
            self.members.restores += 1
            self.restore = Restore((epoch, self.members.restores), attempt, peers)
            self.restore_is_for = nodes
            self.journal.effects.send(OWN, self.restore)
        is_answered = self.restored and self.restored.turn == self.restore.turn
        return self.restored if is_answered else None

    def _call_the_roll(self, now: float) -> None:
        text = self.members.roll_call()
        pause = _BETWEEN_EQUAL_ONES if text == self.roll_call else _BETWEEN_ROLL_CALLS
        if now - max(self.since, self.roll_called_at) >= pause:
            self.roll_call, self.roll_called_at = text, now
            self.journal.tell(events.Waiting(message=f"waiting for nodes; {text}"))

    def has_failed(self, count: int, now: float) -> bool:
        return count < self.rules.min_nodes and now - self.since >= self.rules.config.timeouts.init

    def shortfall(self) -> str:
        limit = self.rules.config.timeouts.init
        return f"after timeouts.init ({limit:g} s), {self.members.roll_call()}"

    def cause(self) -> Cause:
        advice = "Check that the missing nodes were started, and can reach store.endpoint."
        return circumstance("start_failed", f"not all nodes came: {self.shortfall()}", advice, 1)
