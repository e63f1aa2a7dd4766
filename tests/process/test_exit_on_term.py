"""At a shutdown, TERM may reach a rank before its agent. A rank that obeys it has not succeeded."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import wait_until

SHELL = "trap 'exit 0' TERM; echo $$ >pid; while :; do sleep .05; done"
PYTHON = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with open("pid", "w") as file:
        print(os.getpid(), file=file)
    time.sleep(200)
"""


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", SHELL],
        ["t.py"],
        ["sh", "-c", f"{sys.executable} t.py; exit $?"],
        ["sh", "-c", 'sh -c "$0"; exit $?', SHELL],
    ],
    ids=["shell", "python", "python_in_a_shell", "shell_in_a_shell"],
)
def test_a_rank_that_exits_with_0_on_term_just_before_its_agent_gets_it_has_not_succeeded(
    launch, command
):
    launch.write("t.py", PYTHON)
    run = launch.start("framework=none", "--", *command)
    handler = int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text(), "the rank"))
    agent, rank = run.agent(), run.pids()[0]
    time.sleep(2)  # the agent looks for handlers once a second
    os.kill(handler, signal.SIGTERM)
    wait_until(lambda: not psutil.pid_exists(rank), "the agent to collect the rank")
    time.sleep(0.1)  # the gap that a shutdown leaves
    with contextlib.suppress(psutil.NoSuchProcess):
        agent.terminate()
    assert run.wait().report["state"] == "cancelled"


def test_a_rank_that_catches_term_and_never_gets_it_succeeds(launch):
    assert launch("--", "sh", "-c", "trap 'exit 0' TERM", ranks=2).report["state"] == "succeeded"
