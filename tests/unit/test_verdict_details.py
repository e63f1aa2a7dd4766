"""Verdicts on long errors, library calls, world sizes, exits, half-written files and shapes."""

import dataclasses
import json
import os
import pickle
import types
from pathlib import Path

import pytest

from launcher.control import causes
from launcher.diagnosis import classics, describe, exits, messages, render, world
from launcher.diagnosis.verdict import diagnose
from launcher.model.evidence import (
    Error,
    File,
    Frame,
    Location,
    Operation,
    RankEvidence,
    Thread,
    Writing,
)
from launcher.model.messages import StopRequest
from launcher.plugins.jax import shapes
from launcher.plugins.torch import watchdog
from launcher.present import pictures
from launcher.worker import files


def library(file, line, function):
    return Frame(f"/env/lib/python3.12/site-packages/{file}", line, function, user=False)


# Long errors.


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("\x1b[1mbold\x1b[0m", "bold"),
        ("CUDA error: an assert\nFor debugging, pass a flag.", "CUDA error: an assert"),
        ("Cannot load Net:\n\tMissing key: a\n\tMissing key: b", "Cannot load Net: Missing key: a"),
        ("It failed.\nTraceback:\n  File x\nKeyError: 'a'\n\nSet a flag.", "It failed. ... KeyError: 'a'"),
        ("\n=======\nno data\n=======", "no data"),
        ("", ""),
    ],
)  # fmt: skip
def test_a_message_is_cut_down_to_the_lines_that_say_why(message, expected):
    assert messages.gist(message) == expected


def test_an_abort_has_nccls_last_error_if_there_is_one():
    start = "watchdog thread terminated with exception: NCCL error: internal\nLast error:\n"
    assert watchdog.read_abort(f"{start}No socket\n").message.endswith("internal ... No socket")
    assert watchdog.read_abort(f"{start}\nException raised from f").message.endswith("internal")


# One call of a library.

FIT = Frame("train.py", 9, "<module>"), library("trainer/core.py", 10, "fit")
SAVING = *FIT, library("trainer/core.py", 30, "loop"), library("trainer/io.py", 5, "save")
STEPPING = *FIT, library("trainer/core.py", 20, "loop"), library("torch/a.py", 7, "backward")


def test_a_hang_inside_a_library_shows_where_the_ranks_part():
    waits = (Operation("all_reduce", "0", "0-2", 1, "pending"),)
    ranks = [RankEvidence(n, stack=STEPPING, operations=waits) for n in (1, 2)]
    cause = diagnose([RankEvidence(0, stack=SAVING), *ranks])
    assert [(group.ranks, group.text.partition(", then ")[2]) for group in cause.places] == [
        ((0,), "trainer/core.py:30, in loop > save (trainer/io.py:5)"),
        ((1, 2), "trainer/core.py:20, in loop > backward"),
    ]


@pytest.mark.parametrize("other", [SAVING, (Frame("train.py", 12, "<module>"), *STEPPING[1:])])
def test_library_frames_are_left_out_unless_ranks_part_in_them(other):
    places = describe.places([RankEvidence(0, stack=SAVING), RankEvidence(1, stack=other)])
    assert not any("trainer/" in group.text for group in places)


# World sizes.


def joining(rank, size, state="pending", **fields):
    call = Operation("init_process_group", "init", f"0-{size - 1}", 1, state, site="train.py:4")
    return RankEvidence(rank, calls=(call,), **{"world_size": 3, "joined_as": rank} | fields)


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        ([joining(n, 4) for n in range(3)], (0, 1, 2)),
        ([joining(0, 3), joining(1, 4), joining(2, 3)], (1,)),
        ([joining(0, 3), joining(1, 2), joining(2, 3)], (1,)),
        ([joining(0, 2, "done"), joining(1, 2, "done"), joining(2, 2)], (2,)),
        ([joining(0, 1, "done", exit_code=0), joining(1, 3), joining(2, 3)], (0,)),
    ],
)
def test_a_wrong_world_size_is_named_with_its_line(ranks, blamed):
    cause = diagnose(ranks)
    assert (cause.kind, cause.ranks, cause.location.line) == ("mismatch", blamed, 4)
    assert "world size" in cause.summary and "the job has 3 ranks" in cause.summary


def test_a_smaller_group_that_waits_for_a_member_is_a_plain_hang():
    cause = diagnose([joining(0, 2), *(RankEvidence(n, world_size=3) for n in (1, 2))])
    assert (cause.kind, cause.ranks) == ("hang", (1,))


def test_an_error_in_joining_is_not_put_down_to_the_size():
    error = Error("ValueError", "no such backend")
    assert diagnose(joining(n, 4, "failed", error=error) for n in range(3)).kind == "exception"


@pytest.mark.parametrize(
    "company", [{"gang": "trainer"}, {"threads": (Thread("child", FIT, pid=7),)}]
)
def test_a_group_that_may_have_other_members_is_told_of_but_not_accused(company):
    ranks = [joining(n, 4, **company) for n in range(3)]
    assert diagnose(ranks) is None
    assert world.waiting_for_outsiders(ranks).ranks == (0, 1, 2)


def test_a_receive_from_a_rank_that_does_not_exist_blames_the_receiver():
    call = Operation("recv", "0", "0-1", 0, "pending", peer=2)
    cause = diagnose([RankEvidence(0, world_size=2), RankEvidence(1, world_size=2, calls=(call,))])
    assert (cause.kind, cause.ranks) == ("mismatch", (1,))


# Exits.


def exiting(rank):
    wait = Frame("/lib/python3.12/threading.py", 1, "wait", user=False)
    threads = (
        Thread("prefetch", (Frame("train.py", 5, "prefetch"), wait)),
        Thread("monitor", (Frame("train.py", 8, "monitor"),), is_daemon=True),
    )
    stack = (dataclasses.replace(wait, function="_shutdown"),)
    return RankEvidence(rank, stack=stack, threads=threads, is_exiting=True, exit_wait=9)


def test_the_thread_that_holds_up_an_exit_is_never_a_daemon():
    cause, seconds = exits.held_by_threads([exiting(0), exiting(1)])
    assert (cause.ranks, cause.location.line, seconds) == ((0, 1), 5, 9)


def test_more_time_is_advised_only_if_some_rank_was_still_at_work():
    limit = StopRequest("timeout", "time is up", 124)
    assert "daemon" in causes.requested(limit, [exiting(0), exiting(1)]).advice
    assert "more time" in causes.requested(limit, [exiting(0), RankEvidence(1)]).advice


# Half-written files.

CACHE = File("/data/cache", 7)


@pytest.mark.parametrize(
    ("file", "seen_at", "is_shown"),
    [(CACHE, 101, True), (CACHE, 50, False), (File("/data/cache", 8), 101, False)],
    ids=["open now", "open long before", "on another disk"],
)
def test_a_writer_is_shown_only_on_proof(file, seen_at, is_shown):
    writer = RankEvidence(0, writing=(Writing(file, seen_at, (Location("train.py", 3, "save"),)),))
    reader = RankEvidence(1, error=Error("EOFError", "", time=100, files=(CACHE,)))
    cause = diagnose([writer, reader])
    assert cause.ranks == (1,)
    assert ("train.py:3" in "".join(render.explain(cause, ""))) == is_shown


def through_a_closed_file(folder):
    with open(os.path.join(folder, "cache"), "rb") as file:
        pickle.load(file)


def through_text_read_earlier(folder):
    text = (Path(folder) / "cache").read_text()
    json.loads(text)


def through_an_attribute(folder):
    options = types.SimpleNamespace(paths={"index": os.path.join(folder, "cache")})
    pickle.loads(
        Path(options.paths["index"]).read_bytes(),
    )


def with_an_unrelated_error(folder):
    path = os.path.join(folder, "cache")
    assert path
    raise KeyError("labels")


@pytest.mark.parametrize(
    "read",
    [through_a_closed_file, through_text_read_earlier, through_an_attribute, with_an_unrelated_error],
)  # fmt: skip
def test_the_files_behind_an_error_are_those_that_its_line_used(read, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises((EOFError, ValueError, KeyError)) as caught:
        read(str(tmp_path))
    found = [Path(each["path"]).name for each in files.behind(caught.value)]
    assert found == ([] if read is with_an_unrelated_error else ["cache"])


def test_only_descriptors_for_writing_count(tmp_path):
    with open("written", "w"), open(__file__):
        found = dict(files.open_for_writing(os.getpid()))
    assert found[os.path.realpath("written")] == os.stat("written").st_ino
    assert os.path.realpath(__file__) not in found


# Shapes in JAX.


def dispatched(rank, members, length, exchanged):
    def program(seq, length, exchanged):
        inputs = f"float32[6,{length}]", "float32[3]"
        return Operation("jit(step)", "", members, seq, size=f"f32[{exchanged}]", inputs=inputs)

    error = Error("SIGABRT", "", blame="peer" if rank else "mismatch")
    calls = program(1, 16, 16), program(2, length, exchanged)
    return RankEvidence(rank, exit_code=-6, error=error, calls=calls)


@pytest.mark.parametrize("lengths", [(16, 24, 16), (16, 24)])
def test_the_process_with_other_shapes_is_named(lengths):
    members = f"0-{len(lengths) - 1}"
    cause = diagnose(dispatched(n, members, each, each) for n, each in enumerate(lengths))
    assert (cause.kind, cause.ranks) == ("mismatch", (1,))
    assert cause.summary.startswith("rank 1 called jit(step)(float32[6,24]) #2")


def test_other_shapes_are_no_mismatch_while_the_collectives_agree():
    ranks = [dispatched(n, "0-2", length, 16) for n, length in enumerate((16, 24, 16))]
    ranks[0] = dataclasses.replace(ranks[0], error=Error("KeyError", "labels"), exit_code=1)
    assert diagnose(ranks).kind == "exception"


def test_a_programs_collectives_are_read_from_its_text():
    text = "%a = f32[2,9]{1,0} add(%x, %y)\n  ROOT %r = (f32[16]{0}, s32[]) all-reduce(%a, %b)\n"
    assert shapes.exchanged(shapes.collectives([text])) == "f32[16], s32[]"


# A rank without a dump.


def aborted_beside(recorded, called):
    """Rank 0 has died in its second call from Python."""
    calls = [Operation("all_reduce", "0", "0-1", n, site="train.py:8") for n in (1, 2)]
    last = dataclasses.replace(calls[1], state="pending", size="1 x float32")
    error = Error("SIGABRT", "", blame="mismatch")
    operations = tuple(Operation("all_reduce", "0", "0-1", n + 1) for n in range(recorded))
    return [
        RankEvidence(0, exit_code=-6, error=error, calls=(calls[0], last)),
        RankEvidence(1, operations=operations, calls=tuple(calls[:called])),
    ]


def states_of_rank_0(ranks):
    (picture,) = pictures.draw(ranks)
    return [state for state, _ in picture["rows"][0]["cells"]]


def test_calls_that_are_counted_apart_have_no_number_and_are_drawn_as_unknown():
    ranks = aborted_beside(recorded=10, called=1)
    summary = diagnose(ranks).summary
    assert "#2" not in summary and "#10" in summary
    assert states_of_rank_0(ranks) == ["unknown"] * 10


def test_calls_keep_their_numbers_where_python_has_made_every_collective():
    ranks = aborted_beside(recorded=2, called=2)
    assert diagnose(ranks).summary.count("#2") == 2
    assert states_of_rank_0(ranks) == ["done", "pending"]


def test_a_call_inside_one_ranks_forward_pass_is_not_taken_for_uneven_data():
    inside = (library("torch/nn/parallel/distributed.py", 1, "_run_ddp_forward"),)
    calls = {
        0: Operation("barrier", "0", "0-1", 9, "pending", site="library.py:3"),
        1: Operation("all_reduce", "0", "0-1", 9, "pending"),
    }
    ranks = [
        RankEvidence(0, forwards=3, backwards=3, stack=inside),
        RankEvidence(1, forwards=4, backwards=4),
    ]
    found = classics.recognise(ranks, calls)
    assert found.ranks == (0,) and "inside a forward pass" in found.advice


def test_ranks_that_could_not_be_started_for_one_reason_are_named_together():
    ranks = [RankEvidence(n, exit_code=1, start_error="No module named nope") for n in range(2)]
    assert diagnose(ranks).summary == "ranks 0-1 could not be started: No module named nope"
