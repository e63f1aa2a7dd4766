"""A node puts together exactly the client's archive, whatever has become of its earlier runs."""

import io
import os
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.client.sending import Sender
from launcher.errors import LaunchError
from launcher.model import protocol as p
from launcher.model.schema import Program
from launcher.node.files.incoming import Incoming
from launcher.node.relay import Machine, Relay
from launcher.runs.directory import RunDir
from launcher.shipping import code, pieces

ORDER = p.Order({})
BALLAST = random.Random(0).randbytes(70_000)
"""With it, an archive is large enough to be offered."""


def packed(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pieces.write(contents, file)
    return path


def begin(top, contents):
    """Returns the client, the node, and what that lacks."""
    sender = Sender(packed(top / "sent.tar.gz", contents))
    node = Incoming(RunDir(top / "runs/new/.records/a"))
    return sender, node, node.hear(sender.offer)


def send(sender, node, lacks):
    for message in sender.answer(lacks):
        assert node.hear(message) is None
    return node.hear(ORDER)


def check_and_close(sender, node):
    node.archive.seek(0)
    assert node.archive.read() == sender.archive.read_bytes()
    node.close()


CONTENTS = st.lists(st.sampled_from([b"a", b"b" * 900, b"c", b"d" * 5, BALLAST[:999]]), max_size=8)


@settings(deadline=None)
@given(CONTENTS, CONTENTS, st.integers(0, 400), st.binary(max_size=4), st.booleans())
def test_any_damage_to_an_earlier_archive_gives_the_right_one(old, new, at, damage, is_cut):
    with tempfile.TemporaryDirectory() as folder:
        earlier = packed(Path(folder, "runs/old/code.tar.gz"), old)
        with earlier.open("r+b") as file:
            file.seek(max(0, earlier.stat().st_size - at))
            file.write(damage)
            if is_cut:
                file.truncate()
        sender, node, lacks = begin(Path(folder), [*new, BALLAST])
        assert send(sender, node, lacks) is None
        check_and_close(sender, node)


def test_an_earlier_run_may_be_removed_once_the_node_has_answered(tmp_path):
    packed(tmp_path / "runs/old/code.tar.gz", [BALLAST])
    sender, node, lacks = begin(tmp_path, [b"new", BALLAST])
    shutil.rmtree(tmp_path / "runs/old")
    assert sum(lacks.sizes) < 100 and send(sender, node, lacks) is None
    check_and_close(sender, node)


def test_what_is_no_archive_of_ours_is_passed_over(tmp_path):
    for name in ("pipe", "folder/code.tar.gz", "empty", "plain"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    os.mkfifo(tmp_path / "runs/pipe/code.tar.gz")
    tarfile.open(tmp_path / "runs/plain/code.tar.gz", "w:gz").close()
    (tmp_path / "runs/file").touch()
    sender, node, lacks = begin(tmp_path, [BALLAST])
    assert send(sender, node, lacks) is None
    check_and_close(sender, node)


def test_a_wrong_piece_with_the_right_checksum_has_everything_sent_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "checksum", lambda piece: len(piece).to_bytes(8, "big"))
    packed(tmp_path / "runs/old/code.tar.gz", [b"old"])
    sender, node, lacks = begin(tmp_path, [b"new", BALLAST])
    again = send(sender, node, lacks)
    assert again.offsets == (0,) and send(sender, node, again) is None
    check_and_close(sender, node)


def test_a_node_that_is_twice_sent_the_wrong_bytes_says_so_and_stages_nothing(tmp_path):
    sender, relay = Sender(packed(tmp_path / "sent.tar.gz", [BALLAST])), Relay(Machine())
    relay.hear(p.Attach(str(tmp_path / "runs/new/.records/a"), 0, True))
    relay.hear(sender.offer)
    relay.hear(p.Code(b"wrong"))
    assert isinstance(*relay.hear(ORDER), p.Lacks)
    (answer,) = relay.hear(ORDER)
    relay.close()
    assert "damaged" in answer.problem and not (tmp_path / "runs/new/code").exists()


def test_a_large_file_crosses_in_small_messages(tmp_path):
    data = random.Random(1).randbytes(pieces.LARGEST_PIECE)
    sender, node, lacks = begin(tmp_path, [data, b"between", data[::-1], data[5:]])
    assert max(len(each.data) for each in sender.answer(lacks)) <= 1 << 20
    assert send(sender, node, lacks) is None
    check_and_close(sender, node)


def test_both_forms_of_the_archive_are_tar_files_with_the_same_files(tmp_path):
    files = {"t.py": b"", "é" * 120: b"x" * 512, "large": BALLAST * 31}
    (project := tmp_path / "project").mkdir()
    for name, data in files.items():
        (project / name).write_bytes(data)
    shipment = code.choose(Program(command=["t.py"], cwd=str(project)), 10)
    code.write_archive(shipment, tmp_path / "pieces")
    for archive in ((tmp_path / "pieces").read_bytes(), code.archive(shipment)):
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            found = {Path(m.name).name: tar.extractfile(m).read() for m in tar if m.isreg()}
        assert found == files


def test_a_file_that_has_gone_since_it_was_chosen_is_named(tmp_path):
    (tmp_path / "t.py").touch()
    shipment = code.choose(Program(command=["t.py"], cwd=str(tmp_path)), 1)
    (tmp_path / "t.py").unlink()
    with pytest.raises(LaunchError, match=r"cannot send .*t\.py"):
        code.archive(shipment)
