"""Nodes that run the real `control` code, on a fake clock and a fake network.

Every message goes through the real encoding. Connections keep their order, as TCP does: across a
cut, messages wait until it heals.
"""

import heapq
import itertools
from collections import deque
from types import SimpleNamespace

from launcher.control import effects as e
from launcher.control.node import FIRST_CONNECTION, NodeState
from launcher.control.rules import Rules
from launcher.model import messages as m
from launcher.model.evidence import Error, RankEvidence
from launcher.model.gangs import STORE, gangs_of, ports_key
from launcher.model.ledger import Address
from launcher.model.packed import PackedEvidence
from launcher.model.plan import Node
from launcher.model.records import Codec

CODEC = Codec(m.Message)
ENDPOINT = Address("10.0.0.0", 29500)


class World:
    def __init__(self, config, dice, work=20.0):
        """An attempt succeeds once its ranks have run for `work` seconds."""
        self.config, self.dice, self.work = config, dice, work
        self.now, self.agenda, self.serial = 0.0, [], itertools.count()
        self.nodes, self.listeners, self.wires = [], {}, []
        self.cut = set()
        """Pairs of hosts: nothing gets from the first to the second."""
        self.down = set()
        self.dying_until = {}
        """Until then, a connection to that address is reset, and not yet refused."""
        self.most_delay = 0.005
        self.events, self.trace = [], []
        self.available = set()
        """The gangs that have been ready, or have finished."""

    def at(self, time, action, *args):
        heapq.heappush(self.agenda, (time, next(self.serial), action, args))

    def after(self, seconds, action, *args):
        self.at(self.now + seconds, action, *args)

    def run(self, until):
        while self.agenda and self.agenda[0][0] <= until:
            self.now, _, action, args = heapq.heappop(self.agenda)
            action(*args)

    def note(self, *words):
        self.trace.append(f"{self.now:8.3f} " + " ".join(map(str, words)))

    def start(self, host, **hello):
        self.down.discard(host)
        kind = ProcessWithGangs if self.config.roles else Process
        self.nodes.append(kind(self, host, hello))
        return self.nodes[-1]

    @property
    def alive(self):
        return [node for node in self.nodes if node.alive]

    def passes(self, source, target):
        return (source, target) not in self.cut and not {source, target} & self.down

    def split(self, side, both_ways=True):
        self.note("cutting off", side, "both ways" if both_ways else "one way")
        for one, other in itertools.product(side, set(range(16)) - set(side)):
            self.cut |= {(one, other), (other, one)} if both_ways else {(one, other)}

    def heal(self):
        self.note("healing")
        self.cut = set()
        self.flush()

    def flush(self):
        self.wires = [wire for wire in self.wires if wire.connection in wire.target.wires]
        for wire in self.wires:
            wire.deliver()

    def delay(self):
        return self.dice.uniform(0, self.most_delay)


class Wire:
    """One direction of a connection."""

    def __init__(self, source, target, connection):
        self.source, self.target, self.connection = source, target, connection
        self.world, self.queue = source.world, deque()
        self.world.wires.append(self)

    def put(self, data):
        """None closes it."""
        due = self.world.now + self.world.delay()
        self.queue.append((due, data))
        self.world.at(due, self.deliver)

    def deliver(self):
        target = self.target
        while self.queue and self.queue[0][0] <= self.world.now:
            if target.frozen or not self.world.passes(self.source.host, target.host):
                return
            data = self.queue.popleft()[1]
            if self.connection not in target.wires:
                continue
            if data is None:
                del target.wires[self.connection]
                target.step(e.Closed(self.connection))
            else:
                target.step(e.Received(self.connection, CODEC.decode(data)))


class Process:
    """An agent. Its ranks are only a flag and a timer."""

    def __init__(self, world, host, hello):
        self.world, self.host = world, host
        self.id = f"n{len(world.nodes)}"
        self.alive, self.frozen, self.asleep = True, False, 0.0
        self.wires, self.dialled, self.accepted = {}, set(), itertools.count(-1, -1)
        self.state = self.ending = self.ranks = self.stop_at = self.error = None
        self.said, self.postponed, self.wake_at = [], [], 0
        self.slept_through, self.is_sick = None, False
        is_founder = host == 0 and ENDPOINT not in world.listeners and not hello.get("problem")
        self.address = (
            ENDPOINT if is_founder else Address(f"10.0.0.{host}", 40000 + len(world.nodes))
        )
        world.listeners[self.address] = self
        self.rules = Rules(world.config, f"run of {self.id}")
        stores = {ports_key(gang.name, STORE): (1,) for gang in gangs_of(world.config)}
        self.hello = m.Hello(
            Node(self.id, f"h{host}", "cpu", 1, ports=stores),
            self.rules.shared_settings,
            port=self.address.port,
            at_endpoint=is_founder,
            directory=self.id,
            **hello,
        )
        world.note(self.id, "starts on", host, hello)
        if is_founder:
            self.begin(founder=True)
        else:
            self.knock(world.now + world.config.timeouts.init)

    @property
    def moment(self):
        return e.Moment(self.world.now - self.asleep, self.world.now, self.world.now)

    @property
    def coordinates(self):
        return self.alive and bool(self.state and self.state.lead and self.state.lead.is_elected)

    def knock(self, deadline):
        host = self.world.listeners.get(ENDPOINT)
        if not self.alive:
            return
        if host and self.reaches(host) and not self.frozen:
            self.begin(founder=False)
            self.connect(FIRST_CONNECTION, host)
        elif self.world.now < deadline:
            self.world.after(0.25, self.knock, deadline)
        else:
            self.exit()

    def begin(self, founder):
        self.state = NodeState(self.rules, self.hello, self.moment, founder)
        self.step(e.TimePassed())

    def reaches(self, other):
        passes = self.world.passes
        return passes(self.host, other.host) and passes(other.host, self.host) and not other.frozen

    def connect(self, connection, other):
        theirs = next(other.accepted)
        self.wires[connection], other.wires[theirs] = (
            Wire(self, other, theirs),
            Wire(other, self, connection),
        )
        other.step(e.Opened(theirs, other.address.host, Address(self.address.host, 0)))
        self.step(e.Opened(connection, self.address.host, other.address))

    def dial(self, connection, address):
        world, other = self.world, self.world.listeners.get(address)
        if connection not in self.dialled or not self.alive:
            return
        host = self.host if address.host == "127.0.0.1" else int(address.host.rpartition(".")[2])
        if self.frozen or not (world.passes(self.host, host) and world.passes(host, self.host)):
            world.after(1, self.dial, connection, address)
        elif other is None:
            is_dying = world.now < world.dying_until.get(address, 0)
            self.step(e.Closed(connection, nobody_there=not is_dying))
        elif other.state is None or other.frozen:
            world.after(1, self.dial, connection, address)
        else:
            self.connect(connection, other)

    def step(self, happened):
        if self.frozen:
            return self.postponed.append(happened)
        if not (self.alive and self.state):
            return
        for effect in self.state.step(self.moment, happened):
            self.apply(effect)
        wake_at = self.world.now + self.state.patience
        if self.alive and not self.world.now < self.wake_at <= wake_at:
            self.wake_at = wake_at
            self.world.at(wake_at, self.wake, wake_at)

    def wake(self, time):
        if time == self.wake_at and not self.frozen:
            self.step(e.TimePassed())

    def apply(self, effect):
        world = self.world
        match effect:
            case e.Send(connections, message):
                data = CODEC.encode(message)
                for connection in connections:
                    if connection in self.wires:
                        self.wires[connection].put(data)
            case e.Dial(connection, address):
                self.dialled.add(connection)
                world.after(2 * world.delay(), self.dial, connection, address or ENDPOINT)
            case e.Close(connection):
                self.dialled.discard(connection)
                if connection in self.wires:
                    self.wires.pop(connection).put(None)
            case e.Order(message):
                self.obey(message)
            case e.Say(text):
                self.said.append(text)
                world.note(self.id, "says", text)
            case e.TellPlugins():
                event = effect.event.to_json()
                world.events.append(event)
                world.note(
                    self.id, "tells", event["event"], event.get("message") or event.get("host", "")
                )
            case e.JobEnded() | e.EndedAlone():
                assert self.ranks is None, "it ended with its ranks running"
                self.ending = effect
                world.note(
                    self.id,
                    type(effect).__name__,
                    effect.report.cause and effect.report.cause.summary,
                )
                self.exit()

    # Its ranks.

    def obey(self, order):
        world = self.world
        match order:
            case m.Start():
                attempt = order.layout.unpack().attempt
                world.note(self.id, "starts attempt", attempt)
                assert self.ranks is None
                for other in world.alive:
                    # Nothing can end the ranks of a suspended node before it is resumed.
                    is_excused = other.frozen or other.slept_through == other.ranks
                    assert other.ranks in (None, (self.state.ledger.job, attempt)) or is_excused, (
                        f"two live attempts: {other.id} still runs {other.ranks}"
                    )
                self.ranks, self.stop_at, self.error = (self.state.ledger.job, attempt), None, None
                self.rank = [node.id for node in order.layout.layout.nodes].index(self.id)
                world.after(world.work, self.finish, self.ranks)
            case m.Check():
                verdict = ("it is sick", "unfit") if self.is_sick else ()
                world.after(0.3, self.step, m.Checked(order.attempt, *verdict))
            case m.Collect():
                answer = m.Evidence(order.attempt, order.question, self.evidence(None))
                world.after(0.01, self.step, answer)
            case m.Stop() if self.ranks:
                stop_at = world.now + world.dice.choice([0.01, 0.01, order.grace])
                self.stop_at = min(stop_at, self.stop_at or stop_at)
                world.at(self.stop_at, self.end_ranks, self.ranks)

    def evidence(self, exit_code):
        return PackedEvidence.of([RankEvidence(self.rank, exit_code=exit_code, error=self.error)])

    def finish(self, ranks):
        if self.ranks == ranks and not self.stop_at and not self.error:
            self.step(m.RanksSucceeded(ranks[1]))

    def end_ranks(self, ranks):
        if self.ranks == ranks:
            self.ranks = None
            self.step(m.RanksEnded(ranks[1], self.evidence(-15)))

    # What can befall it.

    def fail(self):
        if self.ranks:
            self.world.note(self.id, "has a rank that raises")
            self.error = Error("ValueError", f"at {self.world.now}")
            self.step(m.RankFailed(self.ranks[1]))

    def signal(self, name):
        self.world.note(self.id, "gets", name)
        scope = "job unless spare" if name == "INT" else "node"
        if self.state is None:
            return self.exit()
        self.step(m.StopRequest("cancelled", f"cancelled by SIG{name}", 143, name, scope=scope))

    def exit(self):
        if self.alive:
            self.alive, self.ranks = False, None
            del self.world.listeners[self.address]
            while self.wires:
                self.wires.popitem()[1].put(None)

    def kill(self):
        self.world.note(self.id, "is killed")
        self.world.dying_until[self.address] = self.world.now + self.world.dice.choice([0, 0.1])
        self.exit()

    def power_off(self):
        self.world.note(self.id, "is powered off")
        self.world.down.add(self.host)
        for node in self.world.alive:
            if node.host == self.host:
                for wire in node.wires.values():
                    wire.queue.clear()
                node.wires = {}
                node.exit()

    def reset_connection(self):
        """One end is told, as by a firewall. The other is not."""
        if self.wires:
            connection = self.world.dice.choice(sorted(self.wires))
            self.world.note(self.id, "has connection", connection, "reset")
            del self.wires[connection]
            self.step(e.Closed(connection))

    def freeze(self, seconds):
        if not self.frozen:
            self.world.note(self.id, "is suspended for", seconds)
            self.frozen, self.slept_through = True, self.ranks
            self.world.after(seconds, self.thaw, seconds)

    def thaw(self, seconds):
        self.frozen, self.asleep = False, self.asleep + seconds
        while self.postponed:
            self.step(self.postponed.pop(0))
        self.world.flush()
        self.step(e.TimePassed())


class ProcessWithGangs(Process):
    """For a job with roles. `ranks` is then the job's own attempt, which has none."""

    def __init__(self, world, host, hello):
        self.gangs = {}
        super().__init__(world, host, hello)

    def obey(self, order):
        world, gang = self.world, self.gangs.get(getattr(order, "gang", ""))
        match order:
            case m.Start():
                super().obey(order)
            case m.Prepare():
                self.prepare(order)
            case m.Release():
                self.release(gang)
            case m.Collect():
                evidence = self.evidence_of(gang, None) if gang else PackedEvidence()
                answer = m.Evidence(order.attempt, order.question, evidence, gang=order.gang)
                world.after(0.01, self.step, answer)
            case m.Stop():
                for each in [gang] if order.gang else self.gangs.values():
                    each.is_stopping = True
                    world.after(world.dice.choice([0.01, 0.01, order.grace]), self.end_gang, each)
                if not order.gang:
                    self.stop_at = world.now
                    world.after(0.01, self.end_ranks, self.ranks)

    def prepare(self, order):
        assert self.ranks and order.gang not in self.gangs
        (spec,) = (each for each in gangs_of(self.world.config) if each.name == order.gang)
        for other in self.world.alive:
            theirs = other.gangs.get(order.gang)
            is_excused = other.frozen or other.slept_through == other.ranks
            assert not theirs or theirs.attempt == order.attempt or is_excused, "two live attempts"
        self.gangs[order.gang] = SimpleNamespace(
            name=order.gang,
            role=self.world.config.roles[spec.role],
            attempt=order.attempt,
            rank=spec.nodes.index(self.rank),
            is_running=False,
            is_stopping=False,
            error=None,
        )

    def release(self, gang):
        world = self.world
        world.note(self.id, "runs", gang.name, gang.attempt)
        assert world.available.issuperset(gang.role.after), f"{gang.name} has started too soon"
        gang.is_running = True
        if gang.role.service:
            world.after(world.dice.uniform(0, 2), self.report, gang, m.GangReady)
        else:
            world.after(world.work, self.report, gang, m.RanksSucceeded)

    def report(self, gang, kind):
        if self.gangs.get(gang.name) is gang and not (gang.is_stopping or gang.error):
            self.world.available.add(gang.name)
            self.step(kind(gang.attempt, gang=gang.name))

    def evidence_of(self, gang, exit_code):
        rank = RankEvidence(
            gang.rank, exit_code=exit_code, error=gang.error, gang=gang.name, attempt=gang.attempt
        )
        return PackedEvidence.of([rank])

    def end_gang(self, gang):
        if self.gangs.get(gang.name) is gang:
            del self.gangs[gang.name]
            self.step(m.RanksEnded(gang.attempt, self.evidence_of(gang, -15), gang=gang.name))
            if self.stop_at:
                self.end_ranks(self.ranks)

    def finish(self, ranks):
        pass

    def end_ranks(self, ranks):
        if not self.gangs and ranks:
            super().end_ranks(ranks)

    def fail(self, name=None, error="ValueError"):
        running = sorted(name for name, gang in self.gangs.items() if gang.is_running)
        if running and (gang := self.gangs.get(name or self.world.dice.choice(running))):
            self.world.note(self.id, "has a rank of", gang.name, "that raises", error)
            gang.error = Error(error, f"at {self.world.now}", time=self.world.now)
            self.step(m.RankFailed(gang.attempt, gang=gang.name))
