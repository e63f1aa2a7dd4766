"""Give a job to nodes that share no disk with the client, and tell each its place.

No node starts until each has either checked the job or been given up. After that, the job needs no
client: spares start with the rest, and a node that loses the job is not given it again.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from launcher.client.contact import Contact, Phase
from launcher.client.sending import Sender
from launcher.client.state import NodeFacts, troubles
from launcher.client.waiting import Say
from launcher.model import protocol as p
from launcher.model.job import Job, Placement, Status
from launcher.model.values import join_endpoint
from launcher.runs.start import Start
from launcher.shipping.order import order_for

_MOST_TRIES, _LONGEST_TRYING = 7, 40


class Handout:
    def __init__(self, job: Job, clock: Callable[[], float], say: Say) -> None:
        self.job, self.clock, self.say = job, clock, say
        self.order = order_for(job)
        self.code: Sender | None = None
        if job.shipment and job.shipment.roots:
            self.code = Sender(Start.of(job).code_file)
        self.unsent: dict[Contact, Iterator[p.ToNode]] = {}
        self.places: dict[Contact, p.Go] | None = None
        """Once they have been decided."""
        self.told_to_go: set[Contact] = set()
        """These may have started, whatever we have heard."""
        self.failure: Status | None = None
        self.is_done = False

    def awaits(self, node: Contact) -> bool:
        """Whether the node is still to be given the job."""
        return not (self.is_done or node.memory.token or node.memory.is_collected)

    def hear(self, node: Contact, message: p.Vacant | p.Lacks | p.Ready | p.Unfit) -> None:
        match message:
            case p.Vacant():
                node.phase, node.condition = Phase.STAGING, p.Preparing()
                self.unsent[node] = self._first_messages()
            case p.Lacks() if self.code:
                self.unsent[node] = itertools.chain(self.code.answer(message), [self.order])
            case p.Ready():
                node.phase, node.offer = Phase.READY, message
            case p.Unfit():
                self._dismiss(node, message.problem)

    def _first_messages(self) -> Iterator[p.ToNode]:
        if self.code and self.code.offer:
            yield self.code.offer
            return
        if self.code:
            yield from self.code.whole()
        yield self.order

    def step(self, nodes: list[Contact], is_cancelled: bool) -> None:
        if self.is_done:
            return
        if is_cancelled:
            return self._give_up(nodes, Status("ended", "", "cancelled"))
        awaited = [node for node in nodes if self.awaits(node)]
        for node in awaited:
            self._feed(node)
            if self._is_beyond_hope(node) and node not in self.told_to_go:
                self._dismiss(node, node.trouble)
        awaited = [node for node in nodes if self.awaits(node)]
        if self.places is None and all(node.phase is Phase.READY for node in awaited):
            self._decide(nodes, awaited)
        for node, go in (self.places or {}).items():
            if node.phase is Phase.READY:
                self.told_to_go.add(node)
                node.phase = Phase.STAGING
                node.send(go)
        if self.places is not None and all(map(self._is_beyond_hope, awaited)):
            self.is_done = True

    def _feed(self, node: Contact) -> None:
        if node.phase is not Phase.STAGING:
            self.unsent.pop(node, None)
        while node in self.unsent and node.link and not node.link.is_busy_sending:
            if message := next(self.unsent[node], None):
                node.send(message)
            else:
                del self.unsent[node]

    def _is_beyond_hope(self, node: Contact) -> bool:
        if node.phase is not Phase.CLOSED or node.unheard_since is None:
            return False
        is_long = node.failures > 1 and self.clock() - node.unheard_since > _LONGEST_TRYING
        return node.is_hopeless or node.failures >= _MOST_TRIES or is_long

    def _dismiss(self, node: Contact, problem: str) -> None:
        node.dismiss(problem)
        if self.places is not None:
            self.say(f"{node.route.name}: {problem}")

    def _decide(self, nodes: list[Contact], ready: list[Contact]) -> None:
        topology = self.job.config.topology
        failed = [node for node in nodes if node.memory.is_collected]
        problems = troubles(
            NodeFacts(node.route.name, None, node.memory.problem) for node in failed
        )
        if len(ready) < topology.min_nodes:
            return self._give_up(nodes, Status("ended", problems, "start_failed"))
        if failed:
            self.say(f"{problems} The job goes on with the others.")
        offer = ready[0].offer
        endpoints = [join_endpoint(address, offer.port) for address in offer.addresses]
        self.places = {}
        for index, node in enumerate(ready):
            node_rank = index if index < topology.max_nodes else None
            self.places[node] = p.Go(_completed(node.route.placement, node_rank, endpoints))

    def _give_up(self, nodes: list[Contact], failure: Status) -> None:
        for node in nodes:
            if node not in self.told_to_go:
                node.dismiss("")
            elif self.awaits(node):  # ask afresh whether it has started
                node.condition = None
                node.close()
        self.failure, self.is_done = None if self.told_to_go else failure, True


def _completed(
    placement: Placement | None, node_rank: int | None, endpoints: list[str]
) -> Placement | None:
    if placement is None:
        return None
    return dataclasses.replace(
        placement,
        node_rank=node_rank,
        endpoint=endpoints[0],
        other_endpoints=tuple(endpoints[1:]),
        serves=node_rank == 0,
    )
