"""The coordinator's part in the cluster: be elected, know who is here, and give out the report."""

from collections.abc import Collection
from typing import Protocol

from launcher.control import causes
from launcher.control.causes import Loss
from launcher.control.cluster.majority import Majority
from launcher.control.cluster.members import Member, Members
from launcher.control.cluster.phases import (
    MAY_FOLLOW,
    Closing,
    Concluding,
    Deposed,
    Electing,
    Leading,
    Phase,
    TakingOver,
)
from launcher.control.effects import OWN, Advertise, Close, Connection, Effects, Moment
from launcher.control.journal import Journal
from launcher.control.rules import Rules
from launcher.control.transitions import checked
from launcher.model import events
from launcher.model import messages as m
from launcher.model.evidence import Cause
from launcher.model.ledger import Ledger, Peer
from launcher.model.report import Report

FOR_THE_OTHERS_TO_HEAR = 5  # of a problem that ends the job before it starts, or of the report


class Work(Protocol):
    """What a coordinator leads. It is told of nodes and messages in every phase."""

    request: m.StopRequest | None

    @property
    def is_busy(self) -> bool:
        """Whether something may fall due well before the next tick."""

    @property
    def is_paused(self) -> bool:
        """Whether the job's clock stands still."""

    def begin(self) -> None:
        """This coordinator has founded the job."""

    def take_over(self, gone: Collection[Peer], loss: Loss) -> None:
        """It has found the job under way. `gone` are voters that have not come back."""

    def joined(self, member: Member) -> None: ...

    def left(self, member: Member, loss: Loss) -> None: ...

    def hear(self, member: Member, message: m.Message) -> None: ...

    def on_tick(self) -> None: ...

    def advance(self, is_timed: bool) -> Concluding | Deposed | None:
        """Take every decision that is due. Returns a phase once there is no more to lead."""

    def report(self, phase: Concluding) -> Report: ...


class Coordinator:
    work: Work

    def __init__(
        self, rules: Rules, majority: Majority, now: Moment, ran_for: float | None
    ) -> None:
        """`ran_for` is what our node knew under its last coordinator. Set `work` next."""
        self.rules, self.majority = rules, majority
        self.members: Members = majority.members
        self.effects: Effects = majority.effects
        self.journal = Journal(self.members, self.effects)
        if majority.ledger.rosters:
            self.members.health = majority.ledger.health
        self.phase: Phase = Electing()
        self.now = self.ticked = now
        self.clock = 0.0
        """Seconds since we began, without those spent suspended or in a debugger."""
        self.started_at = None if ran_for is None else -ran_for
        self.predecessor_loss = causes.DISCONNECTED
        self.unfit: Cause | None = None
        """Why a node that the job needs cannot run it."""

    @property
    def ledger(self) -> Ledger:
        return self.majority.ledger

    @property
    def is_elected(self) -> bool:
        return not isinstance(self.phase, Electing | Deposed)

    # Nodes come and go.

    def admit(self, connection: Connection, hello: m.Hello, local: str, remote: str) -> None:
        if earlier := self.members.by_id.get(hello.node.id):
            self._lose(earlier, causes.DISCONNECTED)
        if isinstance(self.phase, Closing) and self.ledger.report:
            return self.effects.send(connection, m.Finished(self.ledger.report))
        host = hello.node.host
        if objection := self._objection(connection, hello):
            self.effects.send(connection, m.Refused(objection))
            self.effects.append(Close(connection))
            self.journal.tell(events.Refused(message=f"{host} was refused, and told: {objection}"))
            return
        member = Member(connection, hello, local, remote, self.now.awake, self.now, self.now.awake)
        self.members.add(member)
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
        self.work.joined(member)

    def _objection(self, connection: Connection, hello: m.Hello) -> str | None:
        """An unfit node that the job cannot do without is let in, to hear how the job ends."""
        objection = self.members.objection(hello) if connection != OWN else None
        if objection or not hello.problem:
            return objection
        self.members.unfit += 1
        if connection != OWN and self.members.expected >= self.rules.min_nodes:
            return hello.problem
        self.unfit = self.unfit or causes.unfit(hello.node.host, hello.problem)
        return None

    def disconnected(self, connection: Connection) -> Member | None:
        """Returns the node that it led to."""
        if member := self.members.by_connection.get(connection):
            self._lose(member, causes.DISCONNECTED)
        return member

    def dismiss(self, member: Member, cause: Cause) -> None:
        """Let a node go, on which no ranks are running."""
        self.effects.send(member.connection, m.Dismissed(cause))
        self._remove(member, causes.LEFT)
        self.majority.departed(member.id)

    def _lose(self, member: Member, loss: Loss) -> None:
        self._remove(member, loss)
        self.effects.append(Close(member.connection))
        self.majority.went_missing(member, self.now)

    def _remove(self, member: Member, loss: Loss) -> None:
        self.members.remove(member)
        self.work.left(member, loss)
        if not isinstance(self.phase, Closing):
            self.journal.left(member)
            self.journal.tell(events.NodeLeft(host=member.host, how=loss.how), member)

    def hear(self, member: Member, message: m.Message) -> None:
        match message:
            case m.Pulse():
                if member.ticked:
                    member.confirmed, member.ticked = member.ticked, None
            case m.Accepted():
                self.majority.accepted(member, message.number)
            case m.Crashed():
                self._lose(member, causes.crashed(message.error))
            case _:
                self.work.hear(member, message)
        member.heard_at = self.now.awake

    # Time.

    def set_time(self, now: Moment) -> None:
        self.now, self.journal.time = now, now.wall

    @property
    def ran_for(self) -> float:
        return 0.0 if self.started_at is None else self.clock - self.started_at

    def keep_time(self) -> None:
        """One clock for all nodes, sent to each with its heartbeat."""
        passed = self.now.awake - self.ticked.awake
        if passed < self.rules.tick * 0.9:
            return
        self.ticked = self.now
        if not self.work.is_paused:
            self.clock += passed
        due = []
        for member in list(self.members):
            is_silent = self.now.awake - member.confirmed.awake > self.rules.heartbeat
            if is_silent and member.connection != OWN:
                self._lose(member, causes.silent(self.rules.heartbeat))
            elif member.ticked is None:
                member.ticked = self.now
                due.append(member.connection)
        self.effects.send_all(due, m.Tick(self.clock, self.now.real, self.is_elected, self.ran_for))
        self.work.on_tick()

    # Phases. Each method returns the next one, or None to stay.

    def advance(self, is_timed: bool) -> None:
        """Take every decision that is due. What costs a look at each node waits for a step that
        `is_timed`, so that a crowd of messages costs only as much as there are messages."""
        while following := self._step(is_timed):
            self.phase, is_timed = checked(MAY_FOLLOW, self.phase, following), True

    def _step(self, is_timed: bool) -> Phase | None:
        match phase := self.phase:
            case Electing():
                return self._elect(is_timed)
            case Closing():
                self._close(phase)
            case Deposed():
                pass
            case _ if not self.majority.still_holds(self.now, is_timed):
                return Deposed("this node has lost touch with most of the job's nodes")
            case TakingOver() if is_timed:
                return self._take_over(phase)
            case Leading():
                return self.work.advance(is_timed)
            case Concluding():
                return self._conclude(phase)
        return None

    def _elect(self, is_timed: bool) -> Phase | None:
        if not self.majority.elect(self.now, is_timed):
            return None
        self.journal.open(self.ledger.run_id or self.rules.run_id)
        self.effects.append(Advertise())
        if self.majority.voters:
            return TakingOver(self.majority.absences.keys() - {self.majority.predecessor})
        own = self.members.own
        self.journal.tell(events.NodeJoined(host=own.host, node_rank=own.hello.node_rank))
        self.work.begin()
        return Leading()

    def _take_over(self, phase: TakingOver) -> Phase | None:
        all_are_here = phase.awaited.isdisjoint(self.majority.absences)
        if not (all_are_here or self.work.request or self.majority.is_settled(self.now)):
            return None
        host = self.members.own.host
        self.journal.tell(events.Coordinator(host=host, message=f"{host} now coordinates the job"))
        if self.ledger.report:
            return Concluding(self.ledger.report.cause)
        gone = [peer for peer in self.majority.voters.values() if peer.id not in self.members.by_id]
        self.work.take_over(gone, self.predecessor_loss)
        return Leading()

    def _conclude(self, phase: Concluding) -> Phase | None:
        if not self.majority.is_settled(self.now, ranks_matter=False):
            return None
        if not phase.proposed:
            phase.proposed = True
            self.majority.propose(None, {"report": self.ledger.report or self.work.report(phase)})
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
        return Closing(self.now.awake + FOR_THE_OTHERS_TO_HEAR)

    def _close(self, phase: Closing) -> None:
        if len(self.members) == 1 or self.now.awake >= phase.deadline:
            assert self.ledger.report
            self.effects.send(OWN, m.Finished(self.ledger.report))
