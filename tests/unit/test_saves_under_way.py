"""An open file is no part of a save only if others were finished long after it was opened."""

import os
import subprocess
import time

import pytest

from launcher.model.evidence import RankEvidence
from launcher.node.files import activity
from launcher.node.files.activity import Ranks, Watcher
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir


class Clock:
    """It moves only when it is told to."""

    thread_time, time_ns = staticmethod(time.thread_time), staticmethod(time.time_ns)
    now = 1000.0

    def monotonic(self):
        return self.now

    def time(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(activity, "time", Clock())
    return activity.time


@pytest.fixture
def watcher(tmp_path, clock):
    """It has seen that `shard` is open."""
    workspace = Workspace(RunDir(tmp_path / ".records/node"))
    workspace.make("")
    watcher = Watcher(workspace, Ranks(lambda: [os.getpid()], dict, lambda: False), False)
    with (workspace.files / "shard").open("wb"):
        assert watcher.look().busy == "shard is open for writing"
        yield watcher


@pytest.mark.parametrize(("finished_after", "is_being_saved"), [(1, True), (9, False)])
def test_it_counts_when_a_file_was_finished_and_not_when_that_was_noticed(
    watcher, clock, finished_after, is_being_saved
):
    (path := watcher.workspace.files / "index").write_bytes(b"\0")
    os.utime(path, (clock.now + finished_after,) * 2)
    clock.now += 10
    seen = watcher.look()
    assert bool(seen.busy) == is_being_saved and seen.finished_ago == 10 - finished_after


@pytest.mark.parametrize(("finished_after", "is_being_saved"), [(1, True), (9, False)])
def test_files_on_other_nodes_count_too(watcher, clock, finished_after, is_being_saved):
    clock.now += 10
    for _ in range(2):
        watcher.hear_of_others(finished_ago=10 - finished_after)
    assert bool(watcher.look().busy) == is_being_saved


def test_news_that_comes_late_does_not_make_a_file_newer(watcher, clock):
    watcher.hear_of_others(finished_ago=0)
    clock.now += 10
    watcher.hear_of_others(finished_ago=0.2)
    assert watcher.look().busy


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_file_whose_writer_has_exited_is_finished_if_the_job_goes_on(watcher, clock, has_failed):
    clock.now += 10
    with (watcher.workspace.files / "ckpt").open("wb") as file:
        helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    watcher.ranks = Ranks(lambda: [os.getpid(), helper.pid], dict, lambda: has_failed)
    watcher.look()
    helper.communicate(b"\0")
    watcher.look()
    clock.now += 3
    watcher.look()
    assert watcher.bystanders == (set() if has_failed else {"run/shard"})


def test_a_file_is_torn_though_its_writers_death_is_reported_late(watcher, clock):
    with (watcher.workspace.files / "ckpt").open("wb") as file:
        writer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    watcher.ranks = Ranks(lambda: [writer.pid], dict, lambda: False)
    watcher.look()
    clock.now += 10
    watcher.look()
    writer.kill(), writer.communicate()
    for _ in range(3):
        watcher.hear_of_others(watcher.look().finished_ago)
        clock.now += 3
    assert "run/ckpt" in watcher.ending([RankEvidence(0, exit_code=137)], 0, "host").torn
