"""An open file is no part of a save only if others were finished long after it was opened."""

import os
import time

import pytest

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
    watcher.hear_of_others(finished_ago=10 - finished_after)
    assert bool(watcher.look().busy) == is_being_saved
