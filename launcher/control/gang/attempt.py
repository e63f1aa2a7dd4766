"""Watch one attempt across all its nodes, until it has an outcome."""

import dataclasses
import enum
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.control import causes
from launcher.control.causes import Loss
from launcher.control.cluster.members import Member
from launcher.control.effects import Effects, KeepEvidence, Moment
from launcher.control.gang.findings import Findings
from launcher.control.gang.pace import Paces
from launcher.control.gang.rehearsal import Rehearsal
from launcher.control.gang.stalls import Stall, Stalls
from launcher.control.journal import GangJournal, Journal
from launcher.control.restarts import GiveUp
from launcher.control.rules import Rules
from launcher.diagnosis import exits, quiet, verdict, waits
from launcher.model import events
from launcher.model.evidence import OUR_BUG, Cause, RankEvidence
from launcher.model.gangs import role_and_replica
from launcher.model.messages import (
    AboutRanks,
    CannotPlan,
    Collect,
    Debugger,
    Evidence,
    GangReady,
    Look,
    Prepare,
    RankFailed,
    RankRehearsed,
    RanksEnded,
    RanksPaced,
    RanksReady,
    RanksSampled,
    RanksSucceeded,
    Reading,
    Release,
    Stop,
    StopRequest,
)
from launcher.model.plan import Layout, Node, attempt_folder

# After a failure, how long to let things develop before any rank is signalled.
_FOR_THE_SAME_ERROR = 0.5  # which other ranks may be about to raise
_FOR_THE_CULPRIT = 5  # when only victims have been seen
_IN_FULL_UP_TO = 256  # ranks. Of more, only the suspects' history is fetched.
_MOST_SUSPECTS = 16
_ENDED_BY_US = (0, -signal.SIGTERM, -signal.SIGKILL)


@dataclass(frozen=True)
class Succeeded:
    pass


@dataclass(frozen=True)
class Failed:
    cause: Cause
    given_up: GiveUp | None = None
    """Set if a role has used up its own restarts, so that the job must not try again."""
    role: str | None = None
    """The one whose policy says whether it does."""


@dataclass(frozen=True)
class CouldNotStart:
    """The ranks could not be started, and the same would happen in any later attempt."""

    cause: Cause


@dataclass(frozen=True)
class Interrupted:
    request: StopRequest


@dataclass(frozen=True)
class Outgrown:
    """Another node has come, and there is room for it."""


@dataclass(frozen=True)
class Stopped:
    """For the sake of another gang, or because the job no longer needs it."""


Outcome = Succeeded | Failed | CouldNotStart | Interrupted | Outgrown | Stopped


class _Topic(enum.Enum):
    FAILURE = enum.auto()
    SILENCE = enum.auto()
    STALL = enum.auto()
    DUMP = enum.auto()
    TIME_LIMIT = enum.auto()
    CLOSER_LOOK = enum.auto()


@dataclass
class _Question:
    number: int
    topic: _Topic
    awaited: set[str]
    is_follow_up: bool
    answers: dict[str, list[RankEvidence]] = field(default_factory=dict)


class Attempt:
    def __init__(
        self, rules: Rules, layout: Layout, members: list[Member], journal: Journal, clock: float
    ) -> None:
        self.rules, self.limits, self.layout = rules, rules.config.timeouts, layout
        self.journal = GangJournal(journal, layout.gang)
        self.effects: Effects = journal.effects
        self.number, self.began, self.clock = layout.attempt, clock, clock
        world_size = sum(node.processes for node in layout.nodes)
        self.is_small = world_size <= _IN_FULL_UP_TO
        self.present = {member.id: member for member in members}
        self.working = set(self.present)
        """The nodes whose ranks have not all succeeded."""
        self.losses: dict[str, Loss] = {}
        self.stalls = Stalls(rules, self.journal, world_size)
        self.findings = Findings(rules, layout, self.journal)
        self.rehearsal = Rehearsal(self.findings.samples)
        self.paces = Paces(layout, self.journal, rules.cwd, self.findings)
        self.unready = set(self.present)
        self.paused: set[str] = set()
        self.has_failed = False
        self.failed_at: float | None = None
        self.request: StopRequest | None = None
        self.dumps_wanted: list[str] = []
        self.question: _Question | None = None
        self.questions = 0
        self.evidence: list[RankEvidence] = []
        self.ask_again_at = 0.0
        self.outcome: Outcome | None = None
        self.stopped_at: float | None = None
        """By the wall clock: when it stopped being of use."""
        self.stalled_for = 0.0
        """Before that, if it hung."""
        self.stopping: set[str] = set()
        self.endings: dict[int, RankEvidence] = {}
        # The rest is for an `Ensemble`.
        self.is_ready = False
        self.blocked: list[RankEvidence] = []
        """Ranks that have waited long for one other gang, until `weigh_the_wait` is called."""
        self.dumped: Cause | None = None
        self.has_looked = False

    @property
    def lasted(self) -> float:
        return self.clock - self.began

    @property
    def is_over(self) -> bool:
        """Whether it has an outcome, and every node that we can reach has ended its ranks."""
        return self.outcome is not None and not self.stopping

    @property
    def is_busy(self) -> bool:
        """Whether something may fall due well before the next tick."""
        return self.failed_at is not None

    @property
    def is_paused(self) -> bool:
        return bool(self.paused)

    def is_meant_by(self, message: AboutRanks) -> bool:
        return message.attempt == self.number

    def only_node_of(self, ranks: Sequence[int]) -> Node | None:
        """The one that has all of these ranks."""
        if ranks:
            for node, own in self.layout.ranks_by_node():
                if ranks[0] in own:
                    return node if all(rank in own for rank in ranks) else None
        return None

    # What happens to it.

    def hear(self, member: Member, message: AboutRanks) -> None:
        if not self.is_meant_by(message) or member.id not in self.present:
            return
        match message:
            case Reading():
                self.stalls.hear(member.id, message)
                self._set_paused(member.id, message.paused)
            case Debugger() if message.state in ("waiting", "active"):
                self._set_paused(member.id, True)
            case RanksReady() if member.id in self.unready:
                self.unready.remove(member.id)
                if not self.unready:
                    self.journal.tell(events.RanksReady(attempt=self.number))
            case GangReady():
                self.is_ready = True
            case RanksPaced():
                self.paces.hear(message.paces)
            case RanksSampled():
                self.findings.hear(message)
            case RankRehearsed():
                self.rehearsal.hear(message.rank, self.clock)
            case RankFailed():
                self.stopped_at = self.stopped_at or self.journal.time
                self.has_failed = True
            case RanksSucceeded():
                self.working.discard(member.id)
                self.stalls.has_news = True
            case CannotPlan():
                self._end(CouldNotStart(causes.unfit(member.host, message.message)))
            case Evidence() if self.question and self.question.number == message.question:
                self.question.awaited.discard(member.id)
                self.question.answers[member.id] = message.ranks.unpack()
            case RanksEnded():
                self.stopping.discard(member.id)
                self.endings.update((rank.rank, rank) for rank in message.ranks.unpack())

    def _set_paused(self, node: str, paused: bool) -> None:
        if paused:
            self.paused.add(node)
        else:
            self.paused.discard(node)

    def note_loss(self, node: str, loss: Loss, matters_if_done: bool = False) -> None:
        """A node is leaving or lost. That is no failure if its ranks had succeeded."""
        if node in self.present and (node in self.working or matters_if_done):
            self.losses.setdefault(node, loss)

    def forget(self, node: str) -> None:
        """Expect nothing more of a node."""
        self.present.pop(node, None)
        self.stalls.readings.pop(node, None)
        self.paused.discard(node)
        self.stopping.discard(node)
        if self.question:
            self.question.awaited.discard(node)
            self.question.answers.pop(node, None)

    def pass_on(self, look: Look) -> None:
        look = dataclasses.replace(look, attempt=self.number, nodes=len(self.present))
        self.effects.send_all((each.connection for each in self.present.values()), look)

    def make_room(self) -> None:
        """Give way to a larger attempt, unless this one is already ending."""
        is_well = not (self.has_failed or self.losses or self.request)
        if is_well and len(self.working) == len(self.layout.nodes):
            self._end(Outgrown())

    def stop(self) -> None:
        self._end(Stopped())

    def end_if_any_node_is_done(self) -> None:
        if len(self.working) < len(self.layout.nodes) and not self.has_failed:
            self._end(Succeeded())

    def send(self, order: Prepare | Release | Stop) -> None:
        order = dataclasses.replace(order, gang=self.layout.gang)
        self.effects.send_all((each.connection for each in self.present.values()), order)

    def closer_look(self) -> list[RankEvidence] | None:
        """Call it until it returns where the ranks are now."""
        has_looked, self.has_looked = self.has_looked, False
        if not (has_looked or self.question or self.outcome):
            self._ask(_Topic.CLOSER_LOOK)
        return self.evidence if has_looked else None

    def weigh_the_wait(self, cause: Cause | None, clock: float) -> Cause | None:
        """`cause` is what holds the other gang up. Tell of it, or return it if it is a hang."""
        seconds, self.blocked = min(rank.blocked for rank in self.blocked), []
        return self.stalls.weigh(Stall(cause, seconds, True) if cause else None, clock)

    def labelled(self, cause: Cause) -> Cause:
        if not self.layout.gang or cause.role:
            return cause
        role, replica = role_and_replica(self.layout.gang)
        logs = attempt_folder(self.number, self.layout.gang)
        return dataclasses.replace(cause, role=role, replica=replica, logs=logs)

    # Deciding.

    def advance(self, now: Moment, clock: float) -> None:
        """Take every decision that is due. `clock` is the job's own."""
        awake = now.awake
        if self.outcome:
            return
        self.clock = clock
        self.paces.advance(now)
        if self.findings.is_due(now):
            self.findings.judge(now, self.paces.paces.values())
        if self.request and self.request.kind != "timeout":
            return self._end(Interrupted(self.request))
        if self.question and not self.question.awaited:
            self._answered(self.question, awake, clock)
        if self.question or self.outcome:
            return
        if self.request:
            self._ask(_Topic.TIME_LIMIT)
        elif self.failed_at is not None:
            if awake >= self.ask_again_at:
                self._ask(_Topic.FAILURE)
        elif self.losses:
            self._end(Failed(self._lost()))
        elif self.has_failed:
            self.failed_at = awake
            self._ask(_Topic.FAILURE)
        elif not self.working or (not self.layout.gang and self.rehearsal.is_over(clock)):
            self._end(Succeeded())
        elif self.dumps_wanted:
            self._ask(_Topic.DUMP)
        elif self.stalls.has_news and self.stalls.are_silent(self.working):
            self._ask(_Topic.SILENCE)
        elif not self.blocked and self.stalls.is_due(self.working, clock):
            self._ask(_Topic.STALL)

    def on_tick(self, clock: float) -> None:
        if not self.outcome:
            self.stalls.on_tick(self.working, clock)

    def _end(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome, self.question, self.stopping = outcome, None, set(self.present)
            self.stopped_at = self.stopped_at or self.journal.time
            self.paused.clear()
            self.send(Stop(self.number, self.limits.shutdown, self.is_small, self.request))

    def _lost(self) -> Cause:
        return causes.lost(self.layout, self.losses.keys(), (), next(iter(self.losses.values())))

    def _ask(self, topic: _Topic) -> None:
        self._put(_Question(self.questions + 1, topic, set(self.present), False), self.is_small, ())

    def _put(self, question: _Question, in_full: bool, inspect: tuple[int, ...]) -> None:
        self.question, self.questions = question, question.number
        is_stalled = self.stalls.longest_wait() >= self.stalls.limit
        on_request = question.topic is _Topic.DUMP and not is_stalled
        connections = (
            each.connection for each in self.present.values() if each.id in question.awaited
        )
        order = Collect(
            self.number, question.number, in_full, inspect, on_request, gang=self.layout.gang
        )
        self.effects.send_all(connections, order)

    def _suspects(self, topic: _Topic, cause: Cause | None, clock: float) -> Sequence[int]:
        """The ranks that are worth a second, closer look."""
        if topic is _Topic.FAILURE:
            kinds = ("hang",) if self.is_small else ("hang", "mismatch")
            return cause.ranks if cause and cause.kind in kinds else ()
        if topic is _Topic.STALL and self._waiting_for_another():
            return ()  # being inspected would wake them
        if topic is _Topic.CLOSER_LOOK and any(rank.waits_for for rank in self.evidence):
            return ()
        stall = self.stalls.find(cause, self.evidence, self.working, clock)
        if topic is _Topic.STALL:
            is_told = stall and (self.stalls.is_news(stall) or self.stalls.is_a_hang(stall))
            return stall.cause.ranks if stall and is_told else ()
        running = [rank.rank for rank in self.evidence if rank.exit_code is None and rank.pid]
        return [
            *(stall.cause.ranks if stall else ()),
            *(running if topic is _Topic.DUMP or not stall else ()),
        ]

    def _waiting_for_another(self) -> list[RankEvidence]:
        """Those that wait for the same gang as the one that has waited longest."""
        waiting = [r for r in self.evidence if r.waits_for and r.blocked >= self.stalls.limit]
        longest = max(waiting, key=lambda rank: rank.blocked, default=None)
        found = (rank for rank in waiting if longest and rank.waits_for == longest.waits_for)
        return sorted(found, key=lambda rank: rank.rank)

    def _answered(self, question: _Question, awake: float, clock: float) -> None:
        self.question = None
        self.evidence = [rank for ranks in question.answers.values() for rank in ranks]
        cause = verdict.diagnose(self.evidence)
        if not question.is_follow_up:
            suspects = tuple(dict.fromkeys(self._suspects(question.topic, cause, clock)))[
                :_MOST_SUSPECTS
            ]
            answers = question.answers
            if nodes := {
                node for node in answers if any(r.rank in suspects for r in answers[node])
            }:
                follow_up = _Question(self.questions + 1, question.topic, nodes, True, answers)
                return self._put(follow_up, True, suspects)
        if self.request:
            self._end(Interrupted(self.request))
        elif question.topic is _Topic.FAILURE:
            self._weigh_failure(cause, awake)
        elif question.topic is _Topic.DUMP:
            self._tell_dump(cause, clock)
        elif self.has_failed or self.losses or not self.working:
            return  # which has happened meanwhile, and comes first
        elif question.topic is _Topic.CLOSER_LOOK:
            self.has_looked = True
        elif question.topic is _Topic.STALL and self._waiting_for_another():
            self.blocked = self._waiting_for_another()
        elif question.topic is _Topic.STALL:
            stall = self.stalls.find(cause, self.evidence, self.working, clock)
            if hang := self.stalls.weigh(stall, clock):
                self.stalled_for = stall.seconds if stall else 0
                self._end(Failed(hang))
        elif self.stalls.are_silent(self.working):
            limit = f"timeouts.silence ({self.limits.silence:g} s)"
            summary = f"no output and no collective for {limit}"
            self.stalled_for = self.limits.silence or 0
            frozen = quiet.frozen(self.evidence, summary)
            self._end(Failed(cause or exits.explain_ending(frozen, self.evidence)))

    # Failures.

    def _weigh_failure(self, cause: Cause | None, awake: float) -> None:
        assert self.failed_at is not None
        # Whatever sent a rank SIGTERM, a scheduler for instance, may be sending its agent one too.
        terminated = cause is not None and cause.exit_code == 128 + signal.SIGTERM
        is_own_doing = cause and cause.certain and cause.kind not in ("hang", "early_exit")
        if self.losses and (terminated or not is_own_doing):
            return self._end(Failed(self._lost()))
        if cause is None:
            summary = "a node reported a failure, and none of its ranks shows one"
            return self._end(Failed(Cause("internal_error", (), summary, advice=OUR_BUG)))
        elapsed = awake - self.failed_at
        if cause.certain:
            is_settled = elapsed >= _FOR_THE_SAME_ERROR or (
                not terminated and waits.at_rest(self.evidence)
            )
        else:
            is_settled = elapsed >= _FOR_THE_CULPRIT
        if is_settled:
            self._end(Failed(cause))
        else:
            self.ask_again_at = awake + 0.05 + elapsed / 4

    def close(self, now: Moment, request: StopRequest | None) -> Cause | None:
        """Once it is over: put the last of it on record, and return its `cause`."""
        if cause := self.cause(request):
            self._keep(self.evidence or self.final_evidence())
        self.paces.finish(now)
        has_ended_well = isinstance(self.outcome, Succeeded | Stopped)
        was_stopped = has_ended_well and self.rehearsal.is_over(self.clock)
        self.findings.finish(now, self.paces.paces.values(), has_ended_well, was_stopped)
        return cause

    def cause(self, request: StopRequest | None) -> Cause | None:
        """Why an attempt that is over did not succeed. `request` is any that has come by now."""
        cause = self._cause(request)
        return cause and self.labelled(cause)

    def _keep(self, evidence: list[RankEvidence]) -> None:
        self.effects.append(KeepEvidence(self.number, evidence, self.layout.gang))

    def _cause(self, request: StopRequest | None) -> Cause | None:
        all_left = bool(self.losses) and set(self.losses.values()) == {causes.LEFT}
        match self.outcome:
            case Failed(cause) if request and all_left and cause.kind == "node_lost":
                return causes.requested(request)  # every node was told to go, one after another
            case Failed(cause):
                return self._with_latecomers(cause)
            case CouldNotStart(cause):
                return cause
            case Interrupted(first):
                return causes.requested(first, self._when_interrupted(first))
            case Succeeded() if request and request.may_have_reached_ranks:
                return causes.requested(request)
        return None

    def _when_interrupted(self, request: StopRequest) -> list[RankEvidence]:
        """Where the ranks were. If there was no time to ask, their nodes have looked."""
        if request.kind == "timeout":
            return self.evidence
        stopped = (rank for rank in self.endings.values() if rank.was_interrupted)
        return [RankEvidence(rank.rank, rank.host, stack=rank.stack) for rank in stopped]

    def _with_latecomers(self, cause: Cause) -> Cause:
        """Add the ranks that raised the same error while the attempt was being stopped."""
        if cause.kind != "exception":
            return cause
        before = {rank.rank: rank for rank in self.evidence}
        known = before[cause.ranks[0]].error or before[cause.ranks[0]].own_trouble
        changed = False
        for rank in self.endings.values():
            if rank.error and known and rank.error.type == known.type and rank.rank in before:
                if rank.error.blame == known.blame == "own":
                    code = None if rank.exit_code in _ENDED_BY_US else rank.exit_code
                    earlier = before[rank.rank]
                    error = earlier.error or rank.error
                    before[rank.rank] = dataclasses.replace(earlier, error=error, exit_code=code)
                    changed |= before[rank.rank] != earlier
        self.evidence = list(before.values())
        return (changed and verdict.diagnose(self.evidence)) or cause

    def final_evidence(self) -> list[RankEvidence]:
        """How each rank ended. Of a lost node's ranks, only their host is known."""
        gang = self.layout.gang
        return [
            self.endings.get(rank) or RankEvidence(rank, node.host, gang=gang, attempt=self.number)
            for node, ranks in self.layout.ranks_by_node()
            for rank in ranks
        ]

    def _tell_dump(self, cause: Cause | None, clock: float) -> None:
        self._keep(self.evidence)
        stall = self.stalls.find(cause, self.evidence, self.working, clock)
        if stall and (
            stall.seconds >= self.stalls.limit
            or (cause and cause.kind == "mismatch" and stall.seconds)
        ):
            cause = stall.cause
        elif stall and cause and cause.kind == "hang":
            cause = quiet.only_slow(cause, stall.seconds)
        else:
            cause = quiet.running_well(self.evidence)
        request = self.dumps_wanted.pop(0)
        self.dumped = cause
        if not self.layout.gang:
            self.journal.tell(events.Dumped(id=request, attempt=self.number, cause=cause))
