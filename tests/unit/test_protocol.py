"""Whatever bytes come, the decoder gives a message or says that they are none."""

import contextlib
import json
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.client.copies import Copies
from launcher.model import events
from launcher.model import protocol as p
from launcher.model.evidence import Cause
from launcher.model.job import Placement
from launcher.model.live import Profile, RankView
from launcher.model.records import Garbled
from launcher.model.report import make_report
from launcher.model.shipment import NewFile
from launcher.runs.directory import RunDir
from launcher.runs.start import Start
from launcher.transport.command import Lines

CAUSE = Cause("hang", (1,), "rank 1 is stuck")
STARTED = events.AttemptStarted(attempt=0, nodes=(events.Participant("a", "node1", 2),), time=1.5)
HELD = {"attempt_0/0/stdout.log": p.Held(3, 7)}
FROM_NODE = [
    p.Answer("a", "", 1, CAUSE, (RankView(0, "h", "running"),), (Profile(0, "h", {"f": 1}),)),
    p.Vacant(), p.Preparing(), p.Alive(1.0), p.Silent(2.0), p.Said("é\n"), p.Moved("/x"),
    p.Over(make_report(CAUSE, 1, "x"), True, "why", HELD), p.NeedsAgent(), p.Listening(4, "1"),
    p.Events((STARTED, events.Stall(cause=CAUSE), events.Resumed(time=2.0)), 9),
    p.Ready(("::1",), 1), p.Unfit("no"), p.Holding("t", HELD), p.Chunk("n", 1, b"\0\xff\n", True),
    p.Discarded("kept"), p.Lacks((0, 9), (4, 1)),
]  # fmt: skip
TO_NODE = [
    p.Cancel(signal=2), p.Kill(), p.PassOn(signal=10), p.Signalled(signal=15), p.Dump(),
    p.Look(seconds=1.0, ranks=(1,)), p.Attach("/x", 1, True), p.Code(b"\x00"),
    p.Order({"a": 1}, {"run.json": b"{}"}), p.Go(Placement(node_rank=1)), p.Follow(3, HELD),
    p.Collected(), p.Discard(), p.Offer(b"\x1f"), p.OpenFiles("/x"), p.EndAttempt(attempt=1),
    p.Rerun(after=1, files=(NewFile("a", b"\xff", 0o644),)), p.Typed(rank=1, text=b"c\n"),
]  # fmt: skip
EXAMPLES = [(p.FROM_NODE, each) for each in FROM_NODE] + [(p.TO_NODE, each) for each in TO_NODE]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_every_kind_of_message_comes_back_as_it_went():
    assert {*map(type, FROM_NODE)} == {*typing.get_args(p.FromNode)}
    assert {*map(type, TO_NODE)} == {*typing.get_args(p.ToNode)}
    for codec, message in EXAMPLES:
        line = codec.encode(message)
        assert line.count(b"\n") == 1 and codec.decode(line) == message


def decodes_or_refuses(codec, line):
    with contextlib.suppress(Garbled):
        message = codec.decode(line)
        assert type(message) in codec.kinds.values()
        codec.encode(message)


def places_in(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@settings(max_examples=1500)
@given(st.sampled_from(EXAMPLES), st.data())
def test_a_message_with_any_value_in_any_field(example, data):
    codec, message = example
    fields = json.loads(codec.encode(message))
    places = list(places_in(fields))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.booleans()):
        holder[key] = data.draw(JSON)
    else:
        del holder[key]
    decodes_or_refuses(codec, json.dumps(fields).encode())


@settings(max_examples=1000)
@given(st.sampled_from(EXAMPLES), st.integers(0, 400), st.integers(0, 20), st.binary(max_size=8))
def test_a_message_with_damaged_bytes(example, at, length, junk):
    codec, message = example
    line = codec.encode(message)
    at %= len(line)
    decodes_or_refuses(codec, line[:at] + junk + line[at + length :])


@pytest.mark.parametrize(
    "line",
    [
        b"[" * 100_000,
        b'{"type":"dump","id":"../../x"}',
        b'{"type":"passon","signal":999}',
        b'{"type":"code","data":"eJw="}',
        b'{"type":["dump"]}',
        b'{"type":"look","seconds":NaN}',
    ],
    ids=["deep", "a path as id", "no signal", "cut short", "a list as type", "not a number"],
)
def test_what_is_no_request(line):
    with pytest.raises(Garbled):
        p.TO_NODE.decode(line)


@given(st.lists(st.binary(max_size=20), max_size=10))
def test_lines_do_not_depend_on_how_the_stream_is_cut(pieces):
    lines = Lines()
    found = [line for piece in pieces for line in lines.feed(piece)]
    assert found == b"".join(pieces).split(b"\n")[:-1]


@pytest.mark.parametrize(
    "name", ["../x", "/tmp/x", "report.json", ".launch-run/run.json", "attempt_0/0/../../../x"]
)
def test_a_node_cannot_have_a_client_write_outside_an_attempt(tmp_path, name):
    Copies(Start(RunDir(tmp_path / "run"), 0)).write_chunk(p.Chunk(name, 0, b"x", True), None)
    assert not list(tmp_path.rglob("*"))
