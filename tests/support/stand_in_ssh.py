"""A stand-in for ssh, which runs the command on this machine, with a home and few variables."""

import subprocess
import sys
from pathlib import Path

from harness import Launcher

_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
home=$(dirname "$0")/homes/$1
mkdir -p "$home" && cd "$home" &&
    exec env -i HOME="$home" PATH="$PATH" TEST_MARK="$TEST_MARK" bash -c "${*:2}"
"""


class Project(Launcher):
    """A git checkout inside the test's folder, whose jobs run on one stand-in host."""

    def __init__(self, outer):
        super().__init__(outer.folder / "project", outer.mark)
        self.outer, self.runs = outer, outer.runs
        ssh = outer.folder / outer.write("ssh", _SSH)
        self.host = ["backend=ssh", f"backend.ssh={ssh}", "backend.hosts=[a]", "framework=none"]
        self.homes = outer.folder / "homes"
        self.write(".gitignore", ".console-*\n")
        self.git("init", "-q")

    def git(self, *words):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        subprocess.run(["git", *identity, *words], cwd=self.folder, check=True)

    def ignore(self, *lines):
        self.write(".gitignore", "\n".join([".console-*", *lines, ""]))

    def remotely(self, *words, **options):
        return self(*self.host, *words, **options)

    def environment(self, name, *pth_lines, **files):
        """One with no packages but what those lines and files add. Returns its Python."""
        folder = self.outer.folder / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "__editable__.demo.pth").write_text("".join(f"{line}\n" for line in pth_lines))
        for file, text in files.items():
            Path(site, file).parent.mkdir(exist_ok=True)
            Path(site, file).write_text(text)
        return folder / "bin/python"
