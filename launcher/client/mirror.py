"""Keep the client's run directory up to date with nodes that have their own. See net/stream.py.

The mirror stands in for the agents there: it writes what they would, and takes the requests. So
everything else in the client works as it does with a shared disk. One process mirrors at a time.
"""

import atexit
import contextlib
import enum
import os
import queue
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from launcher import shipping
from launcher.client.connection import Connection, HungUp
from launcher.client.copies import Copies
from launcher.client.handout import Handout
from launcher.errors import LaunchError
from launcher.model.job import Route, Status, Submission
from launcher.node.peers.handshake import version
from launcher.runs import account, presence
from launcher.runs.directory import RunDir
from launcher.shipping import agent
from launcher.transport import stream
from launcher.worker.debug import swallow

_LONGEST_PAUSE = 10
_FOR_A_SILENT_NODE = 10
"""Once the job has ended."""
_BEFORE_SPARES_START = 15


class _State(enum.Enum):
    UNREACHED = enum.auto()
    VACANT = "it has no job, and has not been given ours"
    STAGING = enum.auto()
    READY = "it waits to be told to start"
    STARTING = enum.auto()
    FOLLOWING = "it has sent all that it had"
    OVER = enum.auto()


@dataclass(eq=False)
class _Node:
    number: int
    route: Route
    state: _State = _State.UNREACHED
    connection: Connection | None = None
    failures: int = 0
    retry_at: float = 0
    heard_at: float = 0
    is_missed: bool = False
    """The user has been told that it cannot be reached."""
    events: set[str] = field(default_factory=set)
    offer: stream.Ready = field(default_factory=stream.Ready)
    ending: stream.Over = field(default_factory=stream.Over)

    def send(self, message: stream.ToNode) -> None:
        if self.connection:
            self.connection.send(message)

    @property
    def has_the_jobs_report(self) -> bool:
        report = self.ending.report
        return report is not None and report.final and not self.ending.is_its_own


class Mirrored(Submission):
    """A backend's submission, as seen through its routes."""

    def __init__(self, inner: Submission, run: RunDir, is_new: bool) -> None:
        """`is_new`: the nodes have yet to be given the job."""
        self.inner, self.run = inner, run
        self.handle, self.label, self.detached = inner.handle, inner.label, inner.detached
        self.nodes = [_Node(number, route) for number, route in enumerate(inner.routes())]
        self.replaced: list[_Node] = []
        """Those that we are still connected to. They may have last words, or be gone for good."""
        self.start_themselves = any(node.route.starts_itself for node in self.nodes)
        self.is_handing_out = is_new and not self.start_themselves
        self.handout = None if self.start_themselves else Handout.of(run)
        self.copies: Copies | None = None
        """Set while this process is the one that mirrors."""
        self.name = f"client-{secrets.token_hex(4)}"
        self.shown_at = self.handed_out_at = 0.0
        self.incoming: queue.Queue[tuple[_Node, stream.FromNode | HungUp]] = queue.Queue(64)
        self.said: list[str] = []
        self.job_ended_at: float | None = None
        self.is_cancelled = False
        self.status = Status("running")

    # As a Submission.

    def pause(self, timeout: float) -> None:
        if not self.copies:
            return time.sleep(timeout)
        with contextlib.suppress(queue.Empty):
            self._take(*self.incoming.get(timeout=timeout))

    def poll(self, soon: bool) -> Status:
        if self.status.state == "ended":
            return self.status
        if self.run.final_report() and not self.copies:
            return Status("ended")
        if self.copies or self._take_over():
            is_unsettled = any(node.failures or node.state is _State.OVER for node in self.nodes)
            self._mirror(self.inner.poll(soon or is_unsettled))
        return self.status

    def messages(self) -> list[str]:
        said, self.said = self.said, []
        return [*self.inner.messages(), *said]

    def cancel(self) -> None:
        self.is_cancelled = True
        self._forward("kill", {})
        self.inner.cancel()

    def catch_up(self) -> None:
        """Wait until each node has sent what it has, or could not be reached."""
        while self.poll(False).state == "running" and self.copies and not self._is_settled():
            self.pause(0.05)

    # Mirroring.

    def _take_over(self) -> bool:
        if presence.is_anyone_at_work(self.run):
            return False
        presence.arrive(self.run, self.name, [os.getpid()])
        if presence.is_anyone_at_work(self.run, besides=self.name):  # two have come at once
            presence.leave(self.run, self.name)
            return False
        self.copies = Copies(self.run, len(self.nodes) == 1)
        atexit.register(self._let_go)
        return True

    def _those(self, *states: _State) -> list[_Node]:
        return [node for node in self.nodes if node.state in states]

    def _is_current(self) -> bool:
        """Whether no node is about to send events that are older than those we have."""
        return all(node.failures for node in self._those(_State.UNREACHED, _State.STARTING))

    def _is_settled(self) -> bool:
        is_busy = self._those(_State.VACANT, _State.STAGING, _State.READY) or self.job_ended_at
        return self._is_current() and not is_busy

    def _mirror(self, scheduled: Status) -> None:
        assert self.copies
        now = time.monotonic()
        if now - self.shown_at >= presence.REFRESH_EVERY:
            self.shown_at = now
            presence.arrive(self.run, self.name, [os.getpid()])
        if scheduled.state == "pending" and not self._those(_State.FOLLOWING):
            self.status = scheduled
            return
        self.status = Status("running")
        for node, route in zip(self.nodes, self.inner.routes(), strict=True):
            self._keep_connected(node, route, now)
        for _ in range(self.incoming.qsize()):
            self._take(*self.incoming.get())
        if self.is_handing_out:
            return self._hand_out(now)
        self._fill_vacancies(now)
        following = self._those(_State.FOLLOWING)
        if self._is_current():
            self.copies.write_events([node.events for node in following])
        for action, fields in self.run.take_requests() if following else ():
            self._forward(action, fields)
        if self._has_ended(scheduled, now):
            self._finish(scheduled)
        elif not following and self._is_settled():
            self._without_any_node()

    def _has_ended(self, scheduled: Status, now: float) -> bool:
        left = [node for node in self.nodes if node.state is not _State.OVER]
        if self.job_ended_at is not None:
            since = max([self.job_ended_at, *(node.heard_at for node in left)])
            is_lost = all(node.failures > 1 and node.is_missed for node in left)
            return is_lost or now - since > _FOR_A_SILENT_NODE
        if scheduled.state == "ended":
            return all(node.failures for node in left)
        return not left and not self.start_themselves

    def _without_any_node(self) -> None:
        """A cancel cannot be passed on, so the backend has to do it, if it can."""
        if self.start_themselves:
            requests = self.run.take_requests(remove=False)
            if not self.is_cancelled and any(action == "cancel" for action, _ in requests):
                self.cancel()
        elif self.is_cancelled:
            raise LaunchError(
                "no node can be reached, and the job may still be running. When one can, run "
                f"`launch cancel {self.run.path}`."
            )

    # Starting nodes.

    def _hand_out(self, now: float) -> None:
        """No node starts until each has either checked the job or failed."""
        assert self.handout
        topology, ready = self.handout.topology, self._those(_State.READY)
        failed = self._those(_State.OVER)
        if self.is_cancelled or any(a == "cancel" for a, _ in self.run.take_requests(remove=False)):
            return self._end(Status("ended", "cancelled before it had started", "cancelled"))
        if len(ready) + len(failed) < len(self.nodes):
            return
        if len(ready) < topology.min_nodes:
            return self._end(Status("ended", _problems(failed), "start_failed"))
        if failed:
            self.said.append(f"{_problems(failed).rstrip('.')}. The job goes on with the others.")
        self.handout.meet_at(ready[0].route, ready[0].offer)
        for node_rank, node in enumerate(ready[: topology.max_nodes]):
            self._go(node, node_rank)
        self.is_handing_out, self.handed_out_at = False, now

    def _go(self, node: _Node, node_rank: int | None) -> None:
        assert self.handout
        node.send(self.handout.go(node.route, node_rank))
        node.state = _State.STARTING

    def _fill_vacancies(self, now: float) -> None:
        """Start the spares, and any node that has come back without the job, as after a reboot."""
        assert self.copies
        is_going_on = bool(self._those(_State.FOLLOWING, _State.STARTING)) and not self.job_ended_at
        # Had a spare started sooner, it could have taken the place of a node that was only slow.
        is_time = self.copies.wants_spares or now - self.handed_out_at > _BEFORE_SPARES_START
        for node in self._those(_State.READY):
            if not is_going_on:
                self._dismiss(node, "")
            elif is_time:
                self._go(node, None)
        for node in self._those(_State.VACANT) if self._is_current() else ():
            if is_going_on and self.handout and self.handout.takes_a_replacement(len(self.nodes)):
                self.said.append(f"{node.route.name} no longer has the job, and is given it again")
                self._stage(node)
            elif is_going_on or self.job_ended_at or not self._those(_State.UNREACHED):
                self._dismiss(node, "its agent is gone, and left no report")

    def _stage(self, node: _Node) -> None:
        assert self.handout and node.connection
        node.connection.send_bytes(self.handout.job_and_code())
        node.state = _State.STAGING

    def _dismiss(self, node: _Node, problem: str) -> None:
        node.state, node.ending = _State.OVER, stream.Over(problem=problem)
        if node.connection:
            node.connection.close()

    # Each node's stream.

    def _keep_connected(self, node: _Node, route: Route, now: float) -> None:
        is_replaced = route.name != node.route.name and not self.job_ended_at
        if is_replaced and (node.connection or node.state is _State.OVER):
            self.replaced.append(node)
            node = self.nodes[node.number] = _Node(node.number, route)
        if node.connection:
            return
        if route != node.route:
            node.route, node.failures, node.retry_at = route, 0, 0
        if node.state is _State.OVER or now < node.retry_at:
            return
        if not route.command:
            node.failures = max(node.failures, 1)
            return
        try:
            node.connection = Connection(route, lambda message: self.incoming.put((node, message)))
        except OSError as error:
            self._hung_up(node, f"{route.command[0]}: {error.strerror}")

    def _take(self, node: _Node, message: stream.FromNode | HungUp) -> None:
        assert self.copies
        match message:
            case HungUp():
                return self._hung_up(node, message.complaint)
            case stream.NeedsAgent() if node.connection:
                node.connection.send_bytes([b"%d\n" % len(agent.archive()), agent.archive()])
            case stream.Listening():
                resumed, sizes = len(self.run.info().get("resumed", ())), self.copies.sizes()
                node.send(stream.Attach(version(), node.route.run_dir, sizes, resumed))
            case stream.TryAgain():
                node.failures = -1
            case stream.Vacant() if self.is_handing_out:
                self._stage(node)
            case stream.Vacant():
                node.state = _State.VACANT
            case stream.Ready():
                node.state, node.offer = _State.READY, message
            case stream.Chunk():
                if not self.copies.write_chunk(node.number, message) and message.data:
                    self.said.append(f"a part of {message.name} was lost with {node.route.name}")
            case stream.Events():
                node.events |= self.copies.hear(message.events)
                for bad in account.health(message.events).left_out:
                    self.inner.avoid(bad.host)
            case stream.Said():
                self.said.append(f"{node.route.name}: {message.text}")
            case stream.CaughtUp():
                if node.is_missed:
                    self.said.append(f"{node.route.name} can be reached again")
                node.state, node.failures, node.is_missed = _State.FOLLOWING, 0, False
            case stream.Over():
                self._over(node, message)
        node.heard_at = time.monotonic()

    def _over(self, node: _Node, ending: stream.Over) -> None:
        node.state, node.ending = _State.OVER, ending
        node.send(stream.Collected())
        if node.connection:
            node.connection.close()
        if ending.problem and not self.is_handing_out:
            self.said.append(_problems([node]))
        if node.has_the_jobs_report and self.job_ended_at is None:
            self.job_ended_at = time.monotonic()
            for other in self._those(_State.UNREACHED):  # it may be back, with the end of its logs
                other.failures, other.retry_at = 0, 0

    def _hung_up(self, node: _Node, complaint: str) -> None:
        node.connection = None
        if node.state is _State.OVER:
            return
        node.state, node.failures = _State.UNREACHED, node.failures + 1
        node.retry_at = time.monotonic() + min(_LONGEST_PAUSE, 0.2 * 2 ** min(node.failures, 10))
        why = self.inner.explain(node.route, complaint)
        if self.is_handing_out and node.failures:
            self._dismiss(node, why or complaint)
        elif why and node.failures and not node.is_missed:
            node.is_missed = True
            problem = f"cannot reach {node.route.name}: {why.rstrip('.')}"
            self.said.append(f"{problem}. The job does not depend on that, and we keep trying.")

    def _forward(self, action: str, fields: dict[str, Any]) -> None:
        """Any one node passes a request on. A cancel goes to all, since some may be cut off."""
        reached = self._those(_State.FOLLOWING)
        for node in reached if action in ("cancel", "kill") else reached[:1]:
            node.send(stream.Request(action, fields))

    # The end.

    def _finish(self, scheduled: Status) -> None:
        assert self.copies
        self.copies.write_events([])
        for node in self.nodes:
            if node.state is not _State.OVER and (node.events or node.is_missed):
                self.said.append(f"the last of the logs of {node.route.name} could not be fetched")
        ended = [node for node in self.nodes if node.ending.report and node.ending.report.final]
        ended.sort(
            key=lambda n: (
                not n.has_the_jobs_report,
                not (n.ending.report and n.ending.report.ranks),
            )
        )
        report = ended[0].ending.report if ended else None
        if report and (ended[0].has_the_jobs_report or not scheduled.reason):
            self.run.write_report(self.inner.revise(report))
        problems = _problems([node for node in self.nodes if node.ending.problem])
        self._end(Status("ended", scheduled.reason or problems, scheduled.kind))

    def _end(self, status: Status) -> None:
        self.status = status
        (self.run.path / shipping.CODE_FILE).unlink(missing_ok=True)
        self._let_go()
        self.inner.clean_up()

    def _let_go(self) -> None:
        connections = [node.connection for node in (*self.nodes, *self.replaced) if node.connection]
        for connection in connections:
            connection.close()
        deadline = time.monotonic() + 1
        for connection in connections:
            connection.end(max(0, deadline - time.monotonic()))
        with swallow(OSError):
            presence.leave(self.run, self.name)


def _problems(nodes: list[_Node]) -> str:
    """Nodes with the same problem are named together."""
    names: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        names[node.ending.problem].append(node.route.name)
    return " ".join(
        f"{', '.join(each[:8])}{', ...' if each[8:] else ''}: {problem.rstrip('.')}."
        for problem, each in names.items()
    )
