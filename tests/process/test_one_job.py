"""Never two live attempts, never two jobs as one, and never a success that was none."""

import signal
from pathlib import Path

import psutil
import pytest
from harness import wait_until

BEATS = 'echo up; while [ ! -e go ]; do echo "$LAUNCH_ATTEMPT" >>trace; sleep .05; done'
SAVES = "trap 'exit 0' TERM; echo up; while [ ! -e go ]; do sleep .05 & wait $!; done"


def started(node, count, nodes, *words, **options):
    runs = []
    for number in range(count):
        runs.append(node(nodes, f"store.serve={number == 0}", *words, **options))
        wait_until(lambda number=number: len(runs[0].events("node_joined")) > number)
    return [run.until("up") for run in runs]


@pytest.mark.parametrize("frozen", [0, 2], ids=["the coordinator", "another node"])
def test_the_ranks_of_a_frozen_agent_end_before_the_next_attempt(node, frozen):
    words = ["timeouts.heartbeat=3", "timeouts.settle=30", "timeouts.init=20"]
    runs = started(node, 3, "2:3", *words, script=BEATS)
    agent = runs[frozen].agent()
    agent.suspend()
    wait_until(lambda: Path("trace").read_text().count("1") > 40)
    assert "0" not in Path("trace").read_text().partition("1")[2]
    runs[frozen].until("is frozen or cut off")
    Path("go").touch()
    assert runs[1].wait(0).report["attempts"] == 2
    agent.resume()
    runs[frozen].send(signal.SIGINT)
    assert runs[frozen].wait().code != 0 or runs[frozen].report["attempts"] == 2


@pytest.mark.parametrize("told", [0, 1], ids=["the coordinator", "another node"])
def test_a_rank_that_saves_and_exits_on_term_has_not_succeeded(node, told):
    runs = started(node, 2, 2, "restart.max=1", script=SAVES)
    agent, rank = runs[told].agent(), psutil.Process(runs[told].pids()[told])
    rank.terminate()
    wait_until(lambda: not rank.is_running())
    agent.terminate()
    runs[told].wait()
    Path("go").touch()
    survivor = runs[1 - told]
    (ended,) = wait_until(lambda: survivor.events("attempt_ended"))
    assert ended["cause"] and ended["cause"]["kind"] == "node_lost"
    node(2, "restart.max=1", script=SAVES).wait(0)
    assert survivor.wait(0).report["attempts"] == 2


def test_a_node_of_another_job_on_the_same_endpoint_is_refused(node):
    first = node(2, "store.serve=true")
    stranger = node(2, "store.serve=false", script="echo another job").wait(2)
    assert "runs another program" in stranger.err and "run.id" in stranger.err
    second = node(2, "store.serve=false")
    Path("go").touch()
    assert first.wait(0).log(0) == second.wait(0).log(1) == "size 2\n"


def test_nodes_with_the_same_run_id_may_run_different_programs(node):
    first = node(2, "store.serve=true", "run.id=ours", script="echo one")
    assert node(2, "store.serve=false", "run.id=ours", script="echo two").wait(0).log(1) == "two\n"
    assert "disagree on job.command" in first.wait(0).err
