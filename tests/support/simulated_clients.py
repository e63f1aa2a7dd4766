"""Real clients and real relays, with a made-up clock, network, scheduler and agents.

Each client is the code that `launch` runs, in a thread that goes on only when the world lets it. So
a seed gives one schedule, in which a client can be killed or suspended wherever it reads the clock.
"""

import collections
import contextlib
import dataclasses
import json
import random
import threading
from concurrent.futures import Future

from launcher.client import cancelling
from launcher.client.carriers import Carriers
from launcher.client.create import Draft
from launcher.client.run import Run
from launcher.client.started import StartedRun
from launcher.diagnosis.quiet import circumstance
from launcher.errors import LaunchError
from launcher.hookspecs import Backend, Job, Route, Status, Submission
from launcher.model import events, records
from launcher.model import protocol as p
from launcher.model.report import RankResult, make_report
from launcher.model.schema import Config
from launcher.node.relay import Machine, Relay
from launcher.node.service import Service
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.transport.command import Lines
from launcher.transport.link import HungUp, Link
from launcher.transport.mailbox import Mailbox

TICK = 0.5
KINDS = ("ssh", "kubernetes", "slurm")
STALEST_REPLY = 2
FOR_THE_NODES_TO_MEET = 60


def make_dead(file):
    """As the sign of life of a process that has been killed."""
    file.write_text(json.dumps(json.loads(file.read_text()) | {"processes": []}))


class Node:
    def __init__(self, world, number):
        self.world, self.number, self.name = world, number, f"node{number}"
        self.path = world.folder / ("client" if world.kind == "slurm" else self.name)
        self.start = Start(RunDir(self.path), 0)
        self.state, self.printed, self.ends_at = "vacant", b"", None
        self.results = None
        """What a pod leaves in its log."""

    def begin(self):
        assert self.state == "vacant", f"{self.name} was started twice"
        self.start.path.mkdir(parents=True, exist_ok=True)
        self.start.run.write_info({"id": "x", "token": self.name}, keep=True)
        self.start.nodes.arrive(self.name, [self.world.pid])
        self.state = "running"

    def print(self):
        line = b"line %d of node %d\n" % (self.printed.count(b"\n"), self.number)
        log = self.start.run.log(self.world.attempt, self.number, 1)
        log.parent.mkdir(parents=True, exist_ok=True)
        (log.parent.parent / "dumps").mkdir(exist_ok=True)
        with log.open("ab") as file:
            file.write(line)
        self.printed += line
        self.world.logs[str(log.relative_to(self.path))] += line

    def end(self, report):
        self.state = "ended"
        if report:
            self.start.write_report(report)
            self.start.leave(self.name)
        else:
            make_dead(self.start.nodes.folder / self.name)
        if self.world.kind == "kubernetes":
            service = Service(self.start)
            self.results = b"".join(map(p.FROM_NODE.encode, [service.holding(), *service.news()]))


class Hands(Machine):
    def __init__(self, node):
        self.node = node

    def stage(self, start, order, code):
        start.run.write_info({"id": "x", "token": self.node.name})
        return self.node.world.job

    def offer_to_meet(self):
        return p.Ready(("10.0.0.1",), 1)

    def start(self, job):
        self.node.begin()


class Wire(Link):
    """Bytes in both directions, which may be late, or be cut off in the middle of a message."""

    def __init__(self, world, node, is_a_log):
        self.world, self.relay = world, None
        self.up, self.down, self.arrived = b"", b"", b""
        self.lines_up, self.lines_down = Lines(), Lines()
        self.stalled_until, self.is_broken, self.is_closed, self.is_over = 0, False, False, False
        self.node = node
        if world.is_unlucky(0.2) or world.now < world.unreachable_until[node.name]:
            self.is_broken = True
        elif is_a_log:
            self.down = node.results
        elif world.kind == "kubernetes" and node.state != "running":
            self.is_broken = True
        else:
            self.relay = Relay(Hands(node), lambda: world.now)
            self.down = b"Welcome!\n" + p.FROM_NODE.encode(self.relay.greeting())

    def send(self, message):
        self.up += p.TO_NODE.encode(message)

    def receive(self):
        data, self.arrived = self.arrived, b""
        for line in self.lines_down.feed(data):
            with contextlib.suppress(records.Garbled):
                yield p.FROM_NODE.decode(line)
        if self.is_broken:
            yield HungUp("Connection reset by peer")

    def close(self):
        self.is_closed = True

    def carry(self):
        world = self.world
        if world.is_unlucky(0.02):
            self.stalled_until = world.now + world.dice.choice([2, 8, 30])
        if world.now < self.stalled_until:
            return
        is_pod_gone = world.kind == "kubernetes" and self.relay and self.node.state != "running"
        if self.is_broken or world.is_unlucky(0.03) or is_pod_gone:
            self.arrived += self.down[: world.dice.randint(0, len(self.down))]
            self.is_broken = True
            return self.end()
        data, self.up = self.up, b""
        if self.relay:
            for line in self.lines_up.feed(data):
                self._queue(self.relay.hear(p.TO_NODE.decode(line)))
        if self.is_closed:
            return self.end()
        self.arrived, self.down = self.arrived + self.down, b""
        if self.relay:
            self._queue(self.relay.news())
        else:
            self.is_broken = True
        if not world.is_unlucky(0.3):
            self.arrived, self.down = self.arrived + self.down, b""

    def _queue(self, messages):
        self.down += b"".join(map(p.FROM_NODE.encode, messages))

    def end(self):
        self.is_over, self.down = True, b""
        if self.relay:
            self.relay.close()


class Scheduled(Submission):
    """One command's view of the job."""

    label = "the job"

    def __init__(self, world, client):
        self.world, self.client = world, client
        self.handle = {"job": 1}
        self.asked_at, self.reply, self.pods = -100, Status("unknown"), {}

    @property
    def has_routes(self):
        return self.world.kind != "slurm"

    def poll(self, soon):
        world = self.world
        if world.kind != "ssh" and world.now - self.asked_at >= (1 if soon else 3):
            self.asked_at = world.now
            if world.is_unlucky(0.2) or world.now < world.unreachable_until["scheduler"]:
                self.reply = Status("unknown", "the scheduler does not answer")
            else:
                age = world.dice.uniform(0, STALEST_REPLY) if world.is_unlucky(0.3) else 0
                self.reply, self.pods = world.reply_at(world.now - age)
        return self.reply

    def routes(self):
        if self.world.kind == "ssh":
            return [Route(node.name, ["ssh"], str(node.path)) for node in self.world.nodes]
        return [
            Route(name, [how], str(self.world.folder / name), starts_itself=True)
            for name, how in self.pods.items()
        ]

    def cancel(self):
        self._remove("cancelled")

    def clean_up(self):
        if self.world.kind == "kubernetes":
            self._remove("cleaned up")

    def _remove(self, how):
        assert not self.client.only_looks, f"a command that only looks has {how} the job"
        if self.world.kind != "ssh" and not self.world.is_unlucky(0.2):
            self.world.remove_the_job(has_seen_a_pod=bool(self.pods))


class Killed(BaseException):
    pass


class Client(Carriers):
    def __init__(self, world, command, only_looks=False):
        self.world, self.command, self.only_looks = world, command, only_looks
        self.turn, self.back = threading.Semaphore(0), threading.Semaphore(0)
        self.wires, self.said, self.error = [], [], None
        self.is_done = self.is_doomed = False
        self.suspended_until, self.mishap_after = 0, None
        threading.Thread(target=self._live, daemon=True).start()

    def _live(self):
        self.turn.acquire()
        try:
            self.command(self)
        except (Killed, LaunchError):
            pass
        except BaseException as error:
            self.error = error
        for wire in self.wires:
            wire.close()
        self.is_done = True
        self.back.release()

    def take_a_turn(self):
        if self.world.now >= self.suspended_until and not self.is_done:
            self.turn.release()
            self.back.acquire()
        if self.error:
            raise self.error

    def _give_way(self):
        self.back.release()
        self.turn.acquire()

    def now(self):
        if self.mishap_after is not None:
            self.mishap_after -= 1
            if self.mishap_after < 0 and self.is_doomed:
                raise Killed
            if self.mishap_after < 0:
                self.mishap_after = None
                self.suspended_until = self.world.now + self.world.dice.choice([3, 25])
                self._give_way()
        return self.world.now

    def connect(self, route):
        node = next(node for node in self.world.nodes if node.name == route.name)
        self.wires.append(Wire(self.world, node, is_a_log=route.command == ["logs"]))
        self.world.wires.append(self.wires[-1])
        return self.wires[-1]

    def wait(self, links, timeout):
        self._give_way()

    def open(self):
        submission = Scheduled(self.world, self)
        return Run(self.world.start_of_the_run(), submission, carriers=self, say=self.said.append)


class World:
    def __init__(self, seed, folder, pid):
        self.dice = dice = random.Random(seed)
        self.folder, self.pid, self.now, self.is_stormy = folder, pid, 0.0, True
        self.kind = KINDS[seed % len(KINDS)]
        self.nodes = [Node(self, number) for number in range(dice.randint(1, 3))]
        self.wires, self.clients, self.replies = [], [], []
        self.unreachable_until = dict.fromkeys(["scheduler", *(n.name for n in self.nodes)], 0)
        self.will_be_cancelled = dice.random() < 0.4
        self.lasts = float("inf") if self.will_be_cancelled else dice.uniform(1, 12)
        self.fate = dice.choice(["succeeded", "succeeded", "failed", "agents killed"])
        self.queued_until = dice.choice([1, 1, 6])
        self.submitted_at = self.met_at = self.first_began_at = None
        self.attempt, self.events, self.logs = 0, [], collections.defaultdict(bytes)
        self.truth = self.report = None
        """How the job has ended, once it has."""
        self.is_cancel_asked = self.is_removed = self.may_lose_logs = False
        config = Config()
        topology = dataclasses.replace(config.topology, nodes=str(len(self.nodes)))
        run = dataclasses.replace(config.run, dir=str(folder / "client"))
        program = dataclasses.replace(config.job, command=["true"], name="x")
        config = dataclasses.replace(config, topology=topology, run=run, job=program)
        self.job = Job(config, "x", run.dir)

    def is_unlucky(self, chance):
        return self.is_stormy and self.dice.random() < chance

    def start_of_the_run(self):
        return Start(RunDir(self.folder / "client"), 0)

    # The scheduler.

    def reply_at(self, moment):
        gone = Status("ended", "there is no such job", "cancelled"), {}
        return next((reply for at, reply in reversed(self.replies) if at <= moment), gone)

    def _note_what_the_scheduler_would_say(self):
        started = [node for node in self.nodes if node.state != "vacant"]
        pods = {node.name: "logs" if node.results else "exec" for node in started}
        if self.is_removed:
            reply = Status("ended", "the job was deleted", "cancelled"), {}
        elif not started:
            reply = Status("pending", "Resources"), {}
        elif all(node.state == "ended" for node in self.nodes):
            reply = Status("ended", "" if self.report else "its nodes were lost"), pods
        else:
            reply = Status("running"), pods
        self.replies.append((self.now, reply))

    def remove_the_job(self, has_seen_a_pod):
        if self.is_removed:
            return
        assert self.truth or self.is_cancel_asked, "a live job was ended unasked"
        if self.kind == "kubernetes":
            # A cancel of a job that was last seen waiting cannot know that it has just begun.
            self.may_lose_logs = self.is_cancel_asked and not has_seen_a_pod
            assert self.may_lose_logs or not self.missing_logs(), "uncollected logs were deleted"
        self.is_removed = True
        if not self.truth:
            self.truth = "cancelled"
        for node in self.nodes:
            if node.state == "running":
                node.end(self.report)
        self._note_what_the_scheduler_would_say()

    # The job.

    def _tell(self, event):
        event = dataclasses.replace(event, time=1e9 + self.now + len(self.events) / 1000)
        self.events.append(event)
        for node in self.running()[:1] if self.kind == "slurm" else self.running():
            node.start.run.append_events(event)

    def running(self):
        return [node for node in self.nodes if node.state == "running"]

    def _conclude(self, state, kind):
        self.truth = state
        cause = None if state == "succeeded" else circumstance(kind, kind, "", 1)
        report = make_report(cause, self.attempt + 1, "x")
        self.report = dataclasses.replace(report, ranks=(RankResult(0),))
        self._tell(events.AttemptEnded(attempt=self.attempt, cause=cause))
        self._tell(events.Finished(state=state, exit_code=report.exit_code))

    def _start_an_attempt(self):
        nodes = tuple(events.Participant(node.name, node.name, 1) for node in self.nodes)
        self._tell(events.AttemptStarted(attempt=self.attempt, nodes=nodes))

    def _run_the_job(self):
        if self.kind != "ssh" and not self.is_removed:
            if self.now >= self.submitted_at + self.queued_until:
                for node in self.nodes:
                    if node.state == "vacant" and not self.truth:
                        node.begin()
        running = self.running()
        if self.truth:
            for node in running:
                if self.dice.random() < 0.7:
                    node.end(self.report)
            return
        if not running:
            return
        self.first_began_at = self.first_began_at or self.now
        for node in running:
            mailbox = Mailbox(node.start.mail)
            for ask in mailbox.waiting():
                assert self.is_cancel_asked, "a live job was asked to end, and nobody had said so"
                mailbox.answer(p.Answer(ask.id))
                return self._conclude("cancelled", "cancelled")
        if len(running) < len(self.nodes):
            if self.now - self.first_began_at > FOR_THE_NODES_TO_MEET:
                self._conclude("failed", "start_failed")
            return
        if self.met_at is None:
            self.met_at = self.now
            self._start_an_attempt()
        for node in running:
            node.print()
        if self.dice.random() < 0.05:
            self._tell(events.AttemptEnded(attempt=self.attempt))
            self.attempt += 1
            self._start_an_attempt()
        elif self.dice.random() < 0.2:
            self._tell(events.Notice(message=f"notice {len(self.events)}"))
        if self.now - self.met_at > self.lasts and self.fate == "agents killed":
            self.truth = "failed"
            for node in running:
                node.end(None)
        elif self.now - self.met_at > self.lasts:
            self._conclude(self.fate, "exit")

    # Commands.

    def check_state(self, state):
        """Whatever a command is about to say of the run."""
        if not state.has_ended:
            return
        said = "failed" if state.name == "died" else state.name
        if self.truth:
            assert said == self.truth, f"a job that has {self.truth} is said to have {said}"
            return
        assert self.kind == "ssh" and not self.running(), f"a live job is said to have {said}"
        assert said != "succeeded"
        self.is_said_never_to_start = True

    is_said_never_to_start = False

    def launch(self, client):
        draft = Draft(self.job)
        backend = type("Simulated", (Backend,), {"name": "simulated", "remote": True})()
        draft.prepare(backend, {})
        submission = Scheduled(self, client)
        submission.detached = self.dice.random() < 0.5
        self.submitted_at = self.now
        try:
            run = StartedRun(draft, submission, Future(), False, carriers=client)
            run.say = client.said.append
            if run.is_detached:
                run.hand_over(lambda: None)
            while not (run.is_detached or run.poll(0)):
                self.check_state(run.state)
            self.check_state(run.state)
        except Killed:
            with contextlib.suppress(FileNotFoundError):
                make_dead(draft.start.starters.folder / draft.starter)

    def status(self, client):
        run = client.open()
        self.check_state(run.observe())
        return run

    def follow(self, client):
        run = self.status(client)
        while not run.state.has_ended:
            self.check_state(run.step(0))

    def cancel(self, client):
        run = client.open()
        client.now()
        self.is_cancel_asked = True
        self.check_state(cancelling.cancel(run))

    def _add(self, command):
        self.clients.append(Client(self, command, only_looks=command in (self.status, self.follow)))
        return self.clients[-1]

    def _busy(self):
        return [client for client in self.clients if not client.is_done]

    def tick(self):
        self.now += TICK
        for client in self.dice.sample(self._busy(), len(self._busy())):
            client.take_a_turn()
        if self.submitted_at is not None:
            self._run_the_job()
            self._note_what_the_scheduler_would_say()
        self.wires = [wire for wire in self.wires if not wire.is_over]
        for wire in self.wires:
            wire.carry()
        assert not (self.is_said_never_to_start and self.running()), "it started after its end"

    def _make_trouble(self):
        dice = self.dice
        if dice.random() < 0.03:
            self.unreachable_until[dice.choice([*self.unreachable_until])] = self.now + 12
        for client in self._busy():
            if dice.random() < 0.03:
                client.is_doomed, client.mishap_after = dice.random() < 0.6, dice.randint(0, 12)
        if len(self._busy()) < 3 and dice.random() < 0.15:
            wanted = [self.status, self.follow] + [self.cancel] * self.will_be_cancelled
            self._add(dice.choice(wanted))

    def _until(self, condition, what):
        deadline = self.now + 200
        while not condition():
            assert self.now < deadline, f"{what} never came: {[c.said for c in self._busy()]}"
            self.tick()

    def _finish(self, command):
        client = self._add(command)
        self._until(lambda: client.is_done, f"the end of {command.__name__}")

    def missing_logs(self):
        found = {name: self.folder / "client" / name for name in self.logs}
        return [
            n for n, path in found.items() if not path.exists() or path.read_bytes() != self.logs[n]
        ]

    def play(self):
        """Raises AssertionError if a rule is broken."""
        try:
            self._play()
        finally:
            for client in self._busy():
                client.is_doomed, client.mishap_after, client.suspended_until = True, 0, 0
                while not client.is_done:
                    with contextlib.suppress(AssertionError):
                        client.take_a_turn()

    def _play(self):
        self._add(self.launch)
        self.tick()
        while self.now < 25:
            self._make_trouble()
            self.tick()
        self.is_stormy = False
        self.unreachable_until = dict.fromkeys(self.unreachable_until, 0)
        if self.will_be_cancelled and not self.is_cancel_asked:
            self._finish(self.cancel)
        elif self.will_be_cancelled and not self.truth:
            # However its own command has fared, a cancel that was stored is passed on by any other.
            is_stored = any(Mailbox(self.start_of_the_run().mail).waiting())
            self._finish(self.status if is_stored else self.cancel)
        self._until(lambda: not self._busy() and not self.running(), "the end")
        if self.kind != "ssh":
            self._until(lambda: self.truth and not self.running(), "the job's end")
        self._check_the_end()

    def _check_the_end(self):
        runs = []

        def last_look(client):
            runs.append(self.status(client))

        self._finish(last_look)
        assert runs[0].state.has_ended, f"a job that has ended is {runs[0].state}"
        if self.may_lose_logs:
            return
        assert not self.missing_logs(), "a line was lost or doubled"
        assert runs[0].events() == self.events, "an event was lost, doubled or out of order"
