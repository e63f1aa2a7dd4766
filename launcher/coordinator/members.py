"""Who is in the job: admission, heartbeats and node ranks."""

import asyncio
import dataclasses
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.coordinator.channel import Channel, Message, Refused
from launcher.coordinator.network import is_loopback
from launcher.model import records
from launcher.model.evidence import Cause, RankEvidence
from launcher.model.job import Job
from launcher.model.plan import Layout, Node
from launcher.model.schema import Config
from launcher.worker.debug import swallow
from launcher.worker.ranges import named


def tick_interval(config: Config) -> float:
    limits = config.timeouts
    clocks = (limits.heartbeat / 2, limits.stall, limits.hang, limits.silence, limits.job)
    return max(0.05, min([1, *(clock / 4 for clock in clocks if clock)]))


def agreed_settings(job: Job) -> dict[str, str]:
    """What all nodes must have in common, because the coordinator acts on it for everyone."""
    config = job.config
    settings = {"topology.nodes": config.topology.nodes, "store": config.store.name}
    settings |= {"run.id": str(config.run.id), "framework": config.framework.name}
    for section in ("restart", "timeouts"):
        for key, value in vars(getattr(config, section)).items():
            if key not in ("init", "settle"):
                settings[f"{section}.{key}"] = (
                    f"{value:g}" if isinstance(value, float) else str(value)
                )
    return settings


def node_lost(layout: Layout, indices: list[int], how: str, advice: str = "") -> Cause:
    ranks: list[int] = []
    first = 0
    for index, node in enumerate(layout.nodes):
        ranks += range(first, first + node.processes) if index in indices else []
        first += node.processes
    hosts = tuple(layout.nodes[index].host for index in indices)
    summary = f"{named(indices, 'node')} ({', '.join(hosts)}; {named(ranks)}) {how}"
    advice = advice or "Check that machine and its network. No rank is known to be at fault."
    return Cause("node_lost", tuple(ranks), summary, hosts=hosts, advice=advice)


def host_lost(layout: Layout | None) -> Cause:
    """The verdict of a node that can no longer reach the coordinator."""
    advice = (
        "A job cannot outlive the node that hosts its store, even with restarts or MIN:MAX nodes. "
        "Start it again on all nodes. If that node is well, it was this one that was cut off."
    )
    how = "hosts the store, and was lost"
    hosts = (
        [i for i, node in enumerate(layout.nodes) if node.id == layout.host_id] if layout else []
    )
    if layout and hosts:
        return node_lost(layout, hosts, how, advice)
    return Cause("node_lost", (), "the node that hosts the store was lost", advice=advice)


@dataclass(eq=False)
class Member:
    channel: Channel
    node: Node
    hello: Message
    is_host: bool
    scribe: bool = False
    unheard: float = 0
    lost: str | None = None
    """How it was lost."""
    leaving: bool = False
    pulse: Message = field(default_factory=dict)
    failed: bool = False
    finished: bool = False
    answer: tuple[int, list[RankEvidence]] = (0, [])
    ended: list[RankEvidence] | None = None

    @property
    def node_rank(self) -> int | None:
        rank = self.hello.get("node_rank")
        return rank if isinstance(rank, int) else None


class Members:
    def __init__(
        self,
        job: Job,
        secret: str,
        on_message: Callable[[Member, Message], None],
        emit: Callable[..., None],
    ) -> None:
        self.job, self.secret, self.on_message, self.emit = job, secret, on_message, emit
        self.present: list[Member] = []
        self.changed = asyncio.Event()
        self.tasks: set[asyncio.Task[None]] = set()
        self.host_arrived = asyncio.Event()

    def admit(self, sock: socket.socket, opening: bytes = b"") -> None:
        task = asyncio.ensure_future(self._serve(sock, opening))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _serve(self, sock: socket.socket, opening: bytes) -> None:
        channel, is_host = await Channel.over(sock, opening), sock.family == socket.AF_UNIX
        try:
            hello, proof = await asyncio.wait_for(channel.challenge(self.secret), 60)
            if not is_host:
                await self.host_arrived.wait()
            member = Member(channel, records.load(Node, hello["node"]), hello, is_host)
            self._check(member)
        except Refused as refusal:
            channel.send("refused", message=str(refusal))
            who = channel.address("peername")
            self.emit("refused", message=f"a node at {who} was refused, and told: {refusal}")
            return await channel.close()
        except (EOFError, asyncio.TimeoutError, KeyError, TypeError, AttributeError):
            return channel.abort()
        channel.send("welcome", proof=proof)
        self.present.append(member)
        self.host_arrived.set()
        self._appoint_scribes()
        self.emit("node_joined", host=member.node.host, node_rank=member.node_rank)
        if hello.get("program") != self.present[0].hello["program"]:
            whose = f"{member.node.host} and {self.present[0].node.host}"
            self.emit("notice", message=f"{whose} disagree on job.command or job.args; going on")
        self.changed.set()
        with swallow(KeyError, TypeError, ValueError):  # a malformed message ends it
            while message := await channel.receive():
                member.unheard = 0
                self.on_message(member, message)
                self.changed.set()
        self.lose(member, "was lost: its agent's connection closed")

    def _check(self, member: Member) -> None:
        ours, theirs = agreed_settings(self.job), member.hello["settings"]
        for key, value in ours.items():
            if theirs.get(key) != value:
                raise Refused(
                    f"the nodes' configs disagree: {key} is {theirs.get(key)} on "
                    f"{member.node.host} and {value} on {self.present[0].node.host}, which hosts "
                    "the store. Make them the same."
                )
        topology, rank = self.job.config.topology, member.node_rank
        for other in self.present:
            if rank is not None and other.node_rank == rank:
                raise Refused(
                    f"{member.node.host} claims node rank {rank}, which {other.node.host} already "
                    "has. Give each node its own topology.node_rank."
                )
        if len(self.present) >= topology.max_nodes == topology.min_nodes:
            raise Refused(f"the job already has its {topology.nodes} nodes. Raise topology.nodes.")

    def _appoint_scribes(self) -> None:
        """One member writes the job-wide files of each run directory."""
        written = {member.hello.get("directory") for member in self.present if member.scribe}
        for member in self.present:
            if member.hello.get("directory") not in written:
                written.add(member.hello.get("directory"))
                member.scribe = True
                member.channel.send("scribe")

    def lose(self, member: Member, how: str) -> None:
        if member in self.present:
            self.present.remove(member)
            member.lost = how
            member.channel.abort()
            self._appoint_scribes()
            self.emit("node_left", host=member.node.host, how=how)
            self.changed.set()

    def age(self, seconds: float) -> None:
        limit = self.job.config.timeouts.heartbeat
        for member in list(self.present):
            member.unheard += seconds
            if member.unheard > limit - seconds and not member.is_host:
                self.lose(member, f"was lost: silent for timeouts.heartbeat ({limit:g} s)")

    def line_up(self) -> list[Member]:
        """By node rank: those given are kept, and the rest go by arrival, the host first."""
        chosen = self.present[: self.job.config.topology.max_nodes]
        taken = {member.node_rank for member in chosen}
        free = (rank for rank in range(2 * len(chosen)) if rank not in taken)
        places = {m: next(free) if m.node_rank is None else m.node_rank for m in chosen}
        return sorted(chosen, key=places.__getitem__)

    def addressed(self, members: list[Member]) -> tuple[Node, ...]:
        """Each node's address is the one on its route to the store, whatever its name says."""
        ours = [m.channel.address("sockname") for m in members if not m.is_host]
        own = next((a for a in ours if not is_loopback(a)), ours[0] if ours else "127.0.0.1")
        nodes = []
        for member in members:
            seen = member.channel.address("peername")
            address = member.hello.get("address") or (
                seen if seen and not is_loopback(seen) else own
            )
            interface = member.hello["interfaces"].get(
                address, "lo" if is_loopback(address) else ""
            )
            nodes.append(dataclasses.replace(member.node, address=address, interface=interface))
        return tuple(nodes)

    def roll_call(self) -> str:
        topology = self.job.config.topology
        here = ", ".join(
            member.node.host + ("" if member.node_rank is None else f" (node {member.node_rank})")
            for member in self.present[:16]
        )
        given = {member.node_rank for member in self.present}
        absent = f"{topology.min_nodes - len(self.present)} more"
        if None not in given:
            absent = named(set(range(topology.min_nodes)) - given, "node")
        return (
            f"{len(self.present)} of {topology.min_nodes} have arrived: {here}; missing: {absent}"
        )

    async def close(self) -> None:
        """Agents hang up once they have the report. Closing first could reset it away."""
        self.emit = lambda *args, **fields: None  # their leaving is no news
        others = [member for member in self.present if not member.is_host]
        for _ in range(500):
            if all(member.lost for member in others):
                break
            await asyncio.sleep(0.01)
        for task in list(self.tasks):
            task.cancel()
