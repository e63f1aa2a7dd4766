"""Before each attempt: choose its nodes, have them checked, and have its files restored."""

import dataclasses

from launcher.control import causes
from launcher.control.cluster.coordinator import FOR_THE_OTHERS_TO_HEAR, Coordinator
from launcher.control.cluster.gathering import Gathering
from launcher.control.cluster.members import Member, Part
from launcher.control.cluster.phases import Concluding, Deposed
from launcher.control.effects import OWN
from launcher.control.health import BadNodes
from launcher.control.stages import Over, Starting
from launcher.diagnosis.quiet import circumstance
from launcher.model import messages as m
from launcher.model.evidence import Cause


class Muster:
    """It also keeps what one attempt leaves for the next, since that goes into the ledger."""

    def __init__(self, lead: Coordinator) -> None:
        self.lead, self.rules = lead, lead.rules
        self.members, self.majority = lead.members, lead.majority
        self.bad_nodes = BadNodes(lead.rules, lead.members, lead.journal)
        self.notes = list(lead.ledger.notes)
        self.last_cause = lead.ledger.last_cause
        self.proposed_number: int | None = None

    @property
    def next_attempt(self) -> int:
        return max(self.lead.ledger.attempts, self.rules.first_attempt)

    def begin(self, is_first: bool, delay: float = 0) -> Gathering:
        lead, self.proposed_number = self.lead, None
        return Gathering(self.rules, self.members, lead.journal, lead.now.awake, is_first, delay)

    def advance(self, stage: Gathering, is_timed: bool) -> Starting | Over | None:
        lead = self.lead
        if lead.unfit:
            has_everyone = len(self.members) >= (self.rules.granted or self.rules.all_nodes)
            if has_everyone or lead.clock >= FOR_THE_OTHERS_TO_HEAR:
                return _ending(lead.unfit)
        elif is_timed or self.majority.has_news or len(self.members) == self.members.expected:
            if self.majority.is_settled(lead.now):
                return self._choose_nodes(stage)
        return None

    def propose(self, roster: list[Member] | None, **changes: object) -> None:
        last = self.last_cause and dataclasses.replace(self.last_cause, stacks=(), waiting=())
        changes |= {"run_id": self.lead.journal.run_id, "notes": tuple(self.notes)}
        self.majority.propose(roster, changes | {"last_cause": last, "health": self.members.health})

    def number_for_a_gang(self) -> int | None:
        """For gangs that restart while the job goes on. Call it until the nodes have accepted one,
        so that no later coordinator gives it out again."""
        if self.proposed_number is None and self.majority.is_settled(self.lead.now):
            self.proposed_number = self.next_attempt
            self.propose(None, attempts=self.proposed_number + 1)
        if not self.majority.is_settled(self.lead.now):
            return None
        number, self.proposed_number = self.proposed_number, None
        return number

    def dismiss(self, member: Member) -> None:
        assert member.leaving
        cause = causes.requested(member.leaving)
        if member.part is Part.SPARE and not self.members.left_out(member):
            summary = f"{cause.summary}; this node was a spare, and the job goes on"
            cause = dataclasses.replace(cause, summary=summary)
        self.lead.dismiss(member, cause)

    def _choose_nodes(self, stage: Gathering) -> Starting | Over | None:
        if self.bad_nodes.is_short_for_good:
            return self._give_up_for_want_of_nodes()
        self._dismiss_bad_nodes()
        chosen, leaving, now = self.members.chosen(), self.members.own.leaving, self.lead.now.awake
        if leaving and chosen:
            return self._hand_over(chosen)
        if leaving:
            return _ending(self.last_cause or causes.requested(leaving))
        if stage.has_failed(len(chosen), now):
            if self.last_cause:
                self.notes.append(f"not restarted for want of nodes: {stage.shortfall()}")
            return _ending(self.last_cause or stage.cause())
        if stage.may_start(len(chosen), now):
            return self._check(stage, chosen)
        if self.lead.ledger.rosters and not self.majority.has_roster_of(chosen):
            self.propose(chosen)  # so that the next loss is judged among those that are left
        return None

    def _check(self, stage: Gathering, chosen: list[Member]) -> Starting | Over | None:
        if (answers := stage.checked(chosen, self.next_attempt)) is None:
            return None
        if cause := self.bad_nodes.weigh_checks(answers):
            return _ending(cause)
        return self._restore(stage, chosen) if chosen == self.members.chosen() else None

    def _restore(self, stage: Gathering, chosen: list[Member]) -> Starting | Over | None:
        restored = stage.files_restored(chosen, self.next_attempt, self.majority.epoch)
        if restored is None:
            return None
        if restored.problem and self.last_cause:
            self.notes.append(f"not restarted: {restored.problem}")
            return _ending(self.last_cause)
        if restored.problem:
            return _ending(circumstance("start_failed", restored.problem, "", 1))
        self.propose(chosen, attempts=self.next_attempt + 1, running=True)
        return Starting(stage)

    def _dismiss_bad_nodes(self) -> None:
        """Our own stays to coordinate, unless it has to make way for its replacement."""
        if not self.members.health.left_out:
            return
        for member in list(self.members):
            bad, is_own = self.members.left_out(member), member.connection == OWN
            if bad and not bad.stands_by and (not is_own or self.rules.replaces == "node"):
                summary = f"this node was left out of the job, because {bad.reason}"
                member.leaving = m.StopRequest("node_lost", summary, 1, scope="node")
                if not is_own:
                    self.dismiss(member)

    def _give_up_for_want_of_nodes(self) -> Over:
        requeue = self.rules.replaces == "job"
        if self.last_cause and not requeue:
            self.notes.append("not restarted: too few nodes are fit to run the job")
        return Over(Concluding(self.last_cause or self.bad_nodes.shortfall(), requeue))

    def _hand_over(self, chosen: list[Member]) -> Over | None:
        """Our own node is leaving. The others need a roster without it first."""
        if self.lead.ledger.rosters and not self.majority.has_roster_of(chosen):
            self.propose(chosen)
            return None
        own = self.members.own
        if own.leaving and self.members.left_out(own):
            self.lead.effects.send(OWN, m.Dismissed(causes.requested(own.leaving)))
        return Over(Deposed(None))


def _ending(cause: Cause) -> Over:
    return Over(Concluding(cause))
