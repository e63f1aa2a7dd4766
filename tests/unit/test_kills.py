"""Whom a kill for memory may have hit. The processes are real, and the kernel's count is not."""

import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from harness import wait_until

from launcher.node.inspect import cgroup
from launcher.node.inspect.kills import Kills
from launcher.node.ranks.rank import Rank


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


def test_a_kill_that_a_rank_has_outlived_is_not_its_own(kernel, rank):
    kills = Kills([rank])
    assert not kills.may_have_hit(rank)
    kernel.kills += 1
    kills.tick(5)
    assert kills.may_have_hit(rank)
    kills.tick(5)
    assert not kills.may_have_hit(rank)
    kernel.kills += 1
    assert kills.may_have_hit(rank)


@pytest.mark.parametrize("victim", ["rank", "worker"])
def test_a_kill_counts_for_as_long_as_its_victim_lingers(kernel, rank, victim):
    kills = Kills([rank])
    kernel.kills += 1
    (rank.process if victim == "rank" else rank.process.children()[0]).kill()
    for _ in range(10):
        kills.tick(5)
    assert kills.may_have_hit(rank)
