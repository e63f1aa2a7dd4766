"""One attempt of a job with roles: start its gangs in order, and find which one failed first.

The job's own attempt has no ranks. It spans all the nodes, and each gang's `Attempt` lies inside
it. So a node that loses its coordinator stops every gang with one order, as it would stop one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from launcher.control import causes, restarts
from launcher.control.causes import Loss
from launcher.control.cluster.members import Member
from launcher.control.effects import EmptyStore, Moment
from launcher.control.gang.attempt import (
    Attempt,
    CouldNotStart,
    Failed,
    Interrupted,
    Outcome,
    Succeeded,
)
from launcher.control.gang.state import (
    Down,
    Failure,
    Finished,
    GangState,
    Held,
    Ready,
    Started,
)
from launcher.control.journal import Journal
from launcher.control.rules import Rules
from launcher.diagnosis import render, roles
from launcher.model import events, gangs
from launcher.model import messages as m
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.plan import Layout, Node

_FOR_THE_OTHER_END = 1.5
"""How long a broken connection waits for the failure that may have broken it."""
_STILL_THE_CAUSE = 10
"""For so long after a gang has failed and been restarted, it explains another's echo."""


class Ensemble:
    """To the job it is what an `Attempt` is without roles."""

    def __init__(
        self,
        rules: Rules,
        layout: Layout,
        members: list[Member],
        journal: Journal,
        clock: float,
        new_number: Callable[[], int | None],
    ) -> None:
        """`new_number` gives that of a further attempt, or None until the nodes have agreed."""
        self.rules, self.layout, self.new_number = rules, layout, new_number
        self.journal, self.effects = journal, journal.effects
        self.number, self.began = layout.attempt, clock
        self.present = {member.id: member for member in members}
        self.gangs: dict[str, GangState] = {}
        needed = {name for role in rules.config.roles.values() for name in role.after}
        for gang in gangs.gangs_of(rules.config):
            role, attempt = rules.config.roles[gang.role], self._prepare(gang, self.number, clock)
            self.gangs[gang.name] = GangState(gang, role, attempt, gang.role in needed)
        self.losses: dict[str, Loss] = {}
        self.request: m.StopRequest | None = None
        self.dumps_wanted: list[str] = []
        self.dumping: list[Attempt] = []
        self.undecided: list[Failure] = []
        self.restarted: list[Failure] = []
        self.blamed: Failure | None = None
        self.outcome: Outcome | None = None
        self.stopped_at: float | None = None
        self.stalled_for = 0.0
        self.stopping: set[str] | None = None
        """The nodes that have yet to end the job's own attempt, once they have been told to."""

    @property
    def attempts(self) -> Iterable[Attempt]:
        return (gang.attempt for gang in self.gangs.values())

    @property
    def is_over(self) -> bool:
        return self.stopping is not None and not self.stopping

    @property
    def is_busy(self) -> bool:
        is_down = any(isinstance(gang.state, Down) for gang in self.gangs.values())
        return is_down or any(each.is_busy and not each.outcome for each in self.attempts)

    @property
    def is_paused(self) -> bool:
        return any(each.is_paused for each in self.attempts)

    @property
    def evidence(self) -> list[RankEvidence]:
        return self.blamed.attempt.evidence if self.blamed else []

    def only_node_of(self, ranks: Sequence[int]) -> Node | None:
        return self.blamed.attempt.only_node_of(ranks) if self.blamed else None

    def is_meant_by(self, message: m.AboutRanks) -> bool:
        if gang := self.gangs.get(message.gang):
            return gang.attempt.is_meant_by(message)
        return message.attempt == self.number

    def _of_role(self, name: str) -> list[GangState]:
        return [each for each in self.gangs.values() if each.gang.role == name]

    # What happens to it.

    def hear(self, member: Member, message: m.AboutRanks) -> None:
        if not self.is_meant_by(message):
            return
        if gang := self.gangs.get(message.gang):
            gang.attempt.hear(member, message)
        elif isinstance(message, m.RanksEnded) and self.stopping:
            self.stopping.discard(member.id)

    def note_loss(self, node: str, loss: Loss, matters_if_done: bool = False) -> None:
        for gang in self.gangs.values():
            gang.attempt.note_loss(node, loss, matters_if_done)
            if node in gang.attempt.losses or (node in gang.attempt.present and _may_run(gang)):
                self.losses.setdefault(node, loss)
        if node in self.present and matters_if_done:
            self.losses.setdefault(node, loss)

    def forget(self, node: str) -> None:
        self.present.pop(node, None)
        for attempt in self.attempts:
            attempt.forget(node)
        if self.stopping:
            self.stopping.discard(node)

    def pass_on(self, look: m.Look) -> None:
        look = dataclasses.replace(look, attempt=self.number, nodes=len(self.present))
        self.effects.send_all((each.connection for each in self.present.values()), look)

    def make_room(self) -> None:
        """A job with roles has a fixed number of nodes."""

    def on_tick(self, clock: float) -> None:
        for attempt in self.attempts:
            attempt.on_tick(clock)

    # Deciding.

    def advance(self, now: Moment, clock: float) -> None:
        if self.request and not self.outcome:
            self._interrupt(self.request, now)
        self._pass_dumps_on()
        for gang in self.gangs.values():
            gang.attempt.advance(now, clock)
            if not self.outcome:
                self._follow(gang, now, clock)
        self._tell_dump()
        if not self.outcome:
            self._decide(now, clock)
        if self.outcome:
            self._wind_down(now)

    def _interrupt(self, request: m.StopRequest, now: Moment) -> None:
        """Services are stopped only after the others, which may need them in order to save."""
        for gang in self.gangs.values():
            if gang.is_up and not gang.role.service:
                gang.attempt.request = request
        if self.undecided:
            self._fail(min(self.undecided, key=lambda each: each.order), now)
        else:
            self._end(Interrupted(request))

    def _follow(self, gang: GangState, now: Moment, clock: float) -> None:
        attempt, state = gang.attempt, gang.state
        if gang.role.service:
            attempt.end_if_any_node_is_done()
        if gang.is_up and (cause := gang.trouble() or self._lateness(gang, clock)):
            self._note_failure(gang, cause, now)
        elif gang.is_up and gang.has_succeeded:
            gang.enter(Finished())
        elif isinstance(state, Started) and attempt.is_ready:
            gang.enter(Ready())
            text = f"ready after {clock - state.at:.0f} s" if gang.role.ready.has_a_probe else None
            attempt.journal.tell(events.GangReady(attempt=attempt.number, message=text))
        elif attempt.blocked and not attempt.outcome:
            self._look_into_the_wait(gang, now, clock)
        if isinstance(gang.state, Finished):
            self._tell_end(gang, now)

    def _note_failure(self, gang: GangState, cause: Cause, now: Moment) -> None:
        self.undecided.append(Failure.of(gang, cause, now.real))
        gang.enter(Down())
        gang.attempt.stop()

    def _lateness(self, gang: GangState, clock: float) -> Cause | None:
        limit = gang.role.ready.timeout or self.rules.config.timeouts.init
        if not (isinstance(gang.state, Started) and gang.role.ready.has_a_probe):
            return None
        # The clock moves in ticks, so the start was up to two later than it says.
        waited = clock - gang.state.at - 2 * self.rules.tick
        if waited < limit or gang.attempt.is_ready or gang.attempt.outcome:
            return None
        if (ranks := gang.attempt.closer_look()) is None:
            return None
        return roles.not_ready(gang.name, limit, gang.is_ready_when, ranks)

    def _look_into_the_wait(self, gang: GangState, now: Moment, clock: float) -> None:
        """Follow it to the gang that waits for no other."""
        attempt, cause = gang.attempt, None
        chain = [attempt.blocked[0].waits_for, *gang.waits_through]
        other, waited = self.gangs[chain[-1]], attempt.blocked[0].blocked
        if other.is_up and not other.attempt.outcome:
            if (ranks := other.attempt.closer_look()) is None:
                return
            further = (rank.waits_for for rank in ranks if rank.blocked >= waited / 2)
            if new := [name for name in further if name and name not in (gang.name, *chain)]:
                return gang.waits_through.append(new[0])
            cause = other.attempt.labelled(roles.held_up(gang.name, attempt.blocked, chain, ranks))
        gang.waits_through.clear()
        if hang := attempt.weigh_the_wait(cause, clock):
            other.attempt.stalled_for = waited
            self._note_failure(other, hang, now)

    def _decide(self, now: Moment, clock: float) -> None:
        if self.undecided or self.losses:
            if self._is_all_in(now):
                self._weigh_failures(now)
        elif all(
            gang.has_done_its_part for gang in self.gangs.values()
        ) or self._has_been_rehearsed(clock):
            self._end(Succeeded())
        if not (self.outcome or self.undecided or self.losses):
            self._restart_what_is_due(now, clock)
            for gang in self.gangs.values():
                if isinstance(gang.state, Held):
                    self._release_if_due(gang, gang.state, clock)

    def _has_been_rehearsed(self, clock: float) -> bool:
        """The gangs are stopped together, since one may need another until then."""
        running = (g.attempt for g in self.gangs.values() if g.is_up and not g.role.service)
        training = [each.rehearsal for each in running if each.rehearsal.has_begun]
        return bool(training) and all(each.is_over(clock) for each in training)

    def _end(self, outcome: Outcome) -> None:
        self.outcome, self.stopped_at = outcome, self.journal.time

    # Starting.

    def _prepare(self, gang: gangs.Gang, number: int, clock: float) -> Attempt:
        layout = gangs.layout_of(self.rules.config, self.layout, gang, number)
        members = [self.present[node.id] for node in layout.nodes]
        attempt = Attempt(self.rules.of_role(gang.role), layout, members, self.journal, clock)
        self.effects.append(EmptyStore(layout.store_port))
        attempt.journal.tell(events.AttemptStarted.of(layout))
        attempt.send(m.Prepare(number))
        return attempt

    def _release_if_due(self, gang: GangState, state: Held, clock: float) -> None:
        earlier = (each for name in gang.role.after for each in self._of_role(name))
        if not (awaited := [each for each in earlier if not each.is_available]):
            gang.enter(Started(clock))
            gang.attempt.began = clock
            gang.attempt.send(m.Release(gang.attempt.number))
        elif not state.has_said_so:
            state.has_said_so = True
            for role, each in {each.gang.role: each for each in awaited}.items():
                text = (
                    f"{gang.gang.role} waits for {role}, which is ready when {each.is_ready_when}"
                )
                if gang.gang.replica == 0:
                    self.journal.tell(events.Waiting(message=text))

    # Failures.

    def _is_all_in(self, now: Moment) -> bool:
        """Whether we have heard of every failure that may be the first."""
        if any(gang.is_in_doubt for gang in self.gangs.values()):
            return False
        if self.losses or not all(self._origin(each, now).is_an_echo for each in self.undecided):
            return True
        return now.real - self.undecided[0].noticed_at >= _FOR_THE_OTHER_END

    def _origin(self, failure: Failure, now: Moment) -> Failure:
        """Itself, unless it is the echo of a gang that it calls, and that is being restarted."""
        self.restarted = [f for f in self.restarted if now.real - f.noticed_at < _STILL_THE_CAUSE]
        called = [f for f in self.restarted if failure.is_an_echo and failure.gang.calls(f.gang)]
        return min([failure, *called], key=lambda each: each.order)

    def _weigh_failures(self, now: Moment) -> None:
        if not self.undecided:
            loss = next(iter(self.losses.values()))
            return self._end(Failed(causes.lost(self.layout, self.losses.keys(), (), loss)))
        for failure in sorted(self.undecided, key=lambda each: each.order):
            state = failure.gang.state
            is_planned = isinstance(state, Down) and state.restart_at is not None  # with its role
            decision = None if is_planned else self._own_restart(failure)
            if isinstance(decision, restarts.TryAgain):
                self._plan_a_restart(failure, decision, now)
            elif not is_planned:
                return self._fail(failure, now, decision)
            self.undecided.remove(failure)
            self.restarted.append(failure)

    def _own_restart(self, failure: Failure) -> restarts.Decision | None:
        """None if the failure is the whole job's to deal with."""
        gang, policy = failure.gang, failure.gang.role.restart
        if policy.scope == "job" or self.losses or self._is_awaited(gang):
            return None
        if isinstance(failure.attempt.outcome, CouldNotStart):
            return None
        return restarts.by_policy(policy, gang.history, failure.cause, failure.attempt.lasted)

    def _fail(self, last: Failure, now: Moment, given_up: restarts.GiveUp | None = None) -> None:
        failure = self.blamed = self._origin(last, now)
        cause = failure.attempt.labelled(failure.cause)
        if failure is not last:
            note = (
                f"{failure.gang.name} was restarting, and in {last.gang.name}, {last.cause.summary}"
            )
            self.blamed, cause = None, dataclasses.replace(cause, notes=(*cause.notes, note))
        cause = dataclasses.replace(cause, notes=(*cause.notes, *self._notes_on(failure)))
        if isinstance(failure.attempt.outcome, CouldNotStart):
            self._end(CouldNotStart(cause))
        else:
            role = None if cause.kind == "node_lost" else last.gang.gang.role
            self._end(Failed(cause, given_up, role))
        self.stopped_at = failure.attempt.stopped_at or self.stopped_at
        self.stalled_for = failure.attempt.stalled_for

    def _notes_on(self, failure: Failure) -> Iterator[str]:
        gang = failure.gang
        if gang.role.restart.scope != "job" and self._is_awaited(gang):
            yield "its restart.scope does not apply, since another role waited for it to get ready"
        called = (each for each in self.gangs.values() if each is not gang and gang.calls(each))
        if failure.is_an_echo:
            for role in dict.fromkeys(each.gang.role for each in called):
                early = "" if role in gang.role.after else ", and does not come `after` it"
                yield f"it has the address of {role}, which has not failed{early}"

    def _is_awaited(self, gang: GangState) -> bool:
        waiting = (each for each in self.gangs.values() if isinstance(each.state, Held))
        return gang.is_coming_up and any(gang.gang.role in each.role.after for each in waiting)

    def _plan_a_restart(self, failure: Failure, decision: restarts.TryAgain, now: Moment) -> None:
        gang = failure.gang
        together = self._of_role(gang.gang.role) if gang.role.restart.scope == "role" else [gang]
        for each in together:
            each.history = decision.history
            each.enter(Down(now.awake + decision.delay))
            each.attempt.stop()
        attempt, cause = failure.attempt, failure.attempt.labelled(failure.cause)
        lines = render.explain(dataclasses.replace(cause, advice=""), self.rules.cwd, stacks=0)
        head = f"failed ({cause.kind}); {decision.words}, while the rest of the job goes on"
        text = "\n".join([head, *lines])
        attempt.journal.tell(events.GangFailed(attempt=attempt.number, cause=cause, message=text))

    def _restart_what_is_due(self, now: Moment, clock: float) -> None:
        def is_due(gang: GangState) -> bool:
            at = gang.state.restart_at if isinstance(gang.state, Down) else None
            return at is not None and now.awake >= at and gang.attempt.is_over

        due = [gang for gang in self.gangs.values() if is_due(gang)]
        due = [
            gang
            for gang in due
            if gang.role.restart.scope != "role" or all(map(is_due, self._of_role(gang.gang.role)))
        ]
        if due and (number := self.new_number()) is not None:
            for gang in due:
                self._tell_end(gang, now)
                gang.begin_again(self._prepare(gang.gang, number, clock))

    # Dumps.

    def _pass_dumps_on(self) -> None:
        if self.dumps_wanted and not self.dumping:
            running = [each for each in self.gangs.values() if not each.attempt.outcome]
            self.dumping = [each.attempt for each in sorted(running, key=lambda g: g.role.service)]
            for attempt in self.dumping:
                attempt.dumps_wanted, attempt.dumped = self.dumps_wanted[:1], None

    def _tell_dump(self) -> None:
        if not self.dumping or not all(each.dumped or each.outcome for each in self.dumping):
            return
        found = [each.labelled(each.dumped) for each in self.dumping if each.dumped]
        self.dumping = []
        if found:
            id, others = self.dumps_wanted.pop(0), tuple(found[1:])
            self.journal.tell(
                events.Dumped(id=id, attempt=self.number, cause=found[0], others=others)
            )

    # The end.

    def _wind_down(self, now: Moment) -> None:
        """First the roles that are not services, then the services, then whatever is left."""
        for are_services in (False, True):
            turn = [gang for gang in self.gangs.values() if gang.role.service == are_services]
            for gang in turn:
                if not gang.attempt.request:
                    gang.attempt.stop()
                self._tell_end(gang, now)
            if not all(gang.attempt.is_over for gang in turn):
                return
        if self.stopping is None:
            self.stopping = set(self.present)
            stop = m.Stop(self.number, self.rules.config.timeouts.shutdown, False, self.request)
            self.effects.send_all((each.connection for each in self.present.values()), stop)

    def _tell_end(self, gang: GangState, now: Moment) -> None:
        attempt = gang.attempt
        if attempt.is_over and not gang.end_is_told:
            gang.end_is_told = True
            cause = attempt.close(now, None)
            attempt.journal.tell(events.AttemptEnded(attempt=attempt.number, cause=cause))

    def close(self, now: Moment, request: m.StopRequest | None) -> Cause | None:
        """As `Attempt.close`."""
        all_left = bool(self.losses) and set(self.losses.values()) == {causes.LEFT}
        match self.outcome:
            case Failed(cause) if request and all_left and cause.kind == "node_lost":
                return causes.requested(request)
            case Failed(cause) | CouldNotStart(cause):
                latest = self.blamed and self.blamed.attempt.cause(request)  # with more ranks
                return dataclasses.replace(latest, notes=cause.notes) if latest else cause
            case Interrupted(first):
                running = (g.attempt for g in self.gangs.values() if not isinstance(g.state, Held))
                stopped = (each for each in running if isinstance(each.outcome, Interrupted))
                return next((each.cause(request) for each in stopped), causes.requested(first))
            case Succeeded() if request and request.may_have_reached_ranks:
                return causes.requested(request)
        return None

    def final_evidence(self) -> list[RankEvidence]:
        return [rank for attempt in self.attempts for rank in attempt.final_evidence()]


def _may_run(gang: GangState) -> bool:
    """Whether it may yet need all of its nodes."""
    if isinstance(gang.state, Finished):
        return gang.role.restart.scope == "role" and gang.role.replicas > 1
    return gang.role.service or gang.role.restart.scope != "job" or isinstance(gang.state, Held)
