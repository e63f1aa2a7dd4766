"""A host is sent only the files that none of its earlier runs has, and gets the same code by it."""

import hashlib
import json
import os
import random
import shutil

import pytest
from stand_in_ssh import Project

pytestmark = pytest.mark.thorough

SIZE = 400_000
"""Of each large file. A start sends far less than this besides its files."""
SHOWS_ITS_FILES = """
    import hashlib, json, pathlib, sys
    files = sorted(pathlib.Path().glob("*.bin"))
    print(json.dumps({file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}))
    if "scribble" in sys.argv:
        with open("a.bin", "r+b") as file:
            file.write(b"scribbled")
    sys.exit("fail" in sys.argv)
"""
COUNTING_SSH = """#!/bin/bash
here=$(dirname "$0")
exec "$here/ssh" "$@" < <(exec python3 "$here/count.py" "$here/crossed" 2>/dev/null)
"""
COUNT = """
    import os, sys
    with open(sys.argv[1], "ab", buffering=0) as copy:
        while data := os.read(0, 1 << 16):
            copy.write(data)
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
"""


class Counted(Project):
    """It has three large files, and keeps a copy of all that goes into ssh."""

    def __init__(self, outer):
        super().__init__(outer)
        outer.write("count.py", COUNT)
        self.host[1] = f"backend.ssh={outer.folder / outer.write('counting-ssh', COUNTING_SSH)}"
        self.crossed = outer.folder / "crossed"
        self.write("t.py", SHOWS_ITS_FILES)
        for name in "abc":
            self.fill(f"{name}.bin", seed=name)

    def fill(self, name, seed, size=SIZE):
        (self.folder / name).write_bytes(random.Random(seed).randbytes(size))

    def checksums(self):
        files = self.folder.glob("*.bin")
        return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}

    def files_sent(self):
        """How many large files' worth of bytes have crossed since this was last asked."""
        size = self.crossed.stat().st_size
        self.crossed.unlink()
        return round(size / (SIZE * 4 / 3))  # base64

    def run(self, *arguments, code=0):
        """Check that the job has today's files, and return how many were sent for that."""
        run = self.remotely("--", "t.py", *arguments, code=code)
        assert json.loads(run.log()) == self.checksums()
        return self.files_sent()

    def archives(self):
        return sorted(self.homes.glob("**/runs/*/code.tar.gz"), key=os.path.getmtime)


@pytest.fixture
def project(launch):
    return Counted(launch)


def test_a_second_run_sends_only_contents_that_the_host_lacks(project):
    assert project.run() == 3
    assert project.run() == 0

    (project.folder / "a.bin").rename(project.folder / "renamed.bin")
    shutil.copy(project.folder / "c.bin", project.folder / "copied.bin")
    before = (project.folder / "b.bin").stat()
    project.fill("b.bin", seed="an edit that keeps the size and the time")
    os.utime(project.folder / "b.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run() == 1

    project.fill("b.bin", seed="b")  # as only the older runs have it
    assert project.run() == 0


def test_a_resume_sends_only_what_has_changed(project):
    assert project.run("fail", code=1) == 3
    project.fill("c.bin", seed="new")
    project.cli("resume", "run0", code=1)
    assert json.loads(project.runs[0].log(attempt=1)) == project.checksums()
    assert project.files_sent() == 1


def test_the_next_trials_of_a_sweep_send_no_files_and_get_the_same_archive(project):
    project.cli("--multirun", *project.host, "job.args.lr=1,2,3", "--", "t.py")
    assert project.files_sent() == 3
    archives = [archive.read_bytes() for archive in project.archives()]
    assert len(archives) == 3 and len(set(archives)) == 1


def test_what_a_job_writes_on_the_host_reaches_no_other_run(project):
    assert project.run("scribble") == 3
    assert project.run() == 0
    files = list(project.homes.glob("**/code/**/a.bin"))
    assert len(files) == 2 and all(file.stat().st_nlink == 1 for file in files)


def test_a_damaged_archive_means_only_that_more_is_sent(project):
    project.run()
    (archive,) = project.archives()
    with archive.open("r+b") as file:
        file.seek(SIZE * 3 // 2)
        file.write(b"damage")
    assert project.run() == 1
    for archive in project.archives():
        os.truncate(archive, SIZE)
    assert project.run() == 3


def test_nothing_is_kept_for_later_runs_once_the_run_is_cleaned(project):
    project.run()
    project.cli("clean", "--yes", "--older-than=0", ".")
    assert not [file for file in project.homes.rglob("*") if file.stat().st_size >= SIZE]
    assert project.run() == 3


def test_each_host_is_sent_what_it_lacks_itself(project):
    project.run()
    project.host[2] = "backend.hosts=[a,b]"
    run = project.remotely("topology.processes_per_node=1", "--", "t.py")
    assert json.loads(run.log(0)) == json.loads(run.log(1)) == project.checksums()
    assert project.files_sent() == 3


def test_a_small_project_is_sent_without_asking_first(project):
    for name in "abc":
        project.fill(f"{name}.bin", seed=name, size=100)
    project.remotely("--", "t.py")
    crossed = project.crossed.read_bytes()
    assert b'"type":"code"' in crossed and b'"type":"offer"' not in crossed


def test_a_host_with_no_room_for_the_archive_says_so(project):
    run = project.remotely("backend.setup=['ulimit -f 500']", "--", "t.py", code=None)
    assert run.code and "cannot write the code to" in run.err and "Traceback" not in run.err
