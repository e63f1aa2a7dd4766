"""Hosts that are processes of this machine, each with a home folder of its own. A script stands in
for ssh. They are quick, and the cluster tests have the real thing."""

import contextlib
import shutil
import signal

import psutil
from harness import wait_until

SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
here=$(dirname "$0")
[ ! -e "$here/$1.off" ] || { echo "ssh: Could not resolve hostname $1" >&2; exit 255; }
export TEST_HOST=$1 HOME=$here/$1
mkdir -p "$HOME" && cd "$HOME" || exit 255
[ ! -e "$here/$1.through" ] || exec bash -c "${*:2} | $(cat "$here/$1.through")"
exec bash -c "${*:2}"
"""


class HostsHere:
    def __init__(self, launch, folder):
        self.launch, self.folder = launch, folder
        (folder / "ssh").write_text(SSH)
        (folder / "ssh").chmod(0o755)
        launch.write(".launchignore", "run*\n.console*\ngo*\n")

    def __call__(self, *hosts):
        names = ",".join(hosts)
        return "backend=ssh", f"backend.ssh={self.folder}/ssh", f"backend.hosts=[{names}]"

    def workspace(self, host):
        (found,) = (self.folder / host / ".launch/runs").iterdir()
        return found

    def unplug(self, host):
        """It cannot be reached, and keeps its disk."""
        (self.folder / f"{host}.off").touch()

    def plug_in(self, host):
        (self.folder / f"{host}.off").unlink()

    def power_off(self, host):
        """Its processes and its disk are gone at once."""
        self.unplug(host)
        self._signal_all(host, signal.SIGSTOP)
        # One may have started another just before it was stopped.
        wait_until(lambda: not self._signal_all(host, signal.SIGKILL), f"{host} to be off")
        shutil.rmtree(self.folder / host)

    def _signal_all(self, host, number):
        """Returns how many processes it has."""
        count = 0
        for process in self.launch.processes():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_HOST") == host:
                    process.send_signal(number)
                    count += 1
        return count

    def pass_output_through(self, host, command):
        path = self.folder / f"{host}.through"
        path.write_text(command) if command else path.unlink()


def tree(folder):
    """The job's files in a run directory, with their texts."""
    ours = {".launch-run", "run.json", "config.yaml", "events.jsonl", "report.json", "source.json"}
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and name.parts[0] not in ours and not str(name).startswith("attempt_"):
            found[str(name)] = path.read_text()
    return found
