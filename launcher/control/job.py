"""What a coordinator leads: start an attempt on the cluster's nodes, and decide what comes next."""

import dataclasses
from collections.abc import Collection

from launcher.control import causes, rest, restarts
from launcher.control.causes import Loss
from launcher.control.cluster.coordinator import Coordinator
from launcher.control.cluster.gathering import Gathering
from launcher.control.cluster.members import Member, Part
from launcher.control.cluster.phases import Concluding, Deposed
from launcher.control.effects import OWN, EmptyStore
from launcher.control.gang.attempt import Attempt, Failed, Outgrown, Succeeded
from launcher.control.gang.ensemble import Ensemble
from launcher.control.muster import Muster
from launcher.control.rest import Resting
from launcher.control.stages import MAY_FOLLOW, Idle, JobsAttempt, Over, Running, Stage, Starting
from launcher.control.transitions import checked
from launcher.diagnosis import render
from launcher.model import events, gangs, records
from launcher.model import messages as m
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.ledger import Ledger, Peer
from launcher.model.packed import PackedLayout
from launcher.model.plan import Layout
from launcher.model.report import Report, make_report


class JobState:
    """A coordinator's `Work`."""

    def __init__(self, lead: Coordinator, store_host: str, last_layout: Layout | None) -> None:
        """`store_host` is a name by which all nodes know ours, or empty. `last_layout` is what our
        node knew of the job under its last coordinator."""
        self.lead, self.rules = lead, lead.rules
        self.members, self.majority = lead.members, lead.majority
        self.effects, self.journal = lead.effects, lead.journal
        self.muster = Muster(lead)
        self.bad_nodes, self.notes = self.muster.bad_nodes, self.muster.notes
        self.store_host, self.last_layout = store_host, last_layout
        self.stage: Stage = Idle()
        self.request: m.StopRequest | None = None
        self.dumps_wanted: list[str] = []
        self.endings: list[RankEvidence] = []
        # The rest is for job.watch.
        self.ends_only_this_run = False
        """Whether `request` does."""
        self.sources: set[str] = set()
        self.new_code: m.Rerun | None = None
        self.woken_from: Resting | None = None
        """Until the next attempt starts."""

    @property
    def attempt(self) -> JobsAttempt | None:
        return self.stage.attempt if isinstance(self.stage, Running) else None

    @property
    def is_busy(self) -> bool:
        if isinstance(self.stage, Resting):
            return False
        return self.attempt is None or self.attempt.is_busy

    @property
    def is_paused(self) -> bool:
        return self.attempt is not None and self.attempt.is_paused

    # What the coordinator tells us.

    def begin(self) -> None:
        self._enter(self.muster.begin(is_first=True))

    def take_over(self, gone: Collection[Peer], loss: Loss) -> None:
        if self.lead.ledger.is_resting:
            self.journal.notice("its coordinator has gone, so the job cannot be run again")
            self._enter(Over(Concluding(self.lead.ledger.last_cause)))
        elif self.rules.config.job.watch:  # only the last coordinator knew of the latest code
            self._enter(Over(Concluding(causes.after_takeover(self.last_layout, gone, loss))))
        elif self.lead.ledger.running:
            cause = causes.after_takeover(self.last_layout, gone, loss)
            self._enter(self._after_failure(None, cause))
        else:
            self._enter(self.muster.begin(is_first=False))

    def joined(self, member: Member) -> None:
        if self.new_code:
            self.effects.send(member.connection, self.new_code)
        if not (attempt := self.attempt):
            return
        member.part = Part.SPARE
        if len(attempt.layout.nodes) < min(len(self.members), self.rules.max_nodes):
            if len(self.members.chosen()) > len(attempt.layout.nodes):
                attempt.make_room()

    def left(self, member: Member, loss: Loss) -> None:
        if attempt := self.attempt:
            attempt.note_loss(member.id, loss)
            attempt.forget(member.id)

    def on_tick(self) -> None:
        if self.attempt:
            self.attempt.on_tick(self.lead.clock)
        limit = self.rules.config.timeouts.job
        if limit and self.lead.ran_for >= limit:
            summary = f"the job ran for timeouts.job ({limit:g} s)"
            self._stop_this_run(m.StopRequest("timeout", summary, 124))

    def hear(self, member: Member, message: m.Message) -> None:
        match message:
            case m.RanksStarted():
                details = message.details | {"attempt": message.attempt, "host": member.host}
                details["gang"] = message.gang
                self.journal.tell(records.load_fields(events.RanksStarted, details), member)
            case m.Notice() if message.findings:
                examined = events.Examined(host=member.host, findings=message.findings)
                self.journal.tell(examined, member)
            case m.Notice():
                if self.journal.notice(message.message, member) and message.in_report:
                    self.notes.append(message.message)
            case m.Debugger():
                self._debugger(member, message)
            case m.StopRequest():
                self._asked_to_stop(member, message)
            case m.DumpRequest():
                self.dumps_wanted.append(message.id)
            case m.Checked() if isinstance(self.stage, Gathering):
                self.stage.checks[member.id] = message
            case m.Restored() if isinstance(self.stage, Gathering):
                self.stage.restored = message
            case m.Look() if self.attempt:
                self.attempt.pass_on(message)
            case m.Seen() if asker := self.members.by_id.get(message.look.asker):
                self.effects.send(asker.connection, message)
            case m.Imported():
                self.sources.update(message.files)
            case m.Rerun():
                self._wake(message)
            case m.EndAttempt() if self.attempt and self.attempt.layout.attempt <= message.attempt:
                self._end_the_attempt()
            case m.Kill() | m.PassOn() | m.Typed():
                self.effects.send_all(self.members.by_connection, message)
            case _ if isinstance(message, m.AboutRanks) and self.attempt:
                if isinstance(message, m.RanksEnded) and self.attempt.is_meant_by(message):
                    self.notes += message.notes
                self.attempt.hear(member, message)

    def _debugger(self, member: Member, message: m.Debugger) -> None:
        if not (self.attempt and self.attempt.is_meant_by(message)):
            return
        rank, state, gang = message.rank, message.state, message.gang
        who = f"rank {rank} of {gang}" if gang else f"rank {rank}"
        self.attempt.hear(member, message)
        if state != "waiting":
            paused = f"{who} is in the debugger; timeouts are paused"
            text = paused if state == "active" else None
            self.journal.tell(events.Debugger(rank=rank, state=state, gang=gang, message=text))
        if state == "quit":
            summary = f"the debugger on {who} was quit, or had no input"
            self._stop_this_run(m.StopRequest("cancelled", summary, 1))

    def _asked_to_stop(self, member: Member, request: m.StopRequest) -> None:
        may_lose_one = restarts.allows_for_a_lost_node(self.rules, self.lead.ledger.history)
        if not self.members.can_spare(member, request, may_lose_one):
            return self._stop_job(request)
        member.leaving = request
        attempt, is_own = self.attempt, member.connection == OWN
        if attempt:
            matters_if_done = is_own or request.may_have_reached_ranks
            attempt.note_loss(member.id, causes.LEFT, matters_if_done)
        if not is_own and not (attempt and member.id in attempt.losses):
            self.muster.dismiss(member)

    def _stop_this_run(self, request: m.StopRequest) -> None:
        if self.request is None:
            self._stop_job(request)
            self.ends_only_this_run = True

    def _stop_job(self, request: m.StopRequest) -> None:
        self.ends_only_this_run = False
        if isinstance(self.stage, Resting):
            if self.request is None:
                self.journal.tell(events.Stopping(reason=request.summary))
            self.request = dataclasses.replace(request, requeue=False)
        elif self.request is None:
            self.request = request
            text = f"ranks get SIG{request.signal} and {self.rules.config.timeouts.shutdown:g} s"
            if request.signal == "INT":
                text += "; Ctrl-C again kills them"
            self.journal.tell(
                events.Stopping(reason=request.summary, message=f"{request.summary}: {text}")
            )
        elif request.kind == "cancelled" and request.scope != "node":
            self.request = dataclasses.replace(self.request, requeue=False)

    def report(self, phase: Concluding) -> Report:
        attempts, run_id = self.muster.next_attempt, self.journal.run_id
        report = make_report(phase.cause, attempts, run_id, self.endings, self.notes)
        report = dataclasses.replace(report, excluded=self.bad_nodes.excluded)
        is_requeued = self.request.requeue if self.request else phase.requeue
        return dataclasses.replace(report, state="requeued") if is_requeued else report

    # Stages. Each method returns the next one, or None to stay.

    def advance(self, is_timed: bool) -> Concluding | Deposed | None:
        while following := self._step(is_timed):
            self._enter(following)
            is_timed = True
        return self.stage.phase if isinstance(self.stage, Over) else None

    def _enter(self, stage: Stage) -> None:
        self.stage = checked(MAY_FOLLOW, self.stage, stage)

    def _step(self, is_timed: bool) -> Stage | None:
        match stage := self.stage:
            case Gathering() if self.request:
                return Over(Concluding(causes.requested(self.request)))
            case Gathering() if self.woken_from and not self._has_its_nodes():
                return self._end_for_want_of_nodes(self.woken_from)
            case Gathering():
                return self.muster.advance(stage, is_timed)
            case Starting():
                return self._start(stage)
            case Running():
                return self._run(stage.attempt, is_timed)
            case Resting():
                return self._rest(stage)
        return None

    def _start(self, stage: Starting) -> Stage | None:
        lead = self.lead
        if not self.request and not self.majority.is_settled(lead.now):
            return None
        chosen, number = self.members.chosen(), lead.ledger.attempts - 1
        if self.request or not self.majority.has_roster_of(chosen):
            self.majority.amend(running=False, attempts=number)
            return stage.gathering
        layout, self.woken_from = self._lay_out(number, chosen), None
        if lead.started_at is None:
            lead.started_at = lead.clock
        for member in self.members:
            member.part = Part.SPARE
        for member in chosen:
            member.part = Part.ACTIVE
        self.effects.append(EmptyStore())
        self.journal.tell(events.AttemptStarted.of(layout, self._announcement(layout)))
        start = m.Start(PackedLayout.of(layout), lead.now.real)
        self.effects.send_all(self.members.by_connection, start)
        given = self.rules, layout, chosen, self.journal, lead.clock
        if self.rules.config.roles:
            return Running(Ensemble(*given, self.muster.number_for_a_gang))
        return Running(Attempt(*given))

    def _lay_out(self, number: int, chosen: list[Member]) -> Layout:
        own, nodes, config = self.members.own, self.members.nodes(chosen), self.rules.config
        if config.roles:
            nodes = tuple(dataclasses.replace(node, processes=0) for node in nodes)
        host = self.store_host or self.members.addresses([own])[0]
        ports = gangs.store_ports(config, own.hello.node)
        return Layout(self.journal.run_id, number, nodes, host, own.hello.port, ports)

    def _announcement(self, layout: Layout) -> str | None:
        if self.rules.all_nodes == 1:
            return None
        size = sum(node.processes for node in layout.nodes)
        what = ", ".join(self.rules.config.roles) or f"{size} ranks"
        return f"attempt {layout.attempt}: {what} on {len(layout.nodes)} nodes"

    def _enlist_a_spare(self, attempt: JobsAttempt) -> None:
        """With an even number of nodes, a spare gets a vote. Two can then outlive either one. A
        single node needs two spares for that."""
        count, majority = len(attempt.layout.nodes), self.majority
        votes = 2 if count == 1 else 1 - count % 2
        has_spares = max(len(self.members), len(majority.voters)) > count
        if not votes or not has_spares or attempt.losses or not self.rules.survives_nodes:
            return
        active = [member for member in self.members if member.part is Part.ACTIVE]
        roster = active + [member for member in self.members if member.part is Part.SPARE][:votes]
        if majority.is_settled(self.lead.now) and not majority.has_roster_of(roster):
            self.muster.propose(roster)

    def _run(self, attempt: JobsAttempt, is_timed: bool) -> Stage | None:
        now, clock = self.lead.now, self.lead.clock
        if is_timed:
            self._enlist_a_spare(attempt)
            self.bad_nodes.attempt_goes_on(attempt, clock - attempt.began)
        attempt.request = attempt.request or self.request
        while self.dumps_wanted:
            attempt.dumps_wanted.append(self.dumps_wanted.pop(0))
        attempt.advance(now, clock)
        if not attempt.is_over:
            return None
        self.endings, cause = attempt.final_evidence(), attempt.close(now, self.request)
        self.bad_nodes.attempt_ended(attempt, cause, isinstance(attempt.outcome, Succeeded))
        if isinstance(attempt.outcome, Outgrown):
            self._tell_end(attempt, None, "a node has joined; restarting with it")
            return self._gather_again(0)
        if isinstance(attempt.outcome, Failed) and cause and not self.request:
            return self._after_failure(attempt, cause)
        self._tell_end(attempt, cause)
        return self._after_the_last_attempt(cause)

    def _after_failure(self, attempt: JobsAttempt | None, cause: Cause) -> Stage:
        """There is no `attempt` if it ran under another coordinator."""
        lasted = self.lead.clock - attempt.began if attempt else restarts.EARLY
        nodes, bad_nodes, ledger = len(self.members.chosen()), self.bad_nodes, self.lead.ledger
        is_left_out = attempt is not None and bad_nodes.hardware_failed(attempt, cause)
        failed = (
            attempt.outcome if attempt and isinstance(attempt.outcome, Failed) else Failed(cause)
        )
        rules = self.rules.of_role(failed.role) if failed.role else self.rules
        decision = restarts.decide(rules, ledger.history, cause, lasted, nodes, is_left_out)
        if failed.given_up and not is_left_out:
            decision = failed.given_up
        if bad_nodes.is_short_for_good and self.rules.replaces == "job":
            decision = restarts.TryAgain(ledger.history, 0, "going on with other nodes")
        if isinstance(decision, restarts.GiveUp):
            self.notes += filter(None, [decision.note])
            self._tell_end(attempt, cause)
            return self._after_the_last_attempt(cause)
        lines = render.explain(dataclasses.replace(cause, advice=""), self.rules.cwd, stacks=0)
        head = f"attempt {ledger.attempts - 1} failed ({cause.kind}); {decision.words}"
        self._tell_end(attempt, cause, "\n".join([head, *lines]))
        if attempt:
            bad_nodes.crashed(attempt, cause, lasted)
        self.muster.last_cause = cause
        self.majority.amend(history=decision.history)
        return self._gather_again(decision.delay)

    def _tell_end(
        self, attempt: JobsAttempt | None, cause: Cause | None, text: str | None = None
    ) -> None:
        event = events.AttemptEnded(
            attempt=self.lead.ledger.attempts - 1, cause=cause, message=text
        )
        if attempt:
            event = dataclasses.replace(
                event, stopped_at=attempt.stopped_at, stalled_for=attempt.stalled_for
            )
        self.journal.tell(event)

    def _gather_again(self, delay: float) -> Gathering:
        self.majority.amend(running=False)
        for member in list(self.members):
            if member.leaving and member.connection != OWN:
                self.muster.dismiss(member)
            else:
                member.part = Part.WAITING
        return self.muster.begin(is_first=False, delay=delay)

    # Under job.watch.

    def _end_the_attempt(self) -> None:
        """Asked again, it kills the ranks."""
        if self.request:
            self.effects.send_all(self.members.by_connection, m.Kill())
        summary = "the attempt was ended from the keyboard"
        self._stop_this_run(m.StopRequest("cancelled", summary, 143))

    def _has_its_nodes(self) -> bool:
        return len(self.members.chosen()) >= self.rules.config.topology.min_nodes

    def _end_for_want_of_nodes(self, last: Resting) -> Over:
        self.journal.notice("a node has gone, so the job cannot be run again")
        return Over(Concluding(last.cause))

    def _after_the_last_attempt(self, cause: Cause | None) -> Resting | Over:
        has_its_nodes = self._has_its_nodes()
        is_asked_to_end = self.request is not None and not self.ends_only_this_run
        is_leaving = any(member.leaving for member in self.members)
        if not self.rules.config.job.watch or is_asked_to_end or is_leaving or not has_its_nodes:
            return Over(Concluding(cause))
        self.request = self.lead.started_at = None
        self.muster.last_cause = cause
        self.muster.propose(None, running=False, is_resting=True)
        attempts = self.lead.ledger.attempts
        self.journal.tell(rest.announcement(self.rules, cause, attempts, self.sources))
        return Resting(cause, self.lead.clock)

    def _wake(self, rerun: m.Rerun) -> None:
        if not isinstance(self.stage, Resting) or self.stage.is_woken:
            return
        if rerun.after == self.lead.ledger.attempts:
            self.stage.is_woken, self.new_code = True, rerun
            self.effects.send_all(self.members.by_connection, rerun)
            text = "; ".join(filter(None, [rerun.reason, "running it again"]))
            self.journal.tell(events.Rerunning(message=text))

    def _rest(self, stage: Resting) -> Stage | None:
        limit = self.rules.config.timeouts.watch
        if self.request:
            return Over(Concluding(stage.cause))
        if stage.is_woken:
            self.woken_from = stage
            self.notes.clear()
            self.journal.forget_what_was_said()
            self.muster.last_cause = None
            self.bad_nodes.forget_suspicions()
            self.majority.amend(history=Ledger().history, is_resting=False)
            return self._gather_again(0)
        if limit and self.lead.clock - stage.since >= limit:
            self.journal.notice(
                f"nothing has run for timeouts.watch ({limit:g} s), so the job ends"
            )
            return Over(Concluding(stage.cause))
        if not self._has_its_nodes():
            return self._end_for_want_of_nodes(stage)
        return None
