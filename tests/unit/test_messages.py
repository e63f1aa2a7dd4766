"""The encoding of what nodes say to each other, and what becomes of a peer that talks nonsense."""

import asyncio
import contextlib
import json
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.diagnosis.verdict import diagnose
from launcher.model import messages as m
from launcher.model.evidence import Error, Frame, Operation, RankEvidence
from launcher.model.ledger import Address
from launcher.model.packed import PackedEvidence, PackedLayout
from launcher.model.plan import Device, Layout, Node
from launcher.model.records import Codec, Garbled
from launcher.node.peers import meeting
from launcher.node.peers.channel import MESSAGE_LIMIT

CODEC = Codec(m.Message)
KINDS = typing.get_args(m.Message)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def evidence(count):
    """Rank 1 is a step behind the others."""
    stack = Frame("train.py", 7), Frame("torch.py", 9, user=False)

    def history(last, state):
        done = [Operation("all_reduce", "0", f"0-{count - 1}", seq) for seq in range(1, last)]
        return (*done, Operation("all_reduce", "0", f"0-{count - 1}", last, state))

    return [
        RankEvidence(
            rank, stack=stack, operations=history(*((8, "done") if rank == 1 else (9, "pending")))
        )
        for rank in range(count)
    ]


NODE = Node("a", "h", "cuda", 2, (Device("GPU-1", "H100", (0, 1)), Device("GPU-2", "H100", (2, 3))))
LAYOUT = Layout("run", 0, (NODE, Node("b", "i", "cpu", 1)), "h", 1)
SAMPLES = [
    m.Hello(NODE, {"store": "tcp"}, node_rank=1),
    m.Start(PackedLayout.of(LAYOUT), 1.5),
    m.Evidence(0, 1, PackedEvidence.of([*evidence(3), RankEvidence(3, error=Error("E", "\udcff", (Frame("f", 1),)))])),
    m.Stop(0, 30, request=m.StopRequest("cancelled", "by you", 130, "INT")),
    m.Referral("a", Address("::1", 1)),
    m.Pulse(),
]  # fmt: skip


@pytest.mark.parametrize("message", SAMPLES, ids=lambda message: type(message).__name__)
def test_a_message_arrives_as_it_was_sent(message):
    assert CODEC.decode(CODEC.encode(message)) == message


def test_packing_loses_nothing_and_brevity_keeps_the_verdict():
    ranks = evidence(8)
    assert PackedLayout.of(LAYOUT).unpack() == LAYOUT and PackedEvidence.of(ranks).unpack() == ranks
    brief = PackedEvidence.of(ranks, in_full=False)
    assert (len(brief.stacks), len(brief.operations)) == (2, 2)
    assert diagnose(brief.unpack()) == diagnose(ranks) and diagnose(ranks).ranks == (1,)


@given(st.binary())
def test_bytes_are_a_message_or_garbled(data):
    with contextlib.suppress(Garbled):
        assert isinstance(CODEC.decode(data), KINDS)


@settings(max_examples=600)
@given(st.sampled_from(SAMPLES), JSON, st.randoms())
def test_so_is_a_message_with_any_one_value_replaced(message, value, dice):
    fields = holder = json.loads(CODEC.encode(message))
    while True:
        key = dice.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or not holder[key] or dice.random() < 0.2:
            break
        holder = holder[key]
    holder[key] = value
    with contextlib.suppress(Garbled):
        decoded = CODEC.decode(json.dumps(fields).encode())
        if isinstance(decoded, m.Evidence):
            decoded.ranks.unpack()
        if isinstance(decoded, m.Start):
            decoded.layout.unpack()


def test_nonsense_closes_that_connection_and_no_other(node):
    runs = [node(2), node(2)]
    runs[1].until("size 2")

    async def is_hung_up_on(line):
        channel = await meeting.reach(Address("127.0.0.1", node.port), "", 60)
        channel.write(line)
        answer = await channel.receive(CODEC)
        channel.abort()
        return answer is None

    for line in (
        b"\xff\n",
        b"[" * 100_000 + b"\n",
        b'{"type": "hello", "node": 1}\n',
        b'{"type": "tick", "clock": NaN, "now": 1}\n',
        CODEC.encode(m.StopRequest("cancelled", "by a node that has not joined", 1)),
        b'{"type": "notice", "message": "' + b"x" * MESSAGE_LIMIT + b'"}\n',
    ):
        assert asyncio.run(is_hung_up_on(line))
    Path("go").touch()
    assert [run.wait(0).report["attempts"] for run in runs] == [1, 1]
