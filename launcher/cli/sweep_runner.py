"""The process that runs a Python caller's sweep. client/submitting.py starts it."""

import os
import pickle
import signal
import sys
import threading

from launcher.cli import sweep as sweeps
from launcher.errors import LaunchError


def main() -> int:
    """The exit code is 0 if the sweep has run its course, however its trials have ended."""
    caller = os.dup(0)
    with open(caller, "rb", closefd=False) as pipe:
        sweep, claim, trials, ends_with_the_caller = pickle.load(pipe)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if ends_with_the_caller:
        threading.Thread(target=_stop_when_closed, args=[caller], daemon=True).start()
    runner = sweeps.Runner(sweep, claim, trials)
    try:
        code = runner.run()
    except LaunchError as error:
        print(f"launch: {error}", file=sys.stderr)
        return 2
    return code if runner.session.stopped_by else 0


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
