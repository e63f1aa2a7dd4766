"""Feed a `NodeState` its inputs, and carry out its effects.

This has a thread and a loop of its own, which answer heartbeats and serve the store. They never
touch a disk, so nothing that holds up the rest of the agent can make the node look dead.
"""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from launcher.control import causes
from launcher.control import effects as e
from launcher.control.node import FIRST_CONNECTION, NodeState
from launcher.control.rules import Rules
from launcher.diagnosis.quiet import circumstance
from launcher.errors import LaunchError
from launcher.model import messages as m
from launcher.model.evidence import Cause
from launcher.model.report import make_report
from launcher.model.values import is_loopback
from launcher.node.peers.channel import Channel
from launcher.node.peers.connections import Connections
from launcher.node.peers.endpoint import Endpoint, Hosting, host_alone
from launcher.node.peers.listeners import Listeners
from launcher.node.peers.meeting import meet
from launcher.node.peers.tasks import TaskGroup, background_tasks
from launcher.registry import installed
from launcher.store.listen import listen
from launcher.store.server import StoreServer

ForAgent = e.Order | e.Say | e.KeepEvidence | e.Detached | e.JobEnded | e.EndedAlone


@dataclass(frozen=True)
class RanksHalf:
    """The other half of the agent. These are called in our thread."""

    deliver: Callable[[ForAgent], None]
    kill_ranks: Callable[[], None]
    """For when it has not ended them in time, because it is itself held up."""
    renew_lease: Callable[[float], None]
    """See node/lease.py."""
    finished: Callable[[BaseException | None], None]


class Driver:
    def __init__(self, rules: Rules, hello: m.Hello, endpoint: Endpoint, agent: RanksHalf) -> None:
        self.rules, self.hello, self.endpoint, self.agent = rules, hello, endpoint, agent
        self.loop = asyncio.new_event_loop()
        self.known_offset = 0.0
        self.state: NodeState | None = None
        self.server: StoreServer | None = None
        self.gangs_stores: dict[int, StoreServer] = {}
        self.inputs: deque[e.Input] = deque()
        self.awake, self.last_look = 0.0, time.monotonic()
        self.wake_at = float("inf")
        self.timer: asyncio.TimerHandle | None = None
        self.ending: asyncio.Future[e.JobEnded | e.EndedAlone] = self.loop.create_future()
        self.advertising: asyncio.Task[None] | None = None

    # For the agent's main thread.

    def start(self) -> None:
        threading.Thread(target=self._thread, name="control", daemon=True).start()

    def tell(self, message: m.FromRanks) -> None:
        self.loop.call_soon_threadsafe(self.step, message)

    def abandon(self, error: BaseException) -> None:
        """The agent has hit a bug. Let the other nodes know that, and end."""
        self.loop.call_soon_threadsafe(self._fail, error)

    @property
    def clock_offset(self) -> float:
        """Until a new coordinator's first tick, it is that of the last one."""
        if self.state and math.isfinite(offset := self.state.clock_offset):
            self.known_offset = offset
        return self.known_offset

    # In our own.

    def _thread(self) -> None:
        self.loop.set_exception_handler(self._on_loop_error)
        try:
            self.loop.run_until_complete(self._run())
        except BaseException as error:
            self.agent.finished(error)
        else:
            self.agent.finished(None)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        error = context.get("exception")
        if isinstance(error, Exception) and not isinstance(error, OSError):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self.ending.done():
            self.ending.set_exception(error)

    async def _run(self) -> None:
        async with background_tasks() as tasks:
            self.tasks = tasks
            self.connections = Connections(self.endpoint, tasks, self.step)
            self.listeners = Listeners(installed(), self.rules.config, self._complain)
            meeting = tasks.create_task(self._meet(tasks))
            try:
                ending = await self.ending
            except Exception as error:
                self.connections.send(self.connections.open, m.Crashed(repr(error)[:500]))
                await self.connections.close_all()
                raise
            if self.state is None:
                meeting.cancel()
            for server in filter(None, [self.server, *self.gangs_stores.values()]):
                server.close()
            self.agent.deliver(ending)
            await self.connections.close_all()
            await self.listeners.close()
            goes_on = isinstance(ending, e.EndedAlone) and self.state and self.state.ledger.rosters
            if self.rules.all_nodes > 1 and not (goes_on and self.rules.survives_nodes):
                await asyncio.to_thread(self.endpoint.withdraw)

    def _complain(self, text: str) -> None:
        if self.ending.done():
            self.agent.deliver(e.Say(text))
        else:
            self.step(m.Notice(text, False))

    async def _meet(self, tasks: TaskGroup) -> None:
        listener = None
        try:
            found = await self._find_the_job()
            if isinstance(found, Hosting):
                listener = found.listener
            elif self.rules.survives_nodes:
                listener = self.endpoint.listen_beside()
        except LaunchError as error:
            code = 1 if isinstance(error, TimeoutError) else 2
            return self._end_alone(circumstance("start_failed", str(error), "", code))
        hello = self.hello
        if listener:
            accept = self.connections.accept if self.rules.all_nodes > 1 else None
            self.server = StoreServer(listener, accept)
            hello = dataclasses.replace(hello, port=listener.getsockname()[1])
        if isinstance(found, Hosting):
            hello = dataclasses.replace(hello, at_endpoint=found.is_fixed)
            self.state = NodeState(self.rules, hello, self._now(), True, found.name)
        else:
            self.state = NodeState(self.rules, hello, self._now(), False)
            tasks.create_task(self.connections.serve(FIRST_CONNECTION, found))
        self.step(e.TimePassed())

    async def _find_the_job(self) -> Hosting | Channel:
        if self.rules.all_nodes == 1:
            return host_alone(self.rules.config)
        # An unfit node that hosted the job would end it, though the job could do without.
        if self.hello.problem and self.rules.survives_nodes and self.rules.granted is None:
            with contextlib.suppress(LaunchError, asyncio.TimeoutError):
                return await asyncio.wait_for(meet(self.endpoint, False, lambda text: None), 2)
            raise LaunchError(self.hello.problem)
        return await meet(self.endpoint, True, lambda text: self.agent.deliver(e.Say(text)))

    def _end_alone(self, cause: Cause) -> None:
        if not self.ending.done():
            self.ending.set_result(e.EndedAlone(make_report(cause, 0, self.rules.run_id), False))

    def _now(self) -> e.Moment:
        real = time.monotonic()
        self.awake += min(real - self.last_look, 2 * self.rules.tick)
        self.last_look = real
        return e.Moment(self.awake, real, time.time())

    def step(self, happened: e.Input) -> None:
        self.inputs.append(happened)
        if self.state is None and isinstance(happened, m.StopRequest):
            self._end_alone(causes.requested(happened))
        if self.state is None or self.ending.done():
            return
        running = self.state.ranks.running
        try:
            while self.inputs:
                for effect in self.state.step(self._now(), self.inputs.popleft()):
                    self._carry_out(effect)
        except Exception as error:
            return self._fail(error)
        if isinstance(happened, e.TimePassed) or running != self.state.ranks.running:
            self.agent.renew_lease(self.state.ranks_may_run_for())
        wake_at = self.loop.time() + self.state.patience
        if wake_at < self.wake_at:
            if self.timer:
                self.timer.cancel()
            self.wake_at, self.timer = wake_at, self.loop.call_at(wake_at, self._wake)

    def _wake(self) -> None:
        self.wake_at, self.timer = float("inf"), None
        self.step(e.TimePassed())

    def _carry_out(self, effect: e.Effect) -> None:
        match effect:
            case e.Send(connections, message):
                self.connections.send(connections, message)
            case e.Dial(connection, address):
                self.connections.dial(connection, address)
            case e.Close(connection):
                self.connections.close(connection)
            case e.TellPlugins(event):
                self.listeners.hear(event.to_json())
            case e.EmptyStore(port):
                self._store_at(port).reset()
            case e.Advertise():
                self._advertise()
            case e.JobEnded() | e.EndedAlone():
                self.ending.set_result(effect)
            case _:
                if isinstance(effect, e.Order) and isinstance(effect.message, m.Stop):
                    self._enforce(effect.message)
                self.agent.deliver(effect)

    def _store_at(self, port: int | None) -> StoreServer:
        """A gang's is open to those that the job's own is."""
        assert self.server
        if port is not None and port not in self.gangs_stores:
            host = self.server.listener.getsockname()[0]
            self.gangs_stores[port] = StoreServer(listen(host if is_loopback(host) else None, port))
        return self.server if port is None else self.gangs_stores[port]

    def _advertise(self) -> None:
        assert self.state
        if self.rules.survives_nodes and (self.advertising is None or self.advertising.done()):
            work = asyncio.to_thread(self.endpoint.advertise, self.state.hello.port)
            self.advertising = self.tasks.create_task(work)

    def _enforce(self, stop: m.Stop) -> None:
        """The other nodes count on the ranks of one that is cut off having ended in time."""

        def kill_if_running() -> None:
            if self.state and self.state.ranks.running == stop.attempt:
                self.agent.kill_ranks()

        if self.state and self.state.stranded and self.rules.survives_nodes:
            self.loop.call_later(stop.grace + self.rules.slack / 2, kill_if_running)
