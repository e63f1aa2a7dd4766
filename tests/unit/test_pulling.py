"""A whole file never leaves the run directory, or is given up on a node, unless the job removed it.

The client and the disks are the real ones, joined by socket pairs. The tests play the agents.
"""

import itertools
import os
import socket
import threading

import pytest
from hosts_here import tree

from launcher.client.files.progress import Progress
from launcher.client.files.pull import Pull, Wish
from launcher.client.files.push import Push
from launcher.client.files.sources import Source, Sources
from launcher.client.files.tally import Tally
from launcher.files.choice import choose
from launcher.files.stream import Stream
from launcher.model import file_protocol as f
from launcher.model.files import Holdings, Round
from launcher.model.job import Route
from launcher.node.files.holder import Holder
from launcher.node.files.moves import Moves
from launcher.node.files.stash import Ending, Ledger
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir

LIVE, FAILED, SUCCEEDED = Wish(0, False), Wish(0, True), Wish(0, True, True)


class Disk(Holder):
    def __init__(self, folder, host):
        workspace = Workspace(RunDir(folder / host / ".records/node"))
        workspace.make("")
        super().__init__(workspace, host)
        self.files, self.is_vacant, self.trouble, self.start = workspace.files, False, "", 0
        self.route = Route(host, ["ssh"], host, keeps_files=host == "keeper")
        self.after_listing = lambda: None

    def write(self, name, text):
        (self.files / name).parent.mkdir(exist_ok=True)
        (self.files / name).write_text(text)

    def ends(self, **facts):
        self.stash.store_ending("node", Ending(True, host=self.host, **facts))


class Nearby(Source):
    def open(self):
        if not self.disk.is_vacant:
            ours, theirs = socket.socketpair()
            threading.Thread(target=self.disk.serve, args=[Stream.on(theirs), True]).start()
            self.stream = Stream.on(ours)
            self.holdings = self.stream.ask(f.Tell(), Holdings)
            self.disk.after_listing()


class World:
    def __init__(self, folder):
        self.folder, self.run, self.numbers = folder, RunDir(folder / "home"), itertools.count(1)
        self.run.own.mkdir(parents=True)

    def attempt_on(self, *hosts, **facts):
        disks, number = [Disk(self.folder, host) for host in hosts], next(self.numbers)
        ids = tuple(disk.workspace.disk() for disk in disks)
        round = Round(f"r{number}", generation=number, attempt=0, disks=ids, **facts)
        for rank, disk in enumerate(disks):
            disk.start = round.start
            disk.stash.store_ledger(Ledger(round.id, 1))
            disk.stash.commit(round)
            disk.ends(rank=rank)
        return disks

    def pull(self, wish, *disks):
        def find():
            for disk in disks:
                source = Nearby(disk.route, None, disk.start, trouble=disk.trouble)
                source.disk = disk
                yield source

        return Pull(self.run, wish, Sources(), Progress()).fetch(find)

    @property
    def files(self):
        return tree(self.run.path)

    def may_delete(self, disk):
        return Tally.of(self.run).has_all_of(disk.route, disk.start)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_a_pulled_checkpoint_stays_when_the_job_dies_overwriting_it(world):
    (a,) = world.attempt_on("a")
    a.write("last", "whole")
    world.pull(LIVE, a)
    a.write("last", "to")
    a.ends(torn=("run/last",), was_cut_short=True)
    world.pull(FAILED, a)
    assert world.files == {"last": "whole", "set-aside/at_the_end/a/last": "to"}
    assert [each.size for each in Push(world.run, 1).round.versions] == [len("whole")]


def test_a_pulled_checkpoint_stays_when_its_disk_is_lost(world):
    a, b = world.attempt_on("a", "b")
    a.write("last", "whole")
    world.pull(LIVE, a, b)
    a.is_vacant = True
    assert world.pull(FAILED, a, b).lacks_a_disk and world.files == {"last": "whole"}


@pytest.mark.parametrize("setbacks", [0, 1])
def test_a_pulled_file_is_deleted_only_if_the_job_has_lost_nothing_since(world, setbacks):
    (a,) = world.attempt_on("a")
    a.write("step-1", "1")
    world.pull(LIVE, a)
    world.pull(SUCCEEDED, *world.attempt_on("b", setbacks=setbacks))
    assert world.files == ({"set-aside/from_an_earlier_pull/step-1": "1"} if setbacks else {})


def test_a_pulled_file_is_not_replaced_by_an_older_one(world):
    (a,) = world.attempt_on("a")
    a.write("last", "newer")
    world.pull(LIVE, a)
    (b,) = world.attempt_on("b", setbacks=1)
    b.write("last", "older")
    os.utime(b.files / "last", (1, 1))
    world.pull(FAILED, b)
    assert world.files == {"last": "older", "set-aside/from_an_earlier_pull/last": "newer"}


def test_what_is_on_a_disk_that_the_job_went_on_without_is_set_aside(world):
    (a,) = world.attempt_on("a")
    a.write("step-900", "900")
    (b,) = world.attempt_on("b", start=1)
    b.write("step-1", "1")
    world.pull(Wish(1, True, True), b, a)
    assert world.files == {"step-1": "1", "set-aside/at_the_end/a/step-900": "900"}


def test_a_host_whose_disk_was_not_mounted_yet_is_fetched_later(world):
    (a,) = world.attempt_on("a")
    a.write("model", "1")
    a.is_vacant = True
    world.pull(SUCCEEDED, a)
    assert not world.may_delete(a)
    a.is_vacant = False
    world.pull(SUCCEEDED, a)
    assert world.files == {"model": "1"} and world.may_delete(a)


def test_a_keeper_that_has_lost_its_disk_is_not_taken_for_a_job_without_files(world):
    assert world.pull(SUCCEEDED, Disk(world.folder, "keeper")).lacks_a_disk


@pytest.mark.parametrize(("rank", "had_files"), [(0, False), (1, False), (1, True)])
def test_a_node_that_tidies_up_takes_no_other_nodes_files_along(world, rank, had_files):
    disks = world.attempt_on("a", "b")
    tidy, other = disks[rank], disks[1 - rank]
    other.write("out/model", "1")
    (tidy.files / "out").mkdir()
    moves = Moves(tidy.workspace)
    moves.watch([str(tidy.files), str(tidy.files / "out")])
    if had_files:
        tidy.write("out/scratch", "")
        (tidy.files / "out/scratch").unlink()
    (tidy.files / "out").rmdir()
    tidy.ends(rank=rank, moves=tuple(moves.so_far()))
    moves.close()
    world.pull(SUCCEEDED, *disks)
    assert world.files == {"out/model": "1"}


def test_a_running_job_that_lacks_a_node_gives_no_half_checkpoint(world):
    a, b = world.attempt_on("a", "b", is_protected=True)
    b.write("step-9/shard1", "1")
    a.trouble = "it is off"
    world.pull(LIVE, a, b)
    assert not (world.run.path / "step-9").exists()


def test_two_nodes_files_of_the_longest_name_are_both_kept(world):
    disks = world.attempt_on("first", "second")
    for disk in disks:
        disk.write("n" * 255, disk.host)
    world.pull(SUCCEEDED, *disks)
    assert sorted(world.files.values()) == ["first", "second"]


def test_a_pull_ends_though_a_file_changes_during_every_try(world):
    (a,), numbers = world.attempt_on("a"), itertools.count(2)

    def save_and_log():
        a.write("last", "0" * 1000)
        os.utime(a.files / "last", (number := next(numbers), number))
        a.write("train.log", "line\n" * number)
        assert number < 20

    save_and_log()
    a.after_listing = save_and_log
    assert "last keeps changing" in world.pull(LIVE, a).trouble
    assert len(os.listdir(world.run.own / "incoming")) <= 2


def test_a_node_that_only_holds_copies_now_brings_no_old_file_back(world):
    (a,) = world.attempt_on("a")
    a.write("removed-since", "1")
    a.answer(f.Commit((1,), Round("later", generation=9, disks=("other",))))
    sent = Holdings("x", "x", (Round("sent", start=1),))
    assert not choose([a.holdings(), sent], "next").round.versions


def test_what_cannot_be_read_is_named_and_keeps_nothing_else_away(world, monkeypatch):
    (a,) = world.attempt_on("a")
    for name in ("model", "closed", "shut/x"):
        a.write(name, "1")
    (a.files / "closed").chmod(0)
    (a.files / "shut").chmod(0)
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # as for anyone but root
    outcome = world.pull(SUCCEEDED, a)
    (a.files / "shut").chmod(0o700)
    assert [*outcome.unreadable.values()] == [("run/closed", "run/shut")]
    assert world.files == {"model": "1"} and not world.may_delete(a)
