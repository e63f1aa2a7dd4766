"""What befalls one node is that node's affair, even if it is the one that coordinates."""

import os
import signal
from pathlib import Path

import pytest
from harness import ROOT, wait_until

RESTARTS = "restart.max=3"
TOGETHER = "timeouts.settle=60"  # or an elastic job starts without a node that is slow to come


def in_order(node, count, *words, **options):
    """Nodes that have joined one after another, so that the first coordinates."""
    runs = []
    for number in range(count):
        runs.append(node(*words, **options))
        wait_until(lambda number=number: len(runs[0].events("node_joined")) > number)
    return runs


def finish(*runs):
    Path("go").touch()
    reports = [run.wait(0).outcome for run in runs]
    assert all(report == reports[0] for report in reports)
    return reports[0]


@pytest.mark.parametrize("endpoint", [{}, {"endpoint": "./meet"}], ids=["address", "file"])
@pytest.mark.parametrize("how", ["KILL", "TERM"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.quick_cases("2-KILL-address", "3-TERM-file")
def test_the_coordinators_node_is_replaced_like_any_other(node, size, how, endpoint):
    first, *others = in_order(node, size, size, RESTARTS, **endpoint)
    for run in (first, *others):
        run.until("size")
    first.agent().kill() if how == "KILL" else first.send(signal.SIGTERM)
    first.wait(137 if how == "KILL" else 143)
    others[-1].until("now coordinates the job").until("waiting for nodes")
    (ended,) = wait_until(lambda: others[-1].events("attempt_ended"))
    assert (ended["cause"]["kind"], ended["cause"]["ranks"]) == ("node_lost", [0])
    replacement = node(size, RESTARTS, **endpoint).until("size")
    report = finish(*others, replacement)
    assert (report["attempts"], report["run_id"]) == (2, first.report["run_id"])
    assert not list(Path().glob("meet*"))


def test_restarts_are_counted_across_coordinators(node):
    first, second = in_order(node, 2, 2, "restart.max=1")
    first.until("size").agent().kill()
    third = node(2, "restart.max=1") if second.until("waiting for nodes") else None
    third.until("size")
    second.agent().kill()
    assert third.wait(1).blame == ("node_lost", [0]) and "all 1 restarts" in third.err


def test_a_node_that_has_left_can_return_to_its_directory(node):
    first, second = in_order(node, 2, "1:2", TOGETHER)
    second.until("size 2").send(signal.SIGTERM)
    assert second.wait(143).report["state"] == "cancelled"
    first.until("size 1")
    again = node("1:2", run_dir=second.dir.name).until("size 2")
    assert finish(first, again)["attempts"] == 3


@pytest.mark.slow
def test_a_cancel_that_ended_a_lone_node_does_not_follow_it_into_the_job(node, launch):
    lone = node("1:2", "store.serve=false").until("waiting for the node that hosts")
    launch.cli("cancel", lone.dir)
    first = node("1:2", "timeouts.settle=0").until("size 1")
    again = node("1:2", run_dir=lone.wait(143).dir.name).until("size 2")
    assert not list(again.dir.glob("requests/*")) and finish(first, again)["state"] == "succeeded"


def test_term_to_every_node_cancels_the_job(node):
    runs = [run.until("size") for run in in_order(node, 3, 3, RESTARTS)]
    for run in runs:
        run.send(signal.SIGTERM)
    assert [run.wait(143).report["state"] for run in runs] == ["cancelled"] * 3


def test_without_restarts_term_to_one_does_and_names_it(node):
    first, second = (run.until("size") for run in in_order(node, 2, 2))
    second.send(signal.SIGTERM)
    assert first.wait(143).cause["summary"] == f"cancelled by SIGTERM on {os.uname().nodename}"


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGINT"])
def test_a_signal_to_a_spare_removes_the_spare(node, name):
    active = [run.until("size 2") for run in in_order(node, 2, "1:2", TOGETHER)]
    spare = node("1:2")
    spare.until("this node is a spare").send(signal.Signals[name])
    assert "was a spare, and the job goes on" in spare.wait(128 + signal.Signals[name]).err
    assert finish(*active)["attempts"] == 1


@pytest.mark.slow
def test_a_replacement_that_comes_early_waits_for_its_turn(node):
    words = 2, RESTARTS, "timeouts.heartbeat=3", "timeouts.init=20"
    first = node(*words, "topology.node_rank=0")
    lost = node(*words, "topology.node_rank=1", "store.serve=false").until("size")
    replacement = node(*words, "topology.node_rank=1").until("this node is a spare")
    lost.agent().suspend()
    assert replacement.until("size").out == "[rank 1] size 2\n"
    assert finish(first, replacement)["attempts"] == 2
    lost.agent().kill()


def test_an_unfit_newcomer_is_refused_by_name(node):
    first = node("1:3", "timeouts.settle=0").until("size 1")
    unfit = node("1:3", before=["prlimit", "--nofile=70:70"]).wait(2)
    assert "open files" in unfit.cause["summary"]
    first.until(f"{os.uname().nodename} was refused, and told: 1 ranks need")
    assert finish(first)["attempts"] == 1


def test_a_node_that_leaves_a_shared_directory_writes_no_report_there(node, launch):
    launch.write("site/sitecustomize.py", "import fcntl; fcntl.flock = lambda *arguments: 1 / 0")
    options = {"run_dir": "shared", "env": {"PYTHONPATH": "site"}}
    first, second = (run.until("size 2") for run in in_order(node, 2, "1:2", TOGETHER, **options))
    first.send(signal.SIGTERM)
    first.wait(143)
    second.until("size 1")
    assert ": running" in launch.cli("status", "shared").out
    assert "cancelled" in launch.cli("cancel", "shared").out
    assert second.wait(143).report["attempts"] == 2 and len(second.events("finished")) == 1


BUG = """
import os
from launcher.node.ranks.attempt import LocalAttempt
from launcher.control.cluster.coordinator import Coordinator
owner, name = {"agent": (LocalAttempt, "tick"), "control": (Coordinator, "keep_time")}[os.environ["BUG"]]
original = getattr(owner, name)
setattr(owner, name, lambda *arguments: {}["planted"] if os.path.exists("bug") else original(*arguments))
"""


@pytest.mark.parametrize(("where", "victim"), [("agent", 1), ("agent", 0), ("control", 0)])
def test_a_bug_of_ours_is_reported_as_ours_on_every_node(node, launch, where, victim):
    launch.write("site/buggy.py", BUG)
    launch.write("site/buggy-1.dist-info/METADATA", "Name: buggy\nVersion: 1")
    launch.write("site/buggy-1.dist-info/entry_points.txt", "[launch.plugins]\nbuggy = buggy")
    envs = [{"PYTHONPATH": "site", "BUG": where} if number == victim else {} for number in (0, 1)]
    runs = [node(2, env=envs[0]).until("waiting for nodes"), node(2, env=envs[1]).until("size")]
    Path("bug").touch()
    for run in runs:
        assert run.process.wait(60) == 1 and run.cause["kind"] == "internal_error"
        assert "hit a bug in launch: KeyError('planted')" in run.cause["summary"]


# On network namespaces.

RESUMABLE = ["--", ROOT / "examples/resumable.py", "--steps", "90"]


@pytest.mark.parametrize("how", ["kill", "cut"])
@pytest.mark.slow
def test_each_of_three_nodes_is_lost_in_turn_and_the_weights_are_the_same(launch, network, how):
    calm = launch(*RESUMABLE).log().splitlines()[-1]
    words = [
        "topology.nodes=2:3",
        "store.endpoint=10.88.0.1:29500",
        "timeouts.heartbeat=4",
        "timeouts.settle=60",
    ]

    def start(number):
        pause = ["--pause", "0.3"]
        return launch.start(*words, *RESUMABLE, *pause, before=network.on(number), run_dir="shared")

    def trains_on(count, after):
        """Waits for an attempt on that many nodes to have saved a step, and returns its number."""

        def started():
            events = runs[1].events("attempt_started")
            return [
                e["attempt"] for e in events if len(e["nodes"]) == count and e["attempt"] > after
            ]

        attempt, checkpoint = wait_until(started)[0], Path("shared/checkpoint.pt")
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        wait_until(lambda: checkpoint.exists() and checkpoint.stat().st_mtime_ns != before)
        return attempt

    runs = {number: start(number) for number in (1, 2, 3)}
    attempt = trains_on(3, after=-1)
    for number in (1, 2, 3):
        if how == "kill":
            runs[number].agent().kill()
            runs[number].wait(137)
            attempt = trains_on(2, after=attempt)
            runs[number] = start(number)
        else:
            network.ip("hub", f"link set h{number} down")
            attempt = trains_on(2, after=attempt)
            runs[number].until("reaches only 1 of the job's 3 nodes")
            assert len([p for p in runs[number].agent().children() if p.status() != "zombie"]) <= 1
            network.ip("hub", f"link set h{number} up")
        attempt = trains_on(3, after=attempt)
    assert all(run.wait(0) for run in runs.values())
    assert runs[1].log(attempt=attempt).splitlines()[-1] == calm
    causes = [event["cause"] for event in runs[1].events("attempt_ended") if event["cause"]]
    assert [cause["hosts"] for cause in causes] == [["h1"], ["h2"], ["h3"]]


@pytest.mark.slow
def test_a_minority_gives_up_and_says_why(launch, network):
    words = [
        "topology.nodes=1:3",
        "store.endpoint=10.88.0.1:29500",
        "timeouts.heartbeat=2",
        "timeouts.settle=60",
    ]
    script = "--", "sh", "-c", "echo size $WORLD_SIZE; until [ -e go ]; do sleep .05; done"
    others = [launch.start(*words, *script, before=network.on(number)) for number in (2, 3)]
    first = launch.start(*words, "timeouts.init=6", *script, before=network.on(1)).until("size 3")
    others[0].until("size 3")
    network.ip("hub", "link set h1 down")
    assert first.wait(1).cause["summary"] == "h1 was cut off from the job's other nodes"
    assert first.out.count("size") == 1 and "stopping this node's ranks" in first.err
    assert finish(*(run.until("size 2") for run in others))["attempts"] == 2
