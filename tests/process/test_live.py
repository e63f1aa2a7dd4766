"""A job while it runs: top, status, profile, the webhook, rotated logs, and where the time went."""

import json
import signal
from pathlib import Path

import pytest
from harness import free_port, line_of, wait_until
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from test_terminal import terminal  # noqa: F401

from launcher.cli import top
from launcher.client.run import Run
from launcher.model.events import Event
from launcher.model.evidence import Location
from launcher.model.live import RankView
from launcher.model.report import Report
from launcher.runs import account
from launcher.runs.directory import RunDir
from launcher.runs.log import Log
from launcher.runs.start import Start

HELD = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.ones(1, requires_grad=True)
torch.optim.SGD([weight], lr=1).step()
def prepare():
    while not os.path.exists("go"): time.sleep(0.05)  # here
print("\\x1b[1mloss <b>", dist.get_rank(), "\\x1b[0m")
if dist.get_rank() == 2: prepare()
dist.barrier()
"""


def ranks_of(launch, run):
    return json.loads(launch.cli("top", "--json", run.dir).out)["ranks"]


def place_of(rank):
    return rank["state"], rank["location"] and rank["location"]["line"]


@pytest.mark.thorough
def test_top_status_and_profile_of_a_job_that_waits_for_one_rank(launch, terminal):  # noqa: F811
    env = launch.fake_gpus(busy={"2": 97})
    run = launch.start("accelerator=cuda", "--", launch.write("t.py", HELD), ranks=3, env=env)
    run.until("loss", 3)
    places = [("waiting", 9), ("waiting", 9), ("running", line_of("t.py", "# here"))]

    def in_their_places():
        now = ranks_of(launch, run)
        is_measured = now[0]["waiting"] and now[2]["device_busy"]
        return is_measured and [*map(place_of, now)] == places and now

    ranks = wait_until(in_their_places, places)
    assert ranks[2]["device_busy"] == 0.97 and ranks[2]["memory"] > 1e7 and ranks[2]["cpu"] >= 0
    assert ranks[1]["last_line"] == "loss <b> 1"
    status = wait_until(
        lambda: "printed: loss <b> 0" in (out := launch.cli("status", run.dir).out) and out
    )
    assert "s elapsed" in status and "1 optimizer steps" in status
    launch.cli("profile", run.dir, "--seconds", "1")
    left, right = (run.dir / "profile.html").read_text().split("<section>")[1:]
    assert "rank 2" in left and "prepare t.py:6" in left and "&lt;module&gt;" in left
    assert "ranks 0-1" in right and "barrier" in right and "prepare" not in right
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
    shown = launch.spawn(
        ["setsid", "--ctty", launch.command, "top", run.dir], env={"TERM": "xterm"}, **streams
    )
    terminal.until(r"^2 .* running +t\.py:6 .* 97% .*loss <b> 2")
    wait_until(lambda: [line[0] for line in terminal.until(r"^\d .* t\.py", 3)] == ["2", "0", "1"])
    launch.write("go", "")
    terminal.until("run0: succeeded")
    shown.wait(0)
    assert "is not running" in launch.refuses("top", run.wait(0).dir)


def test_top_shows_the_ranks_of_nodes_that_share_no_disk(launch, node):
    nodes = [node(2), node(2)]
    for each in nodes:
        each.until("size 2")
    assert [rank["last_line"] for rank in ranks_of(launch, nodes[1])] == ["size 2"] * 2
    nodes[0].pids()
    launch.write("go", "")
    for each in nodes:
        each.wait(0)


def test_top_finds_the_line_of_a_rank_that_holds_the_gil(launch):
    source = "import ctypes\nprint('up')\nctypes.PyDLL(None).sleep(600)"
    run = launch.start("--", launch.write("t.py", source)).until("up")
    wait_until(lambda: [*map(place_of, ranks_of(launch, run))] == [("unresponsive", 3)])
    run.send(signal.SIGTERM)
    run.wait(143)


def test_4096_ranks_fit_a_small_screen_with_the_outliers_first():
    def view(rank):
        state, line, waiting = {700: ("running", 3, 0.02), 4000: ("stopped", 5, None)}.get(
            rank, ("waiting", 10 + rank % 40, 0.4)
        )
        return RankView(
            rank,
            f"node{rank // 8}",
            state,
            Location("train.py", line),
            waiting,
            12.5,
            7,
            1.0,
            3 << 30,
            last_line="x" * 200,
        )

    console = Console(width=80)
    with console.capture() as captured:
        console.print(top.frame(Run(Start(RunDir("run"), 0)), [*map(view, range(4096))], 24, 80))
    lines = captured.get().splitlines()
    assert len(lines) <= 24 and [line.split()[0] for line in lines[2:4]] == ["4000", "700"]
    assert "hosts" in lines[4] and "more ranks" in lines[-1]


def test_the_webhook_gets_a_stall_a_restart_and_the_ending_and_the_time_is_accounted_for(
    launch, webhook
):
    url, posts = webhook
    source = HELD + "if os.environ['RANK'] == '1': raise ValueError('<!channel>')"
    words = [
        f"notify.webhook={url}",
        "restart.max=1",
        "timeouts.stall=1",
        "--",
        launch.write("t.py", source),
    ]
    run = launch.start(*words, ranks=3).until("stalled for")
    launch.write("go", "")
    run.wait(1)
    # A rank that is a second slower to start than the others is a further stall.
    news = [post["event"] for post in posts]
    assert news[0] == "stall" and news.count("stall") == len(run.events("stall"))
    assert [each for each in news if "stall" not in each] == ["attempt_ended", "finished"]
    assert posts[-1]["cause"]["ranks"] == [1] and posts[-1]["run_dir"] == str(run.dir)
    assert "&lt;!channel&gt;" in posts[-1]["text"]
    assert not [
        path
        for path in run.dir.glob("*.*")
        if path.is_file() and "T0K3N" in path.read_text(errors="replace")
    ]
    spent, info = run.report["time"], json.loads((run.dir / "run.json").read_text())
    assert min(spent["starting"], spent["stalled"], spent["restarting"]) > 0 == spent["queued"]
    assert sum(spent.values()) == pytest.approx(posts[-1]["time"] - info["created"], abs=0.01)
    assert (
        "  time     " in run.err
        and "restarting" in Path(launch.cli("report", run.dir, "--html").out.strip()).read_text()
    )


def test_a_webhook_that_fails_or_is_mistyped(launch):
    run = launch(f"notify.webhook=http://127.0.0.1:{free_port()}/T0K3N", "--", "true")
    assert "cannot post to 127.0.0.1" in run.err and "T0K3N" not in run.err
    assert "not a plain URL" in launch.refuses("notify.webhook=hooks.example/x", "--", "true")
    assert "Did you mean notify.webhook?" in launch.refuses("notify.webhok=x", "--", "true")
    assert "Did you mean stalls?" in launch.refuses("notify.events=[stall]", "--", "true")


def test_every_second_of_a_run_goes_to_one_thing():
    required = {"attempt": 0, "host": "h", "nodes": [], "state": "succeeded", "exit_code": 0}
    slow = {"ranks": [1], "hosts": ["h"], "slowdown": 2.0}
    events = [
        Event.from_json({"time": time, "event": name, **required, **fields})
        for time, name, fields in (
            (100, "node_joined", {}), (101, "attempt_started", {}), (102, "ranks_started", {"attempt": 0}),
            (110, "ranks_ready", {"attempt": 0}), (130, "straggler", slow | {"since": 120}),
            (160, "straggler_ended", slow), (230, "stall", {"seconds": 60}), (240, "stall_ended", {}),
            (305, "attempt_ended", {"stopped_at": 300, "stalled_for": 20, "message": "restart 1"}),
            (306, "attempt_started", {}), (310, "ranks_ready", {"attempt": 1}),
            (400, "attempt_ended", {}), (400, "finished", {"state": "failed"}), (9000, "resumed", {}),
            (9050, "node_joined", {}), (9052, "ranks_started", {"attempt": 2}), (9060, "finished", {}),
        )
    ]  # fmt: skip
    report = account.completed(Report("succeeded", 0), events, {"created": 0.5, "queues": True})
    assert report.time == {
        "queued": 149.5,
        "starting": 12,
        "running": 178,
        "stalled": 90,
        "stragglers": 20,
        "restarting": 10,
    }


def test_logs_are_rotated_and_the_console_misses_nothing(launch):
    everything = "".join(f"{n}\n" for n in range(100_000))
    run = launch(
        "logs.max_size=10kB",
        "logs.prefix=",
        "logs.filter_stdout=[99999]",
        "--",
        "seq",
        "0",
        "99999",
    )
    files = sorted((run.dir / "attempt_0/0").glob("stdout.log*"), reverse=True)
    kept = "".join(path.read_text() for path in files)
    assert run.out == everything and everything.endswith(f"\n{kept}") and 4900 < len(kept) <= 10_000
    later = launch.cli("logs", run.dir, "--rank=0")
    assert later.out == kept and "has dropped earlier lines" in later.err
    assert launch.cli("logs", run.dir, "--rank=0", "--tail=2").out == "99998\n99999\n"
    assert "Give it a unit" in launch.refuses("logs.max_size=100", "--", "true")


@given(
    st.lists(st.text("a\n", max_size=30).map(str.encode), max_size=20),
    st.sampled_from([None, 10, 40]),
    st.integers(0, 5),
)
def test_a_byte_keeps_its_offset(tmp_path_factory, pieces, limit, lines):
    log, whole = Log(tmp_path_factory.mktemp("log") / "stdout.log", limit), b"".join(pieces)
    for piece in pieces:
        while piece := piece[log.append(piece) :]:
            pass
    assert log.stat()[0] == len(whole) and b"".join(log.chunks_of_lines()) == whole[log.start() :]
    assert sum(path.stat().st_size for path in log.path.parent.iterdir()) <= (limit or len(whole))
    last = whole[log.start() :].splitlines(keepends=True)[-lines:] if lines else []
    assert whole[log.start_of_last(lines) :] == b"".join(last)
