"""The log of a rank that has a terminal, compared with a terminal emulator's screen."""

import pyte
from hypothesis import given
from hypothesis import strategies as st

from launcher.runs.transcript import HOLD, Transcript, plain

PIECES = st.sampled_from(
    ["a", "bc", "é█", " ", "\n", "\r", "\b", "\x1b[A", "\x1b[2A", "\x1b[K", "\x1b[2K", "\x1b[1;32m", "\x1b[0m", "\x1b[3C", "\x1b]0;title\a"]
)  # fmt: skip


def transcribe(data, size, clock=lambda: 0):
    transcript, text = Transcript(clock), ""
    for start in range(0, len(data), size):
        transcript.feed(data[start : start + size])
        text += transcript.settle()
    return plain(text + transcript.finish())


def rows(lines):
    return "\n".join(line.rstrip() for line in lines).rstrip("\n")


@given(st.lists(PIECES, max_size=30))
def test_a_redraw_leaves_what_a_terminal_would_show(pieces):
    text = "\r" + "".join(pieces)
    screen = pyte.Screen(200, 40)
    pyte.Stream(screen).feed(text.replace("\n", "\r\n"))
    assert rows(transcribe(text.encode(), 999).decode().split("\n")) == rows(screen.display)


@given(st.lists(PIECES.filter(lambda piece: piece[-1] != "A")), st.integers(1, 9))
def test_it_does_not_matter_where_reads_split_the_stream(pieces, size):
    data = "".join(pieces).encode()
    assert transcribe(data, size) == transcribe(data, 99999)


@given(st.binary(), st.integers(1, 9))
def test_bytes_that_move_no_cursor_are_kept_as_they_are(data, size):
    transcribe(data, size)  # and the others raise nothing
    data = data.translate(None, b"\x1b\r\b\a")
    assert transcribe(data, size) == data


def test_a_line_that_was_redrawn_is_written_once_it_has_rested():
    now = [0.0]
    transcript = Transcript(lambda: now[0])
    transcript.feed(b"plain\n\r10%\r99%\n")
    assert transcript.settle() == "plain\n" and transcript.is_holding
    now[0] += HOLD
    assert transcript.settle() == "99%\n" and not transcript.is_holding


def test_an_outer_bar_stays_live_however_slow_the_inner_ones_steps_are():
    now = [0.0]
    transcript = Transcript(lambda: now[0])
    transcript.feed(b"\repoch 2/5\n\rstep 10/20\x1b[A")
    now[0] += 10 * HOLD
    for write in (b"\n", b"\rstep 11/20", b"\x1b[A"):  # as tqdm makes them
        transcript.feed(write)
        assert transcript.settle() == ""
    assert transcript.live() == ["epoch 2/5", "step 11/20"]
