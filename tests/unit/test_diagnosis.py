"""Evidence to verdict, without processes; dumps; and the report page."""

import json
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
from harness import wait_until
from hypothesis import given
from hypothesis import strategies as st

from launcher.diagnosis import pytext, render, threads
from launcher.diagnosis.verdict import diagnose, has_failed
from launcher.diagnosis.waits import at_rest
from launcher.errors import LaunchError
from launcher.model import records
from launcher.model.events import AttemptStarted, Finished, Participant
from launcher.model.evidence import Error, Frame, Operation, RankEvidence, Thread
from launcher.model.report import make_report
from launcher.plugins.slurm.hostlist import first_host
from launcher.plugins.torch import dumps
from launcher.runs.directory import RunDir
from launcher.runs.files import write_json
from launcher.runs.start import Start
from launcher.worker import calls, ranges

OPERATIONS = st.builds(
    Operation, st.sampled_from(["all_reduce", "barrier"]), st.sampled_from("01"), st.just("0-3"),
    st.integers(0, 2), st.sampled_from(["done", "pending", "failed"]), peer=st.none() | st.integers(0, 3),
)  # fmt: skip
ERROR = st.builds(
    Error, st.sampled_from("AB"), st.just("m"), time=st.sampled_from([1.0, 2.0]),
    blame=st.sampled_from(["own", "peer", "timeout", "mismatch"]),
)  # fmt: skip
ERRORS = st.none() | ERROR


def ranks(number):
    return st.builds(
        RankEvidence, st.just(number), exit_code=st.sampled_from([None, None, 0, 1, -9]), error=ERRORS,
        handling=st.lists(ERROR, max_size=2).map(tuple),
        last_failure=ERRORS, stopped=st.booleans(), left_at=st.sampled_from([None, 1.5]),
        operations=st.lists(OPERATIONS, max_size=2).map(tuple), calls=st.lists(OPERATIONS, max_size=2).map(tuple),
    )  # fmt: skip


@given(st.tuples(*map(ranks, range(4))), st.permutations(range(4)))
def test_order_does_not_matter_and_a_failure_always_has_a_verdict(evidence, order):
    cause = diagnose(evidence)
    assert diagnose(evidence[index] for index in order) == cause
    assert (cause and cause.ranks) or not any(map(has_failed, evidence))
    assert all(
        records.load(RankEvidence, json.loads(json.dumps(records.dump(r)))) == r for r in evidence
    )


@given(st.integers(0, 5), st.lists(st.floats(-1e6, 1e6), min_size=6, max_size=6))
def test_victims_are_never_blamed_whatever_the_clocks_say(culprit, times):
    evidence = [
        RankEvidence(
            n, exit_code=1, error=Error("E", "", time=t, blame="own" if n == culprit else "peer")
        )
        for n, t in enumerate(times)
    ]
    assert diagnose(evidence).ranks == (culprit,)


def test_a_mismatch_is_in_doubt_while_latecomers_could_tip_it():
    def after(*sizes):
        made = [(Operation("all_reduce", "0", "0-4", 1, "pending", size),) for size in sizes]
        cause = diagnose(RankEvidence(n, calls=calls) for n, calls in enumerate(made))
        return cause.ranks, cause.certain

    assert after("2", "8") == ((0, 1), False)
    assert after("2", "8", "8") == ((0,), False)
    assert after("2", "8", "8", "8") == ((0,), True)


@pytest.mark.parametrize(("reached", "expected"), [(1, True), (2, False)])
def test_a_rank_whose_call_is_about_to_return_is_not_at_rest(reached, expected):
    waiting = RankEvidence(0, calls=(Operation("barrier", "0", "0-1", 2, "pending"),))
    failed = RankEvidence(1, exit_code=1, calls=(Operation("barrier", "0", "0-1", reached),))
    assert at_rest([waiting, failed]) == expected


def test_ranks_that_are_still_unwinding_the_same_error_count():
    ours, other = Error("OSError", "no data"), Error("KeyError", "caught")
    unwinding = [RankEvidence(1, handling=(ours,)), RankEvidence(2, handling=(other,))]
    assert diagnose([RankEvidence(0, exit_code=1, error=ours), *unwinding]).ranks == (0, 1)


@given(st.sets(st.integers(0, 60)), st.booleans())
def test_ranges_round_trip(numbers, strides):
    assert ranges.expand(ranges.compress(numbers, strides)) == sorted(numbers)
    assert ranges.named({*range(64)} - {3}) == "ranks 0-2, 4-63"


PIECES = ['  File "a", line 1', ", in f", " in g", "\n", "Traceback (most recent call last):", "Fatal Python error", "Current thread 0x", "E: x", "[", "]", "1-2", ",", "n"]  # fmt: skip


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_text_parsers_take_anything(text):
    error = pytext.last_traceback(text)
    assert all(
        frame.line > 0
        for frame in (*pytext.dumped_stack(text, True), *(error.frames if error else ()))
    )
    try:
        assert "[" not in first_host(text)
    except LaunchError as refusal:
        assert "host list" in str(refusal)


def test_the_log_of_calls_keeps_one_that_never_returns_and_outlasts_its_table():
    log = calls.CallLog()
    file = log.share()
    kind = log.describe("gather", "1", "0-3", "", -1, ["a.py:1"])
    log.begin(kind, 7)
    for seq in range(1, 200):
        log.words[log.begin(kind, seq)] = calls.DONE
    assert [c["seq"] for c in calls.Reader(file).calls() if c["state"] == "pending"] == [7]
    for seq in range(1, 3000):
        kind = log.describe("all_reduce", "0", "0-3", f"{seq} x int8", -1, ["a.py:2", "b.py:3"])
        log.words[log.begin(kind, seq)] = calls.DONE
    done = [call for call in calls.Reader(file).calls() if call["state"] == "done"]
    os.close(file)
    assert [(c["seq"], c["size"]) for c in done] == [(n, f"{n} x int8") for n in range(2937, 3000)]


def test_host_lists():
    assert [first_host(text) for text in ("gpu[07-09,11],a", "a,b", "r[1-2]n[3,4].x")] == [
        "gpu07",
        "a",
        "r1n3.x",
    ]


def dump(last, pending, library="nccl", first=1, size=4, name="all_reduce"):
    group = "0" if library == "nccl" else "group_name_0"
    entries = [
        {
            "record_id": seq, "process_group": (group, "default_pg"), "collective_seq_id": seq, "p2p_seq_id": 0,
            "profiling_name": f"nccl:{name if seq == last else 'all_reduce'}" if library == "nccl" else "",
            "state": "scheduled" if pending and seq == last else "completed", "retired": not pending or seq < last,
            "input_sizes": [[size if seq == last else 4]], "input_dtypes": ["Float"], "time_created_ns": seq,
            "frames": [{"name": "step", "filename": "train.py", "line": 40 + size}],
        }
        for seq in range(first, last + 1)
    ]  # fmt: skip
    config = {group: {"name": group, "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}
    return {"version": "2.4", "pg_config": config, "pg_status": {}, "entries": entries}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


WAITING = dump(90, True, first=41)


@pytest.mark.parametrize(
    ("odd", "expected", "note"),
    [
        (pickle.dumps(dump(89, False, first=40)), ("hang", [2]), None),
        (json.dumps(dump(30, False)).encode(), ("hang", [2]), None),
        (pickle.dumps(dump(90, True, size=8)), ("mismatch", [2]), None),
        (pickle.dumps(dump(90, True, name="broadcast")), ("mismatch", [2]), None),
        (pickle.dumps(dump(89, False, library="hccl")), ("hang", [2]), None),
        (None, ("hang", [2]), "thin evidence"),
        (pickle.dumps(WAITING)[:500], ("hang", [2]), "trace_2 was skipped"),
        (json.dumps(WAITING).encode()[:900], ("hang", [2]), "cut short"),
        (pickle.dumps(Trap()), ("hang", [2]), "a dump holds only data"),
    ],
    ids=[
        "behind",
        "far behind",
        "shape",
        "call",
        "nameless",
        "missing",
        "cut pickle",
        "cut json",
        "code",
    ],
)
def test_analyze(launch, odd, expected, note):
    for rank, data in enumerate([pickle.dumps(WAITING)] * 2 + [odd, json.dumps(WAITING).encode()]):
        if data:
            Path(f"trace_{rank}").write_bytes(data)
    launch.write("block/torch.py", "raise ImportError")
    found = json.loads(launch.cli("analyze", ".", "--json", env={"PYTHONPATH": "block"}).out)
    assert (found["cause"]["kind"], found["cause"]["ranks"]) == expected and not Path(
        "ran"
    ).exists()
    assert note in " ".join(found["notes"]) if note else not found["notes"]
    assert expected[0] == "hang" or found["cause"]["location"]["file"] == "train.py"


def test_analyze_healthy_thin_and_hccl_stacks(launch):
    assert "no dump" in launch.refuses("analyze", ".")
    Path("t0").write_bytes(pickle.dumps(dump(9, False)))
    assert "too thin" in launch.cli("analyze", ".").out
    for rank in (1, 2, 3):
        Path(f"t{rank}").write_bytes(pickle.dumps(dump(9, False)))
    assert "no rank is behind" in launch.cli("analyze", ".").out
    for rank in (0, 1, 2):
        Path(f"t{rank}").write_bytes(pickle.dumps(dump(10, True, "hccl")))
    launch.write(
        "t3_py_traceback",
        'pid: 1\nthread <_MainThread(MainThread, started 1)>:\n  File "train.py", line 7, in load\n    read()\n',
    )
    assert "train.py:7, in load" in launch.cli("analyze", ".").out


def test_a_watchdogs_abort_is_not_blamed_and_its_dumps_are_read(launch):
    Path("dump").write_bytes(pickle.dumps(dump(9, True, "hccl")))
    launch.write("bin/npu-smi", '#!/bin/sh\nfor n in 0 1 2 3; do echo " $n 0 $n Ascend"; done')
    script = (
        "[ $RANK = 3 ] && exec sleep 600; until [ -e go ]; do sleep .05; done; "
        "cp dump $TORCH_HCCL_DEBUG_INFO_TEMP_FILE$RANK; echo Watchdog caught collective operation timeout >&2; kill -ABRT $$"
    )
    env = {"PATH": f"{launch.folder}/bin:{os.environ['PATH']}"}
    run = launch.start("--", "sh", "-c", script, ranks=4, env=env)
    aborting, agent = [psutil.Process(run.pids()[rank]) for rank in range(3)], run.agent()
    agent.suspend()  # it reads only dead ranks' dumps, so it must find all three dead
    Path("go").touch()
    wait_until(lambda: all(rank.status() == "zombie" for rank in aborting))
    agent.resume()
    assert run.wait(1).blame == ("hang", [3]) and "#9 of group 0" in run.cause["waiting"][0]["text"]
    assert "Watchdog caught" in run.cause["summary"]


@given(st.data())
def test_a_damaged_dump_is_read_or_refused(data):
    whole = bytearray(
        data.draw(
            st.sampled_from([json.dumps(dump(3, True)).encode(), pickle.dumps(dump(3, True), 0)])
        )
    )
    for _ in range(3):
        whole[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.sampled_from(b'0["{,:}]n '))
    Path("rank_1").write_bytes(whole)
    try:
        assert dumps.read(Path("rank_1")).rank == 1
    except ValueError as refusal:
        assert str(refusal)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_at_1024_ranks_keeps_text_as_text(launch):
    from playwright.sync_api import sync_playwright

    evil = "</script><img src=x onerror=\"document.title='ran'\"><!--"

    def rank(n):
        last = 9 if n == 700 else 10
        made = tuple(
            Operation("all_reduce", "0", "0-1023", s, "pending" if s == 10 else "done")
            for s in range(1, last + 1)
        )
        return RankEvidence(
            n, "host", operations=made, stack=(Frame("train.py", last, "step", source=evil),)
        )

    run, evidence = RunDir("run"), [rank(n) for n in range(1024)]
    for number in (5, 700):
        launch.write(
            f"run/attempt_0/{number}/stdout.log", f"\x1b[31mrank {number}\x1b[0m says {evil}"
        )
    write_json(run.attempt(0) / "evidence.json", {"ranks": records.dump(evidence)})
    write_json(run.attempt(0) / "plan.json", {"ranks": [{"command": ["python", "a b.py"]}]})
    run.write_info({"id": "id"})
    run.append_events(
        AttemptStarted(time=1_800_000_000, attempt=0, nodes=(Participant("a", "host", 1024),)),
        Finished(time=1_800_000_125, state="failed", exit_code=1),
    )
    report = Start(run, 0).write_report(make_report(diagnose(evidence), 1, "id", evidence))
    assert len(render.verdict(report, "run").splitlines()) < 24
    launch.cli("report", "run", "--html")
    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_page()
        page.goto(Path("run/report.html").resolve().as_uri())
        assert page.inner_text("h1") == "rank 700 is stuck"
        assert page.locator("tbody th").all_inner_texts() == ["ranks 0-699, 701-1023", "rank 700"]
        assert page.locator(
            "td.absent"
        ).count() == 1 and f"rank 700 says {evil}" in page.inner_text("#logs")
        facts = page.inner_text("#facts")
        assert "python 'a b.py'" in facts and "2027-01-1" in facts and "2 min 5 s" in facts
        assert (
            "all_reduce" in page.inner_text("thead") and page.inner_text("#ranks .culprit") == "700"
        )
        red = page.locator("#logs span").first
        assert (red.inner_text(), red.evaluate("e => e.style.color")) == (
            "rank 700",
            "rgb(128, 0, 0)",
        )
        page.click("button[title='rank 5']")
        assert "rank 5 says" in page.inner_text("#logs")
        assert page.title() == "launch report" and page.locator("img").count() == 0
        page.screenshot(path="page.png", full_page=True)


def test_a_thread_that_only_happened_to_hold_the_gil_is_not_the_culprit():
    holder = Thread("logger", (Frame("t.py", 9, "log"),), holds_gil=True)
    assert threads.awaited(RankEvidence(0, threads=(holder,))) is None
    assert threads.awaited(RankEvidence(0, threads=(holder,), responsive=False)) == holder
