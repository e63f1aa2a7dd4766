"""One node: follow a coordinator, stop the ranks when that is lost, and find the next or be it."""

import dataclasses
import itertools
import math

from launcher.control import causes
from launcher.control.causes import Loss
from launcher.control.cluster.coordinator import Coordinator
from launcher.control.cluster.majority import Majority
from launcher.control.cluster.phases import Deposed
from launcher.control.cluster.search import Probe, Search, outranks
from launcher.control.cluster.states import (
    MAY_FOLLOW,
    CutOff,
    Ended,
    Ending,
    Following,
    Joining,
    State,
)
from launcher.control.cluster.stranded import Stranded
from launcher.control.effects import (
    OWN,
    Advertise,
    Close,
    Closed,
    Connection,
    Detached,
    Effect,
    Effects,
    EndedAlone,
    Input,
    JobEnded,
    Moment,
    Opened,
    Order,
    Received,
    Say,
    Send,
    TimePassed,
    TurnedAway,
)
from launcher.control.gang.own import OwnRanks
from launcher.control.job import JobState
from launcher.control.rules import Rules
from launcher.control.transitions import checked
from launcher.diagnosis.quiet import circumstance
from launcher.model import events
from launcher.model import messages as m
from launcher.model.evidence import Cause
from launcher.model.ledger import Address, Ledger, Peer
from launcher.model.report import make_report
from launcher.model.values import is_loopback

FIRST_CONNECTION: Connection = 1
"""The one by which a node has reached store.endpoint, if it does not host that itself."""
_WATCHERS = 3  # how many nodes look at store.endpoint as soon as the coordinator is late
_BRISK = 0.05


class NodeState:
    def __init__(
        self, rules: Rules, hello: m.Hello, now: Moment, founder: bool, store_host: str = ""
    ) -> None:
        """A `founder` hosts store.endpoint, which all nodes may know as `store_host`."""
        self.rules, self.hello, self.store_host = rules, hello, store_host
        self.id, self.now = hello.node.id, now
        self.effects, self.lead_effects = Effects(), Effects()
        self.search = Search(itertools.count(FIRST_CONNECTION + 1), self.effects)
        self.connections: dict[Connection, Opened] = {}
        self.state: State = Joining(FIRST_CONNECTION, now)
        self.lead: Coordinator | None = None
        """The coordinator inside this node."""
        self.may_found = founder
        self.ledger, self.promised = Ledger(), 0
        self.ranks = OwnRanks(self.id, self.effects)
        self.ran_for: float | None = None
        self.clock_offset = float("-inf")
        """Added to this node's monotonic clock, it gives the coordinator's."""
        self.led_until = math.inf
        """Until when no other attempt can have been decided on without us."""
        self.request: m.StopRequest | None = None
        self.notices: list[m.Notice] = []
        self.stranded: Stranded | None = None
        self.dead: str | None = None
        """A coordinator that we have seen die, until there is another."""
        if founder:
            self._stand()

    @property
    def patience(self) -> float:
        """How long may pass before the next `TimePassed`."""
        is_calm = isinstance(self.state, Following) and not (self.lead and self.lead.work.is_busy)
        if is_calm and not (self.lead and self._should_watch_the_endpoint(self.lead)):
            return self.rules.tick
        return _BRISK

    def ranks_may_run_for(self) -> float:
        """If this node were to freeze now: how long until the others count on its ranks' end."""
        rules = self.rules
        if self.ranks.running is None or not rules.survives_nodes:
            self.led_until = math.inf
        elif self.lead and self.lead.is_elected:
            self.led_until = self.lead.majority.backed_until()
        elif isinstance(self.state, Following):
            self.led_until = self.state.confirmed.awake + rules.heartbeat
        return self.led_until + rules.cut_off_grace + rules.slack / 2 - self.now.awake

    def step(self, now: Moment, happened: Input) -> list[Effect]:
        if isinstance(self.state, Ended):
            return []
        self.now = now
        if self.lead:
            self.lead.set_time(now)
        match happened:
            case TimePassed():
                self._keep_time()
            case Opened():
                self._opened(happened)
            case Received(connection, message):
                self._received(connection, message)
            case Closed():
                self._closed(happened)
            case TurnedAway(address, message):
                if self.lead:
                    text = f"a node at {address} was refused, and told: {message}"
                    self.lead.journal.tell(events.Refused(message=text))
            case _:
                self._from_ranks(happened)
        self._advance(isinstance(happened, TimePassed))
        return self.effects.take()

    def _enter(self, state: State) -> None:
        self.state = checked(MAY_FOLLOW, self.state, state)

    def _advance(self, is_timed: bool) -> None:
        while True:
            if lead := self.lead:
                lead.advance(is_timed)
            if self._pass_on_its_effects():
                is_timed = False
            elif lead and isinstance(lead.phase, Deposed) and self.lead is lead:
                self._resign(lead.phase.why)
            elif isinstance(self.state, CutOff) and self._may_move_on(self.state):
                self._stand()
                is_timed = True
            else:
                break
        if isinstance(self.state, Ending) and self.ranks.running is None:
            self.effects.append(self.state.effect)
            self._enter(Ended())

    # The coordinator inside this node.

    def _stand(self) -> None:
        """Offer to coordinate the job. A better offer makes us resign."""
        majority = Majority(self.rules, self.ledger, self.may_found, self.dead, self.lead_effects)
        self.lead = Coordinator(self.rules, majority, self.now, self.ran_for)
        self.lead.work = JobState(self.lead, self.store_host, self.ranks.layout)
        if self.stranded:
            self.lead.predecessor_loss = self.stranded.loss
        self.lead.set_time(self.now)
        self._enter(Joining(OWN, self.now))
        self.search.next_round = 0
        self.lead.admit(OWN, self._hello(), "", "127.0.0.1")

    def _resign(self, why: str | None, successor: Address | None = None) -> None:
        assert self.lead
        lead, self.lead, self.may_found = self.lead, None, False
        if lead.ledger.version > self.ledger.version:
            self.ledger = lead.ledger
        self.lead_effects.clear()
        for connection in lead.members.by_connection.keys() - {OWN}:
            self.effects.send(connection, m.Referral(self.id, successor))
            self._close(connection)
        self._cut_off(CutOff(), None, Loss("was lost: it could no longer be reached"), why)

    def _pass_on_its_effects(self) -> bool:
        """Returns whether there were any."""
        effects = self.lead_effects.take()
        for effect in effects:
            if not isinstance(effect, Send):
                self.effects.append(effect)
                continue
            if others := tuple(each for each in effect.connections if each != OWN):
                self.effects.append(Send(others, effect.message))
            if len(others) < len(effect.connections):
                self._from_coordinator(OWN, effect.message)
        return bool(effects)

    def _standing(self) -> m.Standing:
        ledger = self.lead.ledger if self.lead else self.ledger
        line = ledger.rosters[-1] if ledger.rosters else ()
        place = next((n for n, peer in enumerate(line) if peer.id == self.id), len(line))
        return m.Standing(
            node=self.id,
            port=self.hello.port,
            settings=self.rules.settings_digest,
            job=ledger.job,
            version=ledger.version,
            place=place,
            elected=bool(self.lead and self.lead.is_elected),
            leading=self.lead is not None,
        )

    def _should_watch_the_endpoint(self, lead: Coordinator) -> bool:
        """A new node there would otherwise start a second job."""
        there = lead.members.at_endpoint
        is_ours = there is not None and self.now.awake - there.heard_at < 2 * self.rules.tick
        return self.rules.survives_nodes and not (is_ours or self.hello.at_endpoint)

    # Connections.

    def _hello(self) -> m.Hello:
        ledger = self.ledger
        promised = max(self.promised, ledger.version.epoch)
        return dataclasses.replace(
            self.hello, job=ledger.job, version=ledger.version, promised=promised
        )

    def _is_ours(self, connection: Connection) -> bool:
        return isinstance(self.state, Joining | Following) and self.state.connection == connection

    def _close(self, connection: Connection) -> None:
        self.connections.pop(connection, None)
        self.search.probes.pop(connection, None)
        self.effects.append(Close(connection))

    def _opened(self, opened: Opened) -> None:
        self.connections[opened.connection] = opened
        if self._is_ours(opened.connection):
            self.effects.send(opened.connection, self._hello())
        elif opened.connection in self.search.probes:
            self.effects.send(opened.connection, m.Inquiry(self._standing()))

    def _closed(self, closed: Closed) -> None:
        self.connections.pop(closed.connection, None)
        if probe := self.search.probes.pop(closed.connection, None):
            if probe.expected and closed.nobody_there:
                self._found_dead(probe.expected)
            elif probe.expected:
                self.search.was_cut_off(probe)
            elif probe.address is None and self.lead and self.lead.is_elected:
                self.effects.append(Advertise())
        elif self._is_ours(closed.connection):
            self._lose_coordinator(causes.DISCONNECTED)
        elif self.lead and (member := self.lead.disconnected(closed.connection)):
            if member.id in self.lead.majority.absences:
                address = self.lead.majority.voters[member.id].address
                self.search.ask(address, self.now, expected=member.id)

    def _received(self, connection: Connection, message: m.Message) -> None:
        member = self.lead.members.by_connection.get(connection) if self.lead else None
        if self._is_ours(connection):
            self._from_coordinator(connection, message)
        elif self.lead and member:
            self.lead.hear(member, message)
        elif probe := self.search.probes.get(connection):
            self._answered(connection, probe, message)
        elif connection in self.connections and isinstance(message, m.Inquiry | m.Hello):
            self._approached(self.connections[connection], message)
        else:
            self._close(connection)

    # Finding the coordinator.

    def _approached(self, opened: Opened, message: m.Inquiry | m.Hello) -> None:
        lead, connection = self.lead, opened.connection
        if lead is None:
            return self.effects.send(connection, m.Referral(self.id, self._way_on(opened)))
        own = self._standing()
        if isinstance(message, m.Hello):
            is_of_another_job = message.job and own.job and message.job != own.job
            if message.version > own.version or is_of_another_job:
                return self._close(connection)
            return lead.admit(connection, message, opened.local, opened.remote.host)
        self.effects.send(connection, own)
        theirs = message.standing
        if theirs.leading and outranks(theirs, own):
            self.search.ask(Address(opened.remote.host, theirs.port), self.now)
        if theirs.job and not own.job and self.may_found and outranks(theirs, own):
            self._resign(None)  # the job exists, so we are a replacement and not its founder

    def _way_on(self, asker: Opened) -> Address | None:
        if not isinstance(self.state, Following):
            return None
        address = self.state.coordinator.address
        return Address(asker.local, address.port) if is_loopback(address.host) else address

    def _answered(self, connection: Connection, probe: Probe, answer: m.Message) -> None:
        if isinstance(answer, m.Standing | m.Referral):
            if probe.expected and probe.expected != answer.node:  # another has its address now
                self._found_dead(probe.expected)
        if isinstance(answer, m.Standing) and self._should_join(answer):
            if self.lead:
                self._resign(None, self.connections[connection].remote)
            if isinstance(self.state, CutOff) and self.ranks.running is None:
                del self.search.probes[connection]
                self._enter(Joining(connection, self.now))
                return self.effects.send(connection, self._hello())
        self._close(connection)
        if isinstance(answer, m.Referral) and answer.to and self.lead:
            if answer.node not in self.lead.members.by_id:
                self.search.ask(answer.to, self.now)

    def _should_join(self, other: m.Standing) -> bool:
        if isinstance(self.state, CutOff):  # only the one that may be counting on us
            return self._was_following(other.node) and outranks(other, self._standing())
        return self.lead is not None and outranks(other, self._standing())

    def _was_following(self, node: str) -> bool:
        state = self.state
        return (
            isinstance(state, CutOff)
            and state.coordinator is not None
            and state.coordinator.id == node
        )

    def _found_dead(self, node: str) -> None:
        if self.lead:
            self.lead.majority.found_dead(node, self.now)
        if isinstance(self.state, CutOff) and self._was_following(node):
            if self.now.real < self.state.surely_current_until:
                self.dead = node if node == self.ledger.coordinator else self.dead
            self._enter(CutOff())

    # Losing it.

    def _lose_coordinator(self, loss: Loss, is_released: bool = False) -> None:
        """`is_released`: it has said that it no longer counts on us."""
        state, heartbeat = self.state, self.rules.heartbeat
        assert isinstance(state, Joining | Following)
        self._close(state.connection)
        if isinstance(state, Joining):
            return self._cut_off(CutOff(), None, loss, None)
        peer, cut_off = state.coordinator, CutOff()
        if self.rules.survives_nodes and not is_released:
            cut_off = CutOff(peer, state.heard.awake + heartbeat, state.confirmed.real + heartbeat)
            self.search.ask(peer.address, self.now, expected=peer.id)
        self._cut_off(cut_off, peer, loss, f"{peer.host}, which coordinates the job, {loss.how}")

    def _cut_off(self, state: CutOff, lost: Peer | None, loss: Loss, why: str | None) -> None:
        self._enter(state)
        self.stranded = self.stranded or Stranded(self.rules, self.now.awake, lost, loss)
        self.effects.append(Detached())
        self.ranks.stop(self.rules.cut_off_grace, self.request)
        if self.request:
            self._end_alone(causes.requested(self.request), self.request.scope == "job")
        elif not self.rules.survives_nodes:
            # A job goes on without a node whose ranks have already succeeded.
            cause = self.stranded.cause(self.hello.node.host, self.ranks.layout)
            self._end_alone(cause, job_is_over=not self.ranks.have_succeeded)
        elif self.ranks.running is not None:
            why = why or "another node now coordinates the job"
            self.effects.append(Say(f"{why}; stopping this node's ranks"))

    def _may_move_on(self, state: CutOff) -> bool:
        return self.ranks.running is None and self.now.awake >= state.free_at

    def _keep_time(self) -> None:
        state, now, lead = self.state, self.now, self.lead
        self.search.give_up_on_the_slow(now)
        if lead:
            lead.keep_time()
        elif isinstance(state, Joining | Following):
            since = state.since if isinstance(state, Joining) else state.confirmed
            if now.awake - since.awake > self.rules.heartbeat:
                self._lose_coordinator(causes.silent(self.rules.heartbeat))
        if self.rules.survives_nodes and self.search.is_due(now):
            self._look_around()
        if self.stranded and not isinstance(self.state, Ending):
            self._while_stranded(self.stranded)

    def _look_around(self) -> None:
        state, now, lead = self.state, self.now, self.lead
        if lead:
            if self._should_watch_the_endpoint(lead):
                self.search.ask(None, now)
            if not lead.is_elected or (lead.majority.absences and lead.work.is_busy):
                self.search.ask_around(lead.majority.voters.values(), lead.members.by_id, now)
            return
        if isinstance(state, CutOff) and state.coordinator and now.awake < state.free_at:
            self.search.ask(state.coordinator.address, now)
        is_calm = (
            isinstance(state, Following) and now.awake - state.heard.awake < 2 * self.rules.tick
        )
        if not is_calm and self.ledger.rosters and self._standing().place <= _WATCHERS:
            self.search.ask(None, now)

    def _while_stranded(self, stranded: Stranded) -> None:
        ledger, now = self.ledger, self.now.awake
        if now - stranded.since < stranded.patience(ledger):
            if self.lead and (text := stranded.explanation(ledger, len(self.lead.members), now)):
                self.effects.append(Say(text))
        elif ledger.report:
            self._end(EndedAlone(ledger.report, job_is_over=False))
        else:
            self._end_alone(
                stranded.cause(self.hello.node.host, self.ranks.layout), job_is_over=False
            )

    # Following it.

    def _from_coordinator(self, connection: Connection, message: m.Message) -> None:
        state = self.state
        if isinstance(message, m.Finished) and self._is_ours(connection):
            self._end(JobEnded(message.report))
        elif isinstance(state, Joining):
            self._answer_to_hello(state, message)
        elif isinstance(state, Following):
            self._obey(state, message)

    def _answer_to_hello(self, state: Joining, message: m.Message) -> None:
        if isinstance(message, m.Refused):
            return self._end_alone(circumstance("start_failed", message.message, "", 2), False)
        if not isinstance(message, m.Welcome):
            self._lose_coordinator(causes.DISCONNECTED)
            if isinstance(message, m.Referral) and message.to:
                self.search.ask(message.to, self.now)
            return
        opened = self.connections.get(state.connection)
        address = opened.remote if opened else Address("127.0.0.1", self.hello.port)
        coordinator = Peer(message.node, message.host, address)
        self._enter(Following(state.connection, coordinator, state.since, self.now))
        self.ledger, self.clock_offset = message.ledger or self.ledger, float("-inf")
        if message.spare:
            self.ranks.say_spare()
        if self.request:
            self._tell(self.request)

    def _obey(self, state: Following, message: m.Message) -> None:
        if isinstance(message, m.Tick | m.Start):  # the reading that was delayed least is the best
            self.clock_offset = max(self.clock_offset, message.now - self.now.real)
        match message:
            case m.Tick():
                state.confirmed, state.heard = state.heard, self.now
                self._tell(m.Pulse())
                self.effects.append(Order(message))
                if message.elected:
                    self._has_a_coordinator()
                    self.ran_for = message.ran_for or self.ran_for
            case m.Propose():
                self.promised = max(self.promised, message.epoch)
                self.ledger = message.ledger or self.ledger
                self._tell(m.Accepted(message.number))
            case m.Commit():
                self.ledger = self.ledger.committed()
            case m.Start():
                self.ranks.start(message)
            case m.Stop():
                self.request = self.request or message.request
                self.effects.append(Order(message))
            case m.Record() | m.KeepFiles():
                self.effects.append(Order(message))
                self._has_a_coordinator()
            case m.Dismissed():
                self._end_alone(message.cause, job_is_over=False)
            case m.Referral():
                self._lose_coordinator(Loss("has stepped down"), is_released=True)
                if message.to:
                    self.search.ask(message.to, self.now)
            case m.Crashed():
                self._lose_coordinator(causes.crashed(message.error))
            case _ if isinstance(message, m.ForRanks):
                self.effects.append(Order(message))

    def _has_a_coordinator(self) -> None:
        self.stranded = self.dead = None
        while self.notices:
            self._tell(self.notices.pop(0))

    def _tell(self, message: m.Message) -> None:
        if not isinstance(self.state, Following):
            return
        if self.lead:
            self.lead.hear(self.lead.members.own, message)
        else:
            self.effects.send(self.state.connection, message)

    # Our ranks, and our end.

    def _from_ranks(self, message: m.FromRanks) -> None:
        is_led = isinstance(self.state, Following) and not self.stranded
        self.ranks.hear(message)
        if isinstance(message, m.Notice) and not is_led:
            return self.notices.append(message)
        if isinstance(message, m.StopRequest):
            self.request = message
            if not is_led and not isinstance(self.state, Joining):
                return self._end_alone(causes.requested(message), job_is_over=False)
        self._tell(message)

    def _end_alone(self, cause: Cause, job_is_over: bool) -> None:
        report = make_report(cause, self.ranks.attempts, self.ledger.run_id or self.rules.run_id)
        self._end(EndedAlone(report, job_is_over))

    def _end(self, effect: JobEnded | EndedAlone) -> None:
        if isinstance(self.state, Ending):
            return
        if self.lead:
            for connection in self.lead.members.by_connection.keys() - {OWN}:
                self.effects.send(connection, m.Referral(self.id))
            self.lead = None
        if not isinstance(self.state, CutOff):
            self.ranks.stop(self.rules.cut_off_grace)
        self._enter(Ending(effect))
