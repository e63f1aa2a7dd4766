"""The coordinator: gather nodes, start an attempt, end it, and decide what comes next."""

import dataclasses

from launcher.control import causes
from launcher.control.causes import Loss
from launcher.control.cluster.gathering import Gathering
from launcher.control.cluster.health import BadNodes
from launcher.control.cluster.majority import Majority
from launcher.control.cluster.members import Member, Members, Role
from launcher.control.effects import (
    OWN,
    Advertise,
    Close,
    Connection,
    Effects,
    EmptyStore,
    KeepEvidence,
    Moment,
)
from launcher.control.gang import restarts
from launcher.control.gang.attempt import (
    Attempt,
    Failed,
    Outgrown,
    Succeeded,
)
from launcher.control.journal import Journal
from launcher.control.phases import (
    Closing,
    Concluding,
    Deposed,
    Electing,
    Phase,
    Running,
    Starting,
    TakingOver,
)
from launcher.control.rules import Rules
from launcher.diagnosis import render
from launcher.diagnosis.quiet import circumstance
from launcher.model import events, records
from launcher.model import messages as m
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.ledger import Ledger
from launcher.model.packed import PackedLayout
from launcher.model.plan import Layout
from launcher.model.report import make_report

_FOR_THE_OTHERS_TO_HEAR = 5  # of a problem that ends the job before it starts, or of the report


class JobState:
    def __init__(
        self,
        rules: Rules,
        majority: Majority,
        now: Moment,
        store_host: str = "",
        last_layout: Layout | None = None,
        ran_for: float | None = None,
    ) -> None:
        """`store_host` is a name by which all nodes know ours. `last_layout` and `ran_for` are
        what our node knew of the job under its last coordinator."""
        self.rules, self.config, self.majority = rules, rules.config, majority
        self.members: Members = majority.members
        self.effects: Effects = majority.effects
        self.journal = Journal(self.members, self.effects)
        if majority.ledger.rosters:
            self.members.health = majority.ledger.health
        self.bad_nodes = BadNodes(rules, self.members, self.journal)
        self.store_host, self.last_layout = store_host, last_layout
        self.phase: Phase = Electing()
        self.now = self.ticked = now
        self.clock = 0.0
        """Seconds since we began, without those spent suspended or in a debugger."""
        self.started_at = None if ran_for is None else -ran_for
        self.predecessor_loss = causes.DISCONNECTED
        self.request: m.StopRequest | None = None
        self.unfit: Cause | None = None
        self.dumps_wanted: list[str] = []
        self.notes = list(majority.ledger.notes)
        self.last_cause = majority.ledger.last_cause
        self.endings: list[RankEvidence] = []

    @property
    def ledger(self) -> Ledger:
        return self.majority.ledger

    @property
    def is_elected(self) -> bool:
        return not isinstance(self.phase, Electing | Deposed)

    @property
    def attempt(self) -> Attempt | None:
        return self.phase.attempt if isinstance(self.phase, Running) else None

    @property
    def is_busy(self) -> bool:
        """Whether something may fall due well before the next tick."""
        return self.attempt is None or self.attempt.failed_at is not None

    def set_time(self, now: Moment) -> None:
        self.now, self.journal.time = now, now.wall

    # Nodes come and go.

    def admit(self, connection: Connection, hello: m.Hello, local: str, remote: str) -> None:
        if earlier := self.members.by_id.get(hello.node.id):
            self._lose(earlier, causes.DISCONNECTED)
        if isinstance(self.phase, Closing) and self.ledger.report:
            return self.effects.send(connection, m.Finished(self.ledger.report))
        host = hello.node.host
        objection = self.members.objection(hello) if connection != OWN else None
        if hello.problem and not objection:
            self.members.unfit += 1
            if connection == OWN or self.members.expected < self.rules.min_nodes:
                self.unfit = self.unfit or causes.unfit(host, hello.problem)
            else:
                objection = hello.problem
        if objection:
            self.effects.send(connection, m.Refused(objection))
            self.effects.append(Close(connection))
            self.journal.tell(events.Refused(message=f"{host} was refused, and told: {objection}"))
            return
        member = Member(connection, hello, local, remote, self.now.awake, self.now, self.now.awake)
        self.members.add(member)
        if self.attempt:
            member.role = Role.SPARE
        own = self.members.own
        # After a takeover every voter comes at once, and all get the ledger with the next proposal.
        is_returning = isinstance(self.phase, TakingOver) and member.id in self.majority.voters
        ledger = None if is_returning or self.ledger.version == hello.version else self.ledger
        is_spare = len(self.members) > self.rules.max_nodes
        self.effects.send(connection, m.Welcome(own.id, own.host, ledger, is_spare))
        self.majority.joined(member)
        self.journal.joined(member)
        self.journal.tell(events.NodeJoined(host=host, node_rank=hello.node_rank), member)
        if hello.program != own.hello.program:
            self.journal.notice(
                f"{host} and {own.host} disagree on job.command or job.args; going on"
            )
        self._grow()

    def _grow(self) -> None:
        attempt = self.attempt
        if attempt and len(attempt.layout.nodes) < min(len(self.members), self.rules.max_nodes):
            if len(self.members.chosen()) > len(attempt.layout.nodes):
                attempt.make_room()

    def disconnected(self, connection: Connection) -> Member | None:
        """Returns the node that it led to."""
        if member := self.members.by_connection.get(connection):
            self._lose(member, causes.DISCONNECTED)
        return member

    def _lose(self, member: Member, loss: Loss) -> None:
        self._remove(member, loss)
        self.effects.append(Close(member.connection))
        self.majority.went_missing(member, self.now)

    def _remove(self, member: Member, loss: Loss) -> None:
        self.members.remove(member)
        if attempt := self.attempt:
            attempt.note_loss(member.id, loss)
            attempt.forget(member.id)
        if not isinstance(self.phase, Closing):
            self.journal.left(member)
            self.journal.tell(events.NodeLeft(host=member.host, how=loss.how), member)

    def _dismiss(self, member: Member) -> None:
        assert member.leaving
        cause = causes.requested(member.leaving)
        if member.role is Role.SPARE and not self.members.left_out(member):
            summary = f"{cause.summary}; this node was a spare, and the job goes on"
            cause = dataclasses.replace(cause, summary=summary)
        self.effects.send(member.connection, m.Dismissed(cause))
        self._remove(member, causes.LEFT)
        self.majority.departed(member.id)

    # What they say.

    def hear(self, member: Member, message: m.Message) -> None:
        match message:
            case m.Pulse() if member.ticked:
                member.confirmed, member.ticked = member.ticked, None
            case m.Accepted():
                self.majority.accepted(member, message.number)
            case m.RanksStarted():
                details = message.details | {"attempt": message.attempt, "host": member.host}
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
            case m.Checked() if isinstance(self.phase, Gathering):
                self.phase.checks[member.id] = message
            case m.Restored() if isinstance(self.phase, Gathering):
                self.phase.restored = message
            case m.Look() if self.attempt:
                self.attempt.pass_on(message)
            case m.Seen() if asker := self.members.by_id.get(message.look.asker):
                self.effects.send(asker.connection, message)
            case m.Kill() | m.PassOn():
                self.effects.send_all(self.members.by_connection, message)
            case m.Crashed():
                self._lose(member, causes.crashed(message.error))
            case _ if isinstance(message, m.AboutRanks) and self.attempt:
                if isinstance(message, m.RanksEnded) and message.attempt == self.attempt.number:
                    self.notes += message.notes
                self.attempt.hear(member, message)
        member.heard_at = self.now.awake

    def _debugger(self, member: Member, message: m.Debugger) -> None:
        if not self.attempt or message.attempt != self.attempt.number:
            return
        rank, state = message.rank, message.state
        if state in ("waiting", "active"):
            self.attempt.set_paused(member.id, True)
        if state != "waiting":
            paused = f"rank {rank} is in the debugger; timeouts are paused"
            text = paused if state == "active" else None
            self.journal.tell(events.Debugger(rank=rank, state=state, message=text))
        if state == "quit":
            summary = f"the debugger on rank {rank} was quit, or had no input"
            self._stop_job(m.StopRequest("cancelled", summary, 1))

    def _asked_to_stop(self, member: Member, request: m.StopRequest) -> None:
        if not self.members.can_spare(member, request, self.ledger.history):
            return self._stop_job(request)
        member.leaving = request
        attempt, is_own = self.attempt, member.connection == OWN
        if attempt:
            matters_if_done = is_own or request.may_have_reached_ranks
            attempt.note_loss(member.id, causes.LEFT, matters_if_done)
        if not is_own and not (attempt and member.id in attempt.losses):
            self._dismiss(member)

    def _stop_job(self, request: m.StopRequest) -> None:
        if self.request is None:
            self.request = request
            text = f"ranks get SIG{request.signal} and {self.config.timeouts.shutdown:g} s"
            if request.signal == "INT":
                text += "; Ctrl-C again kills them"
            self.journal.tell(events.Stopping(message=f"{request.summary}: {text}"))
        elif request.kind == "cancelled" and request.scope != "node":
            self.request = dataclasses.replace(self.request, requeue=False)

    # Time.

    def keep_time(self) -> None:
        """One clock for all nodes, sent to each with its heartbeat."""
        passed = self.now.awake - self.ticked.awake
        if passed < self.rules.tick * 0.9:
            return
        self.ticked = self.now
        if not (self.attempt and self.attempt.paused):
            self.clock += passed
        due = []
        for member in list(self.members):
            is_silent = self.now.awake - member.confirmed.awake > self.rules.heartbeat
            if is_silent and member.connection != OWN:
                self._lose(member, causes.silent(self.rules.heartbeat))
            elif member.ticked is None:
                member.ticked = self.now
                due.append(member.connection)
        ran_for = 0.0 if self.started_at is None else self.clock - self.started_at
        self.effects.send_all(due, m.Tick(self.clock, self.now.real, self.is_elected, ran_for))
        if self.attempt:
            self.attempt.on_tick(self.clock)
        if (limit := self.config.timeouts.job) and ran_for >= limit:
            summary = f"the job ran for timeouts.job ({limit:g} s)"
            self._stop_job(m.StopRequest("timeout", summary, 124))

    # The life of the job.

    def advance(self, is_timed: bool) -> None:
        """Take every decision that is due. What costs a look at each node waits for a step that
        `is_timed`, so that a crowd of messages costs only as much as there are messages."""
        if self.is_elected and not isinstance(self.phase, Closing):
            if not self.majority.still_holds(self.now, is_timed):
                self.phase = Deposed("this node has lost touch with most of the job's nodes")
        while True:
            phase = self.phase
            match phase:
                case Electing():
                    self._elect(is_timed)
                case TakingOver() if is_timed:
                    self._take_over(phase)
                case Gathering():
                    self._gather(phase, is_timed)
                case Starting():
                    self._start(phase)
                case Running():
                    if is_timed:
                        self._enlist_a_spare(phase.attempt)
                        lasted = self.clock - phase.attempt.began
                        self.bad_nodes.attempt_goes_on(phase.attempt, lasted)
                    self._run(phase.attempt)
                case Concluding():
                    self._conclude(phase)
                case Closing() if len(self.members) == 1 or self.now.awake >= phase.deadline:
                    assert self.ledger.report
                    self.effects.send(OWN, m.Finished(self.ledger.report))
            if self.phase is phase:
                return
            is_timed = True

    def _elect(self, is_timed: bool) -> None:
        if not self.majority.elect(self.now, is_timed):
            return
        self.journal.open(self.ledger.run_id or self.rules.run_id)
        self.effects.append(Advertise())
        if self.majority.voters:
            self.phase = TakingOver(self.majority.absences.keys() - {self.majority.predecessor})
        else:
            own, self.phase = self.members.own, self._gathering(is_first=True)
            self.journal.tell(events.NodeJoined(host=own.host, node_rank=own.hello.node_rank))

    def _take_over(self, phase: TakingOver) -> None:
        all_are_here = phase.awaited.isdisjoint(self.majority.absences)
        if not (all_are_here or self.request or self.majority.is_settled(self.now)):
            return
        own, predecessors = self.members.own, self.majority.voters
        self.phase = self._gathering(is_first=False)
        text = f"{own.host} now coordinates the job"
        self.journal.tell(events.Coordinator(host=own.host, message=text))
        if self.ledger.report:
            self.phase = Concluding(self.ledger.report.cause)
        elif self.ledger.running:
            gone = [peer for peer in predecessors.values() if peer.id not in self.members.by_id]
            cause = causes.after_takeover(self.last_layout, gone, self.predecessor_loss)
            self._after_failure(None, cause)

    def _gathering(self, is_first: bool, delay: float = 0) -> Gathering:
        return Gathering(self.rules, self.members, self.journal, self.now.awake, is_first, delay)

    def _gather(self, phase: Gathering, is_timed: bool) -> None:
        if self.request:
            self.phase = Concluding(causes.requested(self.request))
        elif self.unfit:
            has_everyone = len(self.members) >= (self.rules.granted or self.rules.all_nodes)
            if has_everyone or self.clock >= _FOR_THE_OTHERS_TO_HEAR:
                self.phase = Concluding(self.unfit)
        elif is_timed or self.majority.has_news or len(self.members) == self.members.expected:
            if self.majority.is_settled(self.now):
                self._choose_nodes(phase)

    def _choose_nodes(self, phase: Gathering) -> None:
        if self.bad_nodes.is_short_for_good:
            return self._give_up_for_want_of_nodes()
        self._dismiss_bad_nodes()
        chosen, leaving = self.members.chosen(), self.members.own.leaving
        if leaving and chosen:
            self._hand_over(chosen)
        elif leaving:
            self.phase = Concluding(self.last_cause or causes.requested(leaving))
        elif phase.has_failed(len(chosen), self.now.awake):
            if self.last_cause:
                self.notes.append(f"not restarted for want of nodes: {phase.shortfall()}")
            self.phase = Concluding(self.last_cause or phase.cause())
        elif phase.may_start(len(chosen), self.now.awake):
            self._check_and_start(phase, chosen)
        elif self.ledger.rosters and not self.majority.has_roster_of(chosen):
            self._propose(chosen)  # so that the next loss is judged among those that are left

    def _check_and_start(self, phase: Gathering, chosen: list[Member]) -> None:
        number = max(self.ledger.attempts, self.rules.first_attempt)
        if (answers := phase.checked(chosen, number)) is None:
            return
        if cause := self.bad_nodes.weigh_checks(answers):
            self.phase = Concluding(cause)
        elif chosen == self.members.chosen():
            self._restore_and_start(phase, chosen, number)

    def _restore_and_start(self, phase: Gathering, chosen: list[Member], number: int) -> None:
        restored = phase.files_restored(chosen, number, self.majority.epoch)
        if restored and restored.problem and self.last_cause:
            self.notes.append(f"not restarted: {restored.problem}")
            self.phase = Concluding(self.last_cause)
        elif restored and restored.problem:
            self.phase = Concluding(circumstance("start_failed", restored.problem, "", 1))
        elif restored:
            self._propose(chosen, attempts=number + 1, running=True)
            self.phase = Starting(phase)

    def _dismiss_bad_nodes(self) -> None:
        """Our own stays to coordinate, unless it has to make way for its replacement."""
        for member in list(self.members) if self.members.health.left_out else ():
            bad, is_own = self.members.left_out(member), member.connection == OWN
            if bad and not bad.stands_by and (not is_own or self.rules.replaces == "node"):
                summary = f"this node was left out of the job, because {bad.reason}"
                member.leaving = m.StopRequest("node_lost", summary, 1, scope="node")
                if not is_own:
                    self._dismiss(member)

    def _give_up_for_want_of_nodes(self) -> None:
        requeue = self.rules.replaces == "job"
        if self.last_cause and not requeue:
            self.notes.append("not restarted: too few nodes are fit to run the job")
        self.phase = Concluding(self.last_cause or self.bad_nodes.shortfall(), requeue)

    def _hand_over(self, chosen: list[Member]) -> None:
        """Our own node is leaving. The others need a roster without it first."""
        if self.ledger.rosters and not self.majority.has_roster_of(chosen):
            self._propose(chosen)
            return
        own, self.phase = self.members.own, Deposed(None)
        if own.leaving and self.members.left_out(own):
            self.effects.send(OWN, m.Dismissed(causes.requested(own.leaving)))

    def _propose(self, chosen: list[Member], **changes: object) -> None:
        last = self.last_cause and dataclasses.replace(self.last_cause, stacks=(), waiting=())
        changes |= {"run_id": self.journal.run_id, "notes": tuple(self.notes), "last_cause": last}
        self.majority.propose(chosen, changes | {"health": self.members.health})

    def _start(self, phase: Starting) -> None:
        if not self.request and not self.majority.is_settled(self.now):
            return
        chosen = self.members.chosen()
        if self.request or not self.majority.has_roster_of(chosen):  # a node has come or gone
            self.majority.amend(running=False, attempts=self.ledger.attempts - 1)
            self.phase = phase.gathering
            return
        own, nodes = self.members.own, self.members.nodes(chosen)
        store_host = self.store_host or self.members.addresses([own])[0]
        number = self.ledger.attempts - 1
        layout = Layout(self.journal.run_id, number, nodes, store_host, own.hello.port)
        if self.started_at is None:
            self.started_at = self.clock
        for member in self.members:
            member.role = Role.SPARE
        for member in chosen:
            member.role = Role.ACTIVE
        summary = tuple(events.Participant(n.id, n.host, n.processes) for n in nodes)
        text = None
        if self.rules.all_nodes > 1:
            size = sum(node.processes for node in nodes)
            text = f"attempt {number}: {size} ranks on {len(nodes)} nodes"
        self.effects.append(EmptyStore())
        self.journal.tell(events.AttemptStarted(attempt=number, nodes=summary, message=text))
        start = m.Start(PackedLayout.of(layout), self.now.real)
        self.effects.send_all(self.members.by_connection, start)
        self.phase = Running(Attempt(self.rules, layout, chosen, self.journal, self.clock))

    def _enlist_a_spare(self, attempt: Attempt) -> None:
        """With an even number of nodes, a spare gets a vote. Two can then outlive either one. A
        single node needs two spares for that."""
        count, majority = len(attempt.layout.nodes), self.majority
        votes = 2 if count == 1 else 1 - count % 2
        has_spares = max(len(self.members), len(majority.voters)) > count
        if not votes or not has_spares or attempt.losses or not self.rules.survives_nodes:
            return
        active = [member for member in self.members if member.role is Role.ACTIVE]
        roster = active + [member for member in self.members if member.role is Role.SPARE][:votes]
        if majority.is_settled(self.now) and not majority.has_roster_of(roster):
            self._propose(roster)

    def _run(self, attempt: Attempt) -> None:
        attempt.request = attempt.request or self.request
        while self.dumps_wanted:
            attempt.dumps_wanted.append(self.dumps_wanted.pop(0))
        attempt.advance(self.now, self.clock)
        if not attempt.is_over:
            return
        self.endings, cause = attempt.final_evidence(), attempt.cause(self.request)
        if cause:
            self.effects.append(KeepEvidence(attempt.number, attempt.evidence or self.endings))
        attempt.paces.finish(self.now)
        self.bad_nodes.attempt_ended(attempt, cause, isinstance(attempt.outcome, Succeeded))
        if isinstance(attempt.outcome, Outgrown):
            self._tell_end(attempt, None, "a node has joined; restarting with it")
            self._gather_again(0)
        elif isinstance(attempt.outcome, Failed) and cause and not self.request:
            self._after_failure(attempt, cause)
        else:
            self._tell_end(attempt, cause)
            self.phase = Concluding(cause)

    def _after_failure(self, attempt: Attempt | None, cause: Cause) -> None:
        """There is no `attempt` if it ran under another coordinator."""
        lasted = self.clock - attempt.began if attempt else restarts.EARLY
        nodes, bad_nodes = len(self.members.chosen()), self.bad_nodes
        is_left_out = attempt is not None and bad_nodes.hardware_failed(attempt, cause)
        decision = restarts.decide(
            self.rules, self.ledger.history, cause, lasted, nodes, is_left_out
        )
        if bad_nodes.is_short_for_good and self.rules.replaces == "job":
            decision = restarts.TryAgain(self.ledger.history, 0, "going on with other nodes")
        match decision:
            case restarts.GiveUp(note):
                self.notes += filter(None, [note])
                self._tell_end(attempt, cause)
                self.phase = Concluding(cause)
            case restarts.TryAgain(history, delay, words):
                brief = dataclasses.replace(cause, advice="")
                lines = render.explain(brief, self.rules.cwd, stacks=0)
                head = f"attempt {self.ledger.attempts - 1} failed ({cause.kind}); {words}"
                self._tell_end(attempt, cause, "\n".join([head, *lines]))
                if attempt:
                    bad_nodes.crashed(attempt, cause, lasted)
                self.last_cause = cause
                self.majority.amend(history=history)
                self._gather_again(delay)

    def _tell_end(
        self, attempt: Attempt | None, cause: Cause | None, text: str | None = None
    ) -> None:
        event = events.AttemptEnded(attempt=self.ledger.attempts - 1, cause=cause, message=text)
        if attempt:
            event = dataclasses.replace(
                event, stopped_at=attempt.stopped_at, stalled_for=attempt.stalled_for
            )
        self.journal.tell(event)

    def _gather_again(self, delay: float) -> None:
        self.phase = self._gathering(is_first=False, delay=delay)
        self.majority.amend(running=False)
        for member in list(self.members):
            if member.leaving and member.connection != OWN:
                self._dismiss(member)
            else:
                member.role = Role.WAITING

    def _conclude(self, phase: Concluding) -> None:
        if not self.majority.is_settled(self.now, ranks_matter=False):
            return
        if not phase.proposed:
            phase.proposed = True
            attempts = max(self.ledger.attempts, self.rules.first_attempt)
            report = make_report(
                phase.cause, attempts, self.journal.run_id, self.endings, self.notes
            )
            report = dataclasses.replace(report, excluded=self.bad_nodes.excluded)
            if self.request.requeue if self.request else phase.requeue:
                report = dataclasses.replace(report, state="requeued")
            self.majority.propose(None, {"report": self.ledger.report or report})
            return self._conclude(phase)
        assert self.ledger.report
        report, text = self.ledger.report, None
        if report.cause and not report.final:
            text = f"{report.cause.summary}; the job is requeued"
        self.journal.tell(
            events.Finished(
                state=report.state,
                exit_code=report.exit_code,
                cause=report.cause,
                run_dir=self.rules.run_dir,
                message=text,
            )
        )
        others = (connection for connection in self.members.by_connection if connection != OWN)
        self.effects.send_all(others, m.Finished(report))
        self.phase = Closing(self.now.awake + _FOR_THE_OTHERS_TO_HEAR)
