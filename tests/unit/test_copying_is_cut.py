"""Cut the copying at every point, and restore: the result is always a set that once existed.

The nodes are the real ones, on real folders, in threads of this process. Only one works at a time,
so a seed and the number of a point give the same run every time.
"""

import contextlib
import io
import itertools
import math
import os
import random
import shutil
import socket
import threading
import time
import zipfile

import pytest

from launcher.files import contents
from launcher.files.stream import Stream
from launcher.model.evidence import RankEvidence
from launcher.model.files import FilePeer
from launcher.node.files import activity, holder, member, party, restore
from launcher.node.files.activity import Ranks, Watcher
from launcher.node.files.member import Member
from launcher.node.files.party import Contact, Dismissed, Party, Trouble
from launcher.node.files.restore import Circumstances, Restore
from launcher.node.files.rounds import Rounds
from launcher.node.files.stash import Ending
from launcher.node.files.workspace import Workspace
from launcher.runs.directory import RunDir

pytestmark = pytest.mark.thorough

NODES = 3


class Script:
    """Saves in several styles. It acts on each node's own folder, and on one imagined shared disk."""

    def __init__(self, rng, folders, files):
        self.rng, self.folders, self.shared = rng, folders, dict(files)
        self.history = [dict(files)]
        """The shared disk, at each moment when no file was being written."""
        self.open, self.actions = [], self._actions()

    def act(self):
        next(self.actions)
        if not self.open:
            self.history.append(dict(self.shared))

    def _actions(self):
        styles = [self._overwrite, self._replace, self._shards, self._shards, self._remove]
        while True:
            yield from self.rng.choice(styles)(self.rng.getrandbits(32))

    def _write(self, node, name):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:  # as torch.save does
            archive.writestr("data", self.rng.randbytes(self.rng.choice([40, 40, 90])))
        data, path = buffer.getvalue(), self.folders[node] / name
        path.parent.mkdir(exist_ok=True)
        with path.open("wb", buffering=0) as file:
            file.write(data[:50])
            self.open.append(file)
            yield
            file.write(data[50:])
        self.open.remove(file)
        # Real rounds wait for longer than the grain of a file's time, and these do not wait at all.
        os.utime(path, ns=(time.time_ns(),) * 2)
        self.shared[name] = data
        yield

    def _overwrite(self, _):
        for node in self.rng.sample(range(NODES), self.rng.randint(1, NODES)):
            yield from self._write(node, f"shard{node}")

    def _replace(self, _):
        yield from self._write(0, "new")
        (self.folders[0] / "new").replace(self.folders[0] / "last")
        self.shared["last"] = self.shared.pop("new")
        yield

    def _shards(self, number):
        for node in range(NODES):
            yield from self._write(node, f"tmp-{number}/{node}")
        (self.folders[0] / f"tmp-{number}").rename(self.folders[0] / f"step-{number}")
        self.shared = {
            n.replace(f"tmp-{number}", f"step-{number}"): d for n, d in self.shared.items()
        }
        yield

    def _remove(self, _):
        names = sorted({name.partition("/")[0] for name in self.shared})
        if not names:
            return
        name = self.rng.choice(names)
        path = self.folders[int(name[-1]) if name.startswith("shard") else 0] / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.shared = {n: data for n, data in self.shared.items() if n.partition("/")[0] != name}
        yield


class Job:
    """Attempts on three nodes. The `cut_at`-th point of its copying is the last that happens."""

    def __init__(self, folder, seed, cut_at):
        self.folder, self.rng, self.cut_at = folder, random.Random(seed), cut_at
        self.points, self.attempt, self.is_cut = 0, -1, False
        self.members, self.threads, self.hosts = {}, [], (f"host{n}" for n in itertools.count())
        self.nodes = [self.new_node() for _ in range(NODES)]
        self.script, self.sets = None, [{}]
        """`sets` are those that a restore may give: the last that was copied, and later ones."""

    def new_node(self):
        host = next(self.hosts)
        workspace = Workspace(RunDir(self.folder / host / ".records/node"))
        workspace.make("")
        self.members[host] = Member(workspace, host, "")
        return self.members[host]

    def dial(self, peer, secret=""):
        ours, theirs = socket.socketpair()
        serve = self.members[peer.host].serve
        self.threads.append(threading.Thread(target=serve, args=[Stream.on(theirs), True]))
        self.threads[-1].start()
        return Stream.on(ours)

    def point(self):
        self.points += 1
        if self.points == self.cut_at:
            self.is_cut = True
            self.party.dismiss()
        if self.is_cut:
            raise OSError("cut")
        if self.script and self.rng.random() < 0.04:
            self.script.act()

    def restore(self):
        self.attempt += 1
        contacts = [Contact(FilePeer(node.host, "", 0, n)) for n, node in enumerate(self.nodes)]
        self.party = Party(contacts, (self.attempt + 1,), self.dial)
        given = Circumstances(0, self.attempt, False, False, True, 0, 0, "run")
        round = Restore(self.party, given, lambda line: None).run()
        found = [self.files_of(node) for node in self.nodes]
        assert found[0] == found[1] == found[2] and found[0] in self.sets
        self.sets = found[:1]
        return round

    @staticmethod
    def files_of(node):
        top = node.workspace.files
        return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}

    def run(self, round, count):
        """Until that many rounds have been made."""
        for rank, node in enumerate(self.nodes):
            ranks = Ranks(lambda: [os.getpid()], dict, lambda: False)
            node.rank, node.watcher = rank, Watcher(node.workspace, ranks, True)
            node.stash.store_ending("node", Ending(rank=rank, host=node.host))
        folders = [node.workspace.files for node in self.nodes]
        script = self.script = Script(self.rng, folders, self.sets[0])
        self.sets, rounds = script.history, Rounds(self.party, round, lambda line: None)
        rounds.stillness = 0
        while count:
            for _ in range(self.rng.randint(1, 9)):
                script.act()
            before, older = rounds.round.id, len(script.history) - 1
            with contextlib.suppress(Trouble):
                rounds.step()
            if rounds.round.id != before:
                count -= 1
                del script.history[:older]

    def stop(self, lost):
        """The ranks are killed, and the node of rank `lost`, if there is one, is replaced."""
        self.party.close()
        for thread in self.threads:
            thread.join()
        running = [node for node in self.nodes if node.watcher]
        for node in running:
            node.watcher.before_the_signal()
        if self.script:
            self.script.actions.close()
        for node in running:
            ending = node.watcher.ending(
                [RankEvidence(node.rank, exit_code=-9)], node.rank, node.host
            )
            node.stash.store_ending("node", ending)
            node.watcher = None
        if lost < NODES:
            del self.members[self.nodes[lost].host]
            self.nodes[lost] = self.new_node()
        self.script, self.is_cut = None, False


def play(folder, seed, cut_at, monkeypatch):
    """Returns whether there was such a point."""
    job, answer, read = Job(folder, seed, cut_at), Member.answer, contents.read

    def answer_between_points(node, request):
        job.point()
        reply = answer(node, request)
        job.point()
        return reply

    def read_between_points(stamp):
        for piece in read(stamp):
            yield piece[:20]
            job.point()
            yield piece[20:]

    with monkeypatch.context() as patch:
        patch.setattr(Member, "answer", answer_between_points)
        patch.setattr(contents, "read", read_between_points)
        for module in (holder, member):
            patch.setattr(module, "dial", job.dial)
        with contextlib.suppress(Dismissed):
            job.run(job.restore(), 2)
            job.stop(lost=seed % (NODES + 1))
            job.run(job.restore(), 1)
        was_cut, job.cut_at = job.is_cut, None
        # A second disk may be lost only once the first one's copies have been made up for.
        job.stop(lost=cut_at % (NODES + 1) if job.script else NODES)
        job.restore()
        job.stop(lost=NODES)
    shutil.rmtree(folder)
    return was_cut


@pytest.mark.quick_cases("1")
@pytest.mark.parametrize("seed", range(12))
def test_a_restore_gives_a_set_that_existed_wherever_the_copying_is_cut(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(party, "_MOST_AT_ONCE", 1)
    monkeypatch.setattr(activity, "_TO_BE_A_BYSTANDER", math.inf)  # however slow this machine is
    monkeypatch.setattr(activity, "_AGE_OF_A_LOG", math.inf)
    monkeypatch.setattr(restore, "_BETWEEN_TRIES", 0)
    for cut_at in itertools.count(1):
        if not play(tmp_path / "job", seed, cut_at, monkeypatch):
            break
    assert cut_at > 100
