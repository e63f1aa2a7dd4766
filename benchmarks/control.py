"""The coordinator's cost in a large job, and many real agents beside torchrun's."""

import dataclasses
import gc
import os
import subprocess
import time
from pathlib import Path

from measure import BIN, LAUNCH, Row, faster, free_port, in_turns

from launcher.control import effects as e
from launcher.control.node import NodeState
from launcher.control.rules import Rules
from launcher.model import messages as m
from launcher.model.evidence import Error, Frame, Operation, RankEvidence
from launcher.model.ledger import Address
from launcher.model.packed import PackedEvidence
from launcher.model.plan import Device, Node
from launcher.model.records import Codec
from launcher.model.schema import Config, Restart, Topology

CODEC: Codec[m.Message] = Codec(m.Message)
STACK = tuple(
    Frame(f"/opt/venv/site-packages/torch/module{n}.py", n, "forward", n < 3, "return f(x)")
    for n in range(30)
)
CULPRIT = 13
FAILS_ONCE = """#!/bin/sh
[ -e "$1/$PPID" ] && exit 0
mkdir -p "$1" && touch "$1/$PPID"
[ "$RANK" = 0 ] || exec sleep 600
until [ "$(ls "$1" | wc -l)" = 32 ]; do sleep 0.05; done
exit 1
"""


class Cluster:
    """A real coordinator. The other nodes are only their answers, as encoded lines. The clock runs
    while the coordinator decodes, decides, encodes, and copies each line for each node."""

    def __init__(self, size: int) -> None:
        self.size, self.now, self.cpu = size, 0.0, 0.0
        self.rules = Rules(Config(Topology(str(size), 8), restart=Restart(1)), "run")
        self.state = NodeState(self.rules, self.hello(0), self.moment(), founder=True)
        self.inbox: list[tuple[int, bytes | m.FromRanks]] = []
        self.events: list[dict] = []
        self.step(e.TimePassed())

    def moment(self) -> e.Moment:
        return e.Moment(self.now, self.now, self.now)

    def hello(self, index: int) -> m.Hello:
        """Eight GPUs, each with its own id and 112 CPUs near it."""
        cpus = tuple(range(112)), tuple(range(112, 224))
        devices = tuple(Device(f"GPU-{index:028x}{n:08x}", "H100", cpus[n // 4]) for n in range(8))
        node = Node(f"{index:016x}", f"node{index}", "cuda", 8, devices, ports={"torch": (40000,)})
        settings = self.rules.shared_settings
        return m.Hello(node, settings, port=29500, directory=node.id, at_endpoint=index == 0)

    def evidence(self, index: int, in_full: bool) -> PackedEvidence:
        """Each rank has 30 frames, and 32 operations in each of three groups."""
        last, ranks = 8 * self.size - 1, []
        for rank in range(8 * index, 8 * index + 8):
            groups = {
                "0": f"0-{last}",
                f"tp{index}": f"{8 * index}-{8 * index + 7}",
                f"dp{rank % 8}": f"{rank % 8}-{last}:8",
            }
            operations = [
                Operation("all_reduce", name, members, seq, size="4096 x float32")
                for seq in range(1, 33)
                for name, members in groups.items()
            ]
            found = RankEvidence(rank, f"node{index}", 1000 + rank, stack=STACK, joined=True)
            if rank == CULPRIT:
                found = dataclasses.replace(found, error=Error("ValueError", "no", STACK))
            else:
                operations.append(Operation("all_reduce", "0", groups["0"], 33, "pending"))
            ranks.append(dataclasses.replace(found, operations=tuple(operations)))
        return PackedEvidence.of(ranks, in_full)

    def step(self, happened: e.Input | tuple[int, bytes]) -> None:
        began, heard = time.process_time(), []
        if isinstance(happened, tuple):
            happened = e.Received(-happened[0], CODEC.decode(happened[1]))
        for effect in self.state.step(self.moment(), happened):
            if isinstance(effect, e.Send):
                line = CODEC.encode(effect.message)
                for connection in effect.connections:
                    bytearray(line)  # as the kernel does, into each socket's buffer
                    heard.append((-connection, effect.message))
            elif isinstance(effect, e.Order):
                heard.append((0, effect.message))
            elif isinstance(effect, e.TellPlugins):
                self.events.append(effect.event.to_json())
        self.cpu += time.process_time() - began
        for index, message in heard:
            if answer := self.answer(index, message):
                self.tell(index, answer)

    def answer(self, index: int, message: m.Message) -> m.Message | None:
        match message:
            case m.Tick() if index:
                return m.Pulse()
            case m.Propose():
                return m.Accepted(message.number)
            case m.Collect():
                return m.Evidence(0, message.question, self.evidence(index, message.in_full))
            case m.Stop():
                return m.RanksEnded(0, self.evidence(index, message.in_full))
        return None

    def tell(self, index: int, message) -> None:
        self.inbox.append((index, CODEC.encode(message) if index else message))

    def until(self, event: str) -> float:
        """The coordinator's CPU time until it has told of that."""
        self.cpu = 0
        while not (self.events and self.events[-1]["event"] == event):
            inbox, self.inbox = self.inbox, []
            for index, message in inbox:
                self.step((index, message) if index else message)
            if not inbox:
                self.now += 0.05
                self.step(e.TimePassed())
        return self.cpu

    def join(self, index: int) -> None:
        self.step(e.Opened(-index, "10.0.0.0", Address(f"10.1.{index // 256}.{index % 256}", 1)))
        self.tell(index, self.hello(index))


def _coordinate(size: int) -> tuple[float, float]:
    gc.collect()
    cluster = Cluster(size)
    for index in range(1, size - 1):
        cluster.join(index)
    cluster.until("waiting")
    cluster.join(size - 1)
    to_start = cluster.until("attempt_started")
    cluster.tell(CULPRIT // 8, m.RankFailed(0))
    to_verdict = cluster.until("attempt_ended")
    assert cluster.events[-1]["cause"]["ranks"] == [CULPRIT]
    return to_start, to_verdict


def coordinator() -> list[Row]:
    gc.set_threshold(50_000)  # as in the agent
    names = "from the last join to `start`", "from a failure to the verdict"
    return [
        Row(
            f"Coordinator's CPU, 2,000 nodes of 8 ranks: {name}",
            f"{large:.2f} s",
            f"200 nodes {small:.3f} s",
            f"{large / small:.1f}x the time",
        )
        for name, small, large in zip(names, _coordinate(200), _coordinate(2000), strict=True)
    ]


def agents() -> list[Row]:
    """The ranks are a shell script, so that only the launchers are measured."""
    Path("once.sh").write_text(FAILS_ONCE)
    os.chmod("once.sh", 0o755)

    def meet_and_restart(*launcher: object) -> float:
        port, began = free_port(), time.perf_counter()
        flags = (
            "--nnodes=32 --max-restarts=3 --rdzv-backend=c10d --local-addr=127.0.0.1 --no-python"
        )
        words = [*map(str, launcher), *flags.split(), f"--rdzv-endpoint=127.0.0.1:{port}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        nodes = [subprocess.Popen([*words, "./once.sh", f"ran{port}"], **quiet) for _ in range(32)]
        assert [node.wait(400) for node in nodes] == [0] * 32
        return time.perf_counter() - began

    (times,) = in_turns(
        lambda: meet_and_restart(*LAUNCH), lambda: meet_and_restart(BIN / "torchrun"), rounds=1
    )
    return [faster("32 agents start, meet, restart once and end", "torchrun", *times)]
