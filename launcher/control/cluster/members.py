"""Who is in the job: admission, the order of nodes, and their addresses."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.control.effects import OWN, Connection, Moment
from launcher.control.rules import Rules
from launcher.model.ledger import Address, BadNode, Health, Peer, Roster
from launcher.model.messages import Hello, StopRequest
from launcher.model.plan import Node
from launcher.model.values import is_loopback
from launcher.worker.ranges import named


class Part(enum.Enum):
    """A node's part in the job."""

    WAITING = "no attempt is running"
    ACTIVE = "it has ranks in the current attempt"
    SPARE = "the current attempt is running without it"


@dataclass(eq=False)
class Member:
    connection: Connection
    hello: Hello
    local: str
    """Our address, on its connection."""
    remote: str
    joined_at: float
    confirmed: Moment
    """When we sent the last tick that it has answered."""
    heard_at: float
    ticked: Moment | None = None
    """When we sent the tick that it has yet to answer."""
    part: Part = Part.WAITING
    leaving: StopRequest | None = None

    @property
    def id(self) -> str:
        return self.hello.node.id

    @property
    def host(self) -> str:
        return self.hello.node.host


class Members:
    """The nodes that are connected, in the order of their arrival. Our own is the first."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.by_id: dict[str, Member] = {}
        self.by_connection: dict[Connection, Member] = {}
        self.unfit = 0
        """How many have come that cannot run their ranks."""
        self.restores = 0
        """How often they have been given the job's files."""
        self.at_endpoint: Member | None = None
        self.health: Health = rules.health

    def __iter__(self) -> Iterator[Member]:
        return iter(self.by_id.values())

    def __len__(self) -> int:
        return len(self.by_id)

    @property
    def expected(self) -> int:
        """The most nodes that an attempt can still come to have."""
        granted = self.rules.granted
        return min(self.rules.max_nodes, granted - self.unfit if granted else self.rules.max_nodes)

    @property
    def own(self) -> Member:
        return self.by_connection[OWN]

    def add(self, member: Member) -> None:
        self.by_id[member.id] = self.by_connection[member.connection] = member
        if member.hello.at_endpoint:
            self.at_endpoint = member

    def remove(self, member: Member) -> None:
        del self.by_id[member.id], self.by_connection[member.connection]
        if self.at_endpoint is member:
            self.at_endpoint = None

    def objection(self, hello: Hello) -> str | None:
        """Why a node cannot join, in words for its user."""
        host = hello.node.host
        for key, ours in self.rules.shared_settings.items():
            if (theirs := hello.settings.get(key)) != ours:
                return (
                    f"the nodes' configs disagree: {key} is {theirs} on {host} and {ours} on "
                    f"{self.own.host}, which hosts the store. Make them the same."
                )
        if hello.is_anonymous and hello.program != self.own.hello.program:
            return (
                f"{host} runs another program than {self.own.host}, which hosts the store, so it "
                "is taken to be of another job. Give that job its own store.endpoint. If they are "
                "meant to be one job, give all its nodes the same run.id or LAUNCH_SECRET."
            )
        for bad in self.health.left_out:
            is_its_replacement = (
                self.rules.replaces == "node" and not hello.job and bad.host == host
            )
            if not bad.stands_by and (bad.node == hello.node.id or is_its_replacement):
                return f"{host} was left out of the job, because {bad.reason}"
        if self.rules.survives_nodes:
            return None  # the node that is in its way may turn out to be lost
        if hello.node_rank is not None:
            for other in self:
                if other.hello.node_rank == hello.node_rank:
                    return (
                        f"{host} claims node rank {hello.node_rank}, which {other.host} already "
                        "has. Give each node its own topology.node_rank."
                    )
        if len(self) >= self.rules.max_nodes:
            return f"the job already has its {self.rules.max_nodes} nodes. Raise topology.nodes."
        return None

    def can_spare(self, member: Member, request: StopRequest, may_lose_one: bool) -> bool:
        """Whether a request to stop concerns only the node that makes it. `may_lose_one`: the job
        would be restarted if a node were lost."""
        rules = self.rules
        if request.scope == "job":
            return False
        if member.part is Part.SPARE or request.kind == "node_lost":
            return True
        staying = sum(not other.leaving for other in self if other is not member)
        if request.scope != "node" or not staying or not rules.survives_nodes:
            return False
        if rules.granted is not None:
            return staying >= rules.min_nodes
        return rules.elastic or may_lose_one

    def left_out(self, member: Member) -> BadNode | None:
        return next((bad for bad in self.health.left_out if bad.node == member.id), None)

    def fit(self) -> list[Member]:
        """Those that could run the next attempt, by arrival."""
        found: list[Member] = []
        taken: set[int | None] = set()
        for member in self:
            rank = member.hello.node_rank
            if not (member.leaving or self.left_out(member)) and (
                rank is None or rank not in taken
            ):
                found.append(member)
                taken.add(rank)
        return found

    def chosen(self) -> list[Member]:
        """Those that the next attempt would run on, by arrival."""
        fit = sorted(self.fit(), key=lambda member: member.hello.node_rank is None)
        wanted = set(fit[: self.rules.max_nodes])
        taken = {member.hello.node_rank for member in wanted} - {None}
        for member in self:
            if len(wanted) >= self.rules.min_nodes:
                break
            bad = self.left_out(member)
            if bad and bad.stands_by and not member.leaving and member.hello.node_rank not in taken:
                wanted.add(member)
        return [member for member in self if member in wanted]

    def addresses(self, members: list[Member]) -> list[str]:
        """Each node's address is the one on its route to us, whatever its name says."""
        ours = [member.local for member in self if member.connection != OWN]
        own = next((each for each in ours if not is_loopback(each)), [*ours, "127.0.0.1"][0])
        return [
            member.hello.address or (own if is_loopback(member.remote) else member.remote)
            for member in members
        ]

    def roster(self, members: list[Member]) -> Roster:
        return tuple(
            Peer(
                each.id,
                each.host,
                Address(address, each.hello.port),
                each.hello.at_endpoint,
                each.hello.seat,
            )
            for each, address in zip(members, self.addresses(members), strict=True)
        )

    def nodes(self, members: list[Member]) -> tuple[Node, ...]:
        """By node rank: those that were given are kept, and the rest go by arrival."""
        given = {member.hello.node_rank for member in members}
        free = (rank for rank in itertools.count() if rank not in given)
        by_rank = {}
        for member, address in zip(members, self.addresses(members), strict=True):
            hello = member.hello
            interface = hello.interfaces.get(address, "lo" if is_loopback(address) else "")
            rank = next(free) if hello.node_rank is None else hello.node_rank
            by_rank[rank] = dataclasses.replace(hello.node, address=address, interface=interface)
        return tuple(by_rank[rank] for rank in sorted(by_rank))

    def roll_call(self) -> str:
        here, wanted = self.chosen(), self.rules.min_nodes
        names = ", ".join(_with_rank(member) for member in here[:16])
        given = {member.hello.node_rank for member in here}
        absent = f"{wanted - len(here)} more"
        if None not in given:
            absent = named(set(range(wanted)) - given, "node")
        arrived = f"{len(here)} of {wanted} have arrived{': ' * bool(here)}{names}"
        return f"{arrived}; missing: {absent}"


def _with_rank(member: Member) -> str:
    rank = member.hello.node_rank
    return member.host if rank is None else f"{member.host} (node {rank})"
