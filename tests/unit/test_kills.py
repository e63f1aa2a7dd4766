"""Whom a kill for memory may have hit. The processes are real, and the kernel's count is not."""

import dataclasses
import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from harness import wait_until

from launcher.model.evidence import Error
from launcher.node.inspect import cgroup
from launcher.node.inspect.kills import Kills
from launcher.node.ranks.rank import Rank

DIED = Error("RuntimeError", "DataLoader worker (pid(s) 7) exited unexpectedly")
WAS_KILLED = Error("RuntimeError", "DataLoader worker (pid 7) is killed by signal: Killed.")


@pytest.fixture
def kernel(monkeypatch):
    state = SimpleNamespace(kills=3)
    monkeypatch.setattr(cgroup, "oom_kills", lambda: state.kills)
    return state


@pytest.fixture
def rank():
    """It has one worker, which it never collects."""
    process = subprocess.Popen(["sh", "-c", "sleep 600 & exec sleep 600"], start_new_session=True)
    rank = Rank(SimpleNamespace(rank=0, env={"LAUNCH_LOG_DIR": "."}), 1, [])
    rank.pid, rank.process = process.pid, psutil.Process(process.pid)
    wait_until(lambda: rank.process.name() == "sleep")
    yield rank
    os.killpg(process.pid, 9)
    process.wait()


def explain(kills, rank, exit_code):
    rank.exit_code = exit_code
    try:
        return kills.explain_the_exit_of(rank)
    finally:
        rank.exit_code = None


def test_a_kill_that_a_rank_has_outlived_is_not_its_own(kernel, rank):
    kills = Kills([rank])
    assert not explain(kills, rank, -9)
    kernel.kills += 1
    kills.tick(5)
    assert explain(kills, rank, -9) and kills.may_explain(DIED, rank)
    assert not explain(kills, rank, 1)
    kills.tick(5)
    assert not explain(kills, rank, -9) and not kills.may_explain(DIED, rank)
    kernel.kills += 1
    assert explain(kills, rank, -9)


def test_a_kill_may_be_reported_late(kernel, rank):
    kills = Kills([rank])
    assert not explain(kills, rank, 137) and not kills.may_explain(WAS_KILLED, rank)
    kernel.kills += 1
    for _ in range(10):
        kills.tick(5)
    assert explain(kills, rank, 137) and kills.may_explain(WAS_KILLED, rank)
    assert kills.may_explain(dataclasses.replace(DIED, causes=(WAS_KILLED.message,)), rank)


@pytest.mark.parametrize("victim", ["rank", "worker"])
def test_a_kill_counts_for_as_long_as_its_victim_lingers(kernel, rank, victim):
    kills = Kills([rank])
    kernel.kills += 1
    (rank.process if victim == "rank" else rank.process.children()[0]).kill()
    for _ in range(10):
        kills.tick(5)
    assert explain(kills, rank, -9) and kills.may_explain(DIED, rank)
