"""The conformance check of a backend whose jobs outlive the command that has started them."""

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import embedded
from launcher.client import cancelling
from launcher.client.run import Run
from launcher.config.interpolate import escape
from launcher.testing.rules import expect

_SCRIPT = (
    "import os, sys, time; print('node', os.environ['GROUP_RANK'], flush=True); "
    "time.sleep(float(sys.argv[1]))"
)
_STAND_IN = """#!/bin/sh
echo >>{folder}/calls
if [ $(($(wc -l <{folder}/calls) % $(cat {folder}/every))) = 0 ]; then
    echo 'error: Connection timed out' >&2
    exit 1
fi
exec {program} "$@"
"""
_NEVER = 10**9
_PATIENCE = 600


def check_backend(
    overrides: Sequence[str], commands: Sequence[str] = (), run_root: str | None = None
) -> None:
    """Real jobs of two nodes are started, found again, and cancelled.

    `commands` are the programs on PATH by which the backend reaches its scheduler and its nodes,
    such as qsub, qstat and qdel. They are made to fail, first all the time and then now and again.
    """
    with tempfile.TemporaryDirectory(dir=run_root) as root, _standing_in(commands, root) as every:
        words = ["topology.nodes=2", "topology.processes_per_node=1", f"run.root={escape(root)}"]
        words += overrides
        running = _start(words, _PATIENCE)
        try:
            _check_a_long_job(running, every)
        finally:
            every.write_text(str(_NEVER))
            running.stop()
        every.write_text("5")
        running = _start(words, 0)
        expect(running.wait().state == "succeeded", "a job succeeds though some calls fail")
        expect(_has_both_logs(running), "all its logs come, though some calls fail")


def _start(overrides: Sequence[str], seconds: float) -> embedded.Running:
    command = [sys.executable, "-c", _SCRIPT, str(seconds)]
    return embedded.Running(embedded.configure(command, overrides), show=False)


def _has_both_logs(running: embedded.Running) -> bool:
    logs = [running.run.open_log(f"attempt_0/{rank}/stdout.log") for rank in (0, 1)]
    return [log.tail(100) for log in logs] == [b"node 0\n", b"node 1\n"]


def _check_a_long_job(running: embedded.Running, every: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not _has_both_logs(running):
        expect(not running.poll() and time.monotonic() < deadline, "a job runs on two nodes")
    found = Run.open(running.run)
    found.close()
    expect(found.scheduler, "attach finds the job from its handle")
    expect(found.state.name == "running", "a job that is found again is running")

    every.write_text("1")
    blind = Run.at(found.start)
    assert blind.scheduler
    for _ in range(6):
        status = blind.scheduler.submission.poll(True)
        expect(status.state != "ended", "poll does not take a failed call for the job's end")
        time.sleep(0.5)

    every.write_text("5")
    later = Run.at(found.start)
    expect(cancelling.cancel(later).name == "cancelled", "another command can cancel the job")
    later.close()
    expect(running.wait().state == "cancelled", "the first command learns of that")
    assert later.scheduler
    later.scheduler.submission.cancel()  # it may be repeated, also after the end


@contextlib.contextmanager
def _standing_in(commands: Sequence[str], root: str) -> Iterator[Path]:
    """Gives the file that says which calls fail: every first, every fifth and so on."""
    folder, before = Path(root, "bin"), os.environ["PATH"]
    folder.mkdir()
    (folder / "every").write_text(str(_NEVER))
    for name in commands:
        program = shutil.which(name)
        expect(program, f"{name} is on PATH")
        quoted = {"folder": shlex.quote(str(folder)), "program": shlex.quote(str(program))}
        (folder / name).write_text(_STAND_IN.format(**quoted))
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{before}"
    try:
        yield folder / "every"
    finally:
        os.environ["PATH"] = before
