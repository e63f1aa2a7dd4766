"""Unpacking code on a node, in a folder that also holds what the job wrote."""

import contextlib
import io
import itertools
import os
import random
import shutil
import stat
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.node.files.code import unpack

CODE = Path("node/code")


@dataclass(frozen=True)
class Link:
    target: str


def member(name, **fields):
    info = tarfile.TarInfo(name)
    info.mtime = 1_000_000
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def archive(files, *more):
    """`files` has a text or a Link for each path. `more` are members with no contents."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, what in files.items():
            if isinstance(what, Link):
                tar.addfile(member(name, type=tarfile.SYMTYPE, linkname=what.target))
            else:
                tar.addfile(member(name, size=len(what)), io.BytesIO(what.encode()))
        for each in more:
            tar.addfile(each)
    return io.BytesIO(buffer.getvalue())


def write(files, top=CODE):
    for name, what in files.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or isinstance(what, Link):
            path.unlink(missing_ok=True)
        if isinstance(what, Link):
            path.symlink_to(what.target)
        else:
            path.write_text(what)


def read(top=CODE):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in folders + files):
            if path.is_symlink():
                found[str(path.relative_to(top))] = Link(os.readlink(path))
            elif path.is_file():
                found[str(path.relative_to(top))] = path.read_text()
    return found


def test_a_deleted_package_goes_with_its_compiled_files():
    unpack(archive({"model/__init__.py": "old", "train.py": "1"}), CODE)
    write({"model/__pycache__/__init__.cpython-311.pyc": "", "__pycache__/train.pyc": ""})
    assert unpack(archive({"model.py": "new", "train.py": "2"}), CODE) == []
    assert sorted(os.listdir(CODE)) == ["model.py", "train.py"]
    assert read() == {"model.py": "new", "train.py": "2"}


def test_what_the_job_made_is_moved_and_not_copied():
    unpack(archive({"gone/a.py": ""}), CODE)
    made = {"gone/result": "1", "out/deep/last.ckpt": "2", "latest": Link("out/deep")}
    write(made)
    (CODE / "empty").mkdir()
    os.mkfifo(CODE / "pipe")
    inodes = {name: (CODE / name).lstat().st_ino for name in [*made, "empty", "pipe"]}
    assert unpack(archive({"out/.gitignore": ""}), CODE) == []
    assert read() == made | {"out/.gitignore": ""}
    assert inodes == {name: (CODE / name).lstat().st_ino for name in inodes}


def test_a_checkpoint_that_the_job_advanced_wins_on_every_resume_and_the_console_says_so():
    unpack(archive({"step": "0002"}), CODE)
    before = (CODE / "step").stat()
    write({"step": "1002"})
    os.utime(CODE / "step", ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        (line,) = unpack(archive({"step": "0002"}), CODE)
        assert "its own /step." in line and read() == {"step": "1002"}
    (CODE / "step").unlink()
    assert unpack(archive({"step": "0002"}), CODE) == [] and read() == {"step": "0002"}


def test_a_checkpoint_that_was_copied_home_and_sent_back_is_still_the_jobs():
    unpack(archive({}), CODE)
    write({"step": "7"})
    assert unpack(archive({"step": "7"}), CODE) == []
    unpack(archive({}), CODE)
    assert read() == {"step": "7"}


def test_a_result_that_the_job_wrote_again_unchanged_outlives_its_sent_copy():
    unpack(archive({"result": "7"}), CODE)
    write({"result": "7"})
    unpack(archive({}), CODE)
    assert read() == {"result": "7"}


def test_a_file_that_was_only_touched_is_replaced():
    unpack(archive({"a.py": "1"}), CODE)
    (CODE / "a.py").touch()
    assert unpack(archive({"a.py": "2"}), CODE) == [] and read() == {"a.py": "2"}


def test_a_folder_that_the_job_wrote_in_wins_over_a_sent_file_and_the_console_says_so():
    unpack(archive({"out/.gitignore": ""}), CODE)
    write({"out/ckpt": "7"})
    (line,) = unpack(archive({"out": "a file"}), CODE)
    assert "its own /out." in line and read() == {"out/ckpt": "7"}


def test_many_conflicts_take_few_lines():
    sent = {str(number): "sent" for number in range(50)}
    unpack(archive(sent), CODE)
    write(dict.fromkeys(sent, "changed"))
    lines = unpack(archive(sent), CODE)
    assert len(lines) == 6 and "45 more" in lines[-1]


def test_nothing_is_written_through_a_link(tmp_path):
    write({"x": "precious"}, Path("elsewhere"))
    link = Link(str(tmp_path / "elsewhere"))
    (line,) = unpack(archive({"data": link, "data/x": "sent", "data/y": "sent"}), CODE)
    assert "data/y was not unpacked" in line and read() == {"data": link}
    unpack(archive({"data/x": "sent"}), CODE)
    assert read() == {"data/x": "sent"}
    shutil.rmtree(CODE / "data")
    write({"data": link})
    assert unpack(archive({"data/x": "sent"}), CODE) and read() == {"data": link}
    unpack(archive({"twice": Link(f"{link.target}/x")}, member("twice")), CODE)
    assert read(Path("elsewhere")) == {"x": "precious"}


def test_modes_times_and_hard_links_are_kept():
    private = member("private", type=tarfile.DIRTYPE, mode=0o700)
    same = member("same", type=tarfile.LNKTYPE, linkname="private/a")
    unpack(archive({"private/a": "a"}, private, member("run.sh", mode=0o755), same), CODE)
    modes = [stat.S_IMODE((CODE / name).stat().st_mode) for name in ("private", "run.sh")]
    assert modes == [0o700, 0o755] and (CODE / "run.sh").stat().st_mtime == 1_000_000
    assert read()["same"] == "a"


@pytest.mark.parametrize(
    "bad",
    [
        lambda: archive({"../outside": ""}),
        lambda: archive({}, member("pipe", type=tarfile.FIFOTYPE)),
        lambda: archive({}, member("hard", type=tarfile.LNKTYPE, linkname="../../outside")),
        lambda: archive({"a/b": "", "a": ""}),
        lambda: io.BytesIO(archive({"a": random.Random(0).randbytes(9999).hex()}).read(5000)),
        lambda: io.BytesIO(b"no archive"),
    ],
    ids=["dot_dot", "pipe", "hard_link_outside", "file_and_folder", "truncated", "garbage"],
)
def test_a_bad_archive_is_refused_and_changes_nothing(bad):
    unpack(archive({"a.py": "1"}), CODE)
    write({"ckpt": "2"})
    before = read(Path("."))
    with pytest.raises(LaunchError, match="damaged"):
        unpack(bad(), CODE)
    assert read(Path(".")) == before


def test_a_folder_with_no_list_is_taken_over_and_what_it_replaces_is_kept_aside():
    earlier = Path("old/code")
    write({"a.py": "old", "b.py": "same", "out/ckpt": "7"}, earlier)
    (line,) = unpack(archive({"a.py": "new", "b.py": "same"}), CODE, earlier)
    assert read() == {"a.py": "new", "b.py": "same", "out/ckpt": "7"} and not earlier.exists()
    assert "node/code-replaced-1" in line and read(Path("node/code-replaced-1"))["a.py"] == "old"
    write({"other": ""}, earlier)
    assert unpack(archive({}), CODE, earlier) == [] and read() == {"out/ckpt": "7"}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(changes):
    """Let that many changes to the disk happen. Every later one fails, so nothing can tidy up."""
    count = itertools.count()

    def mortal(function):
        def call(*arguments, **options):
            if next(count) >= changes:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "replace", "open", "utime"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        for name in ("mkdir", "rmdir", "unlink", "chmod", "symlink_to", "write_text"):
            patch.setattr(Path, name, mortal(getattr(Path, name)))
        yield


def clash(one, other):
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def random_files(chance, label):
    """So few names that files, links and folders often take each other's places."""
    files = {}
    for _ in range(chance.randrange(6)):
        name = "/".join(chance.choices("abc", k=chance.randint(1, 3)))
        if not any(clash(name, other) for other in files):
            text = f"{label} {chance.randrange(2)}"
            files[name] = chance.choice([text, text, text, Link(f"/nowhere/{text}")])
    return files


@pytest.mark.parametrize("seed", range(150))
def test_the_folder_holds_the_jobs_files_and_the_latest_code_whenever_unpacking_is_killed(seed):
    chance, earlier = random.Random(seed), Path("old/code")
    of_the_job = {}
    if seed % 3 == 0:
        of_the_job = {"earlier/ckpt": "0"}
        write(of_the_job, earlier)
    for resume in range(5):
        for _ in range(chance.randrange(4)):
            with killed_after(chance.randrange(50)):
                unpack(archive(random_files(chance, "sent")), CODE, earlier)
        sent = random_files(chance, "sent")
        unpack(archive(sent), CODE, earlier)
        found = read()
        assert of_the_job.items() <= found.items()
        for name, what in found.items():
            assert what == of_the_job.get(name, sent.get(name))
        for name in sent:
            # Only what the job made may keep it out, and that includes the job's folders.
            is_a_folder = (CODE / name).is_dir()
            assert name in found or is_a_folder or any(clash(name, own) for own in of_the_job)
        assert sorted(os.listdir("node")) == [".code.sent.json", "code"]
        for name, what in random_files(chance, f"job {resume}").items():
            others = found.keys() - {name}
            if not any(clash(name, other) for other in others) and not (CODE / name).is_dir():
                write({name: what})
                of_the_job[name] = what
